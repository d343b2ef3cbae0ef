"""This module measures how fast training goes, and how much memory it takes."""

from dataclasses import dataclass

import torch

from harness.runtime.hardware import devices

EVERY_SECONDS = 1.0


@dataclass(slots=True)
class _Tally:
    amount: float = 0.0  # samples, or steps if their size is unknown
    seconds: float = 0.0


class Speedometer:
    """This meter averages an attempt's speed over about a second, leaving out the time of evaluations where it can."""

    def __init__(self, device: torch.device, now: float) -> None:
        self._device = device
        self._last_step_at = now
        self._last_report_at = now
        self._plain = _Tally()
        self._evaluated = _Tally()  # the steps whose time includes an evaluation
        self._unit = "samples"
        self._speed = 0.0

    def add(self, now: float, samples: int, evaluated: bool, last: bool) -> dict[str, float]:
        """Count a step. About once a second, return the speed and the peak memory for its row."""
        tally = self._evaluated if evaluated else self._plain
        tally.amount += samples or 1
        tally.seconds += now - self._last_step_at
        self._last_step_at = now
        self._unit = "samples" if samples else "steps"  # a loop's own batches have no known size
        if not last and now - self._last_report_at < EVERY_SECONDS:
            return {}

        self._speed = self._current()
        self._plain = _Tally()
        self._evaluated = _Tally()
        self._last_report_at = now
        measures = {f"work/{self._unit}_per_second": self._speed}
        if peak := devices.peak_memory(self._device):
            measures["work/peak_memory_mib"] = peak / 2**20
        return measures

    def _current(self) -> float:
        """Return the speed since the last report. Steps with an evaluation count only if nothing else is known."""
        if not self._plain.amount and self._speed:
            return self._speed
        tally = self._plain if self._plain.amount else self._evaluated
        return tally.amount / max(tally.seconds, 1e-9)

    def text(self) -> str:
        """Return the speed as the progress display shows it."""
        speed = self._speed or self._current()
        decimals = 0 if speed >= 100 else 1
        return f"{speed:,.{decimals}f} {self._unit}/s"
