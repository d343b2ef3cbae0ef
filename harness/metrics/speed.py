"""This module measures how fast training goes, how long it waits for data, and how much memory it takes."""

from dataclasses import dataclass

import torch

from harness.runtime import console
from harness.runtime.hardware import devices

EVERY_SECONDS = 1.0
# Waiting for data is worth a remark if it takes this share of the steps' time over so many seconds.
LARGE_WAIT_SHARE = 0.25
LARGE_WAIT_SECONDS = 10.0


@dataclass(slots=True)
class _Tally:
    amount: float = 0.0  # samples, or steps if their size is unknown
    seconds: float = 0.0
    waited: float = 0.0  # the part of those seconds that was spent waiting for data


class Speedometer:
    """This meter averages an attempt's speed over about a second, leaving out the time of evaluations where it can."""

    def __init__(self, device: torch.device, now: float, data_remedy: str | None = None) -> None:
        self._device = device
        self._data_remedy = data_remedy
        self._watched: _Tally | None = None  # the stretch over which waiting is judged
        self._last_step_at = now
        self._last_report_at = now
        self._plain = _Tally()
        self._evaluated = _Tally()  # the steps whose time includes an evaluation
        self._unit = "samples"
        self._speed = 0.0

    def add(self, now: float, samples: int, waited: float, evaluated: bool, last: bool) -> dict[str, float]:
        """Count a step. About once a second, return the speed, the wait and the peak memory for its row."""
        tally = self._evaluated if evaluated else self._plain
        tally.amount += samples or 1
        tally.seconds += now - self._last_step_at
        tally.waited += waited
        self._last_step_at = now
        self._unit = "samples" if samples else "steps"  # a loop's own batches have no known size
        if not last and now - self._last_report_at < EVERY_SECONDS:
            return {}

        self._speed = self._current()
        measures = {f"work/{self._unit}_per_second": self._speed}
        if self._plain.waited:  # of batches that the loop draws for itself, nothing is known
            measures["work/data_wait_share"] = self._plain.waited / max(self._plain.seconds, self._plain.waited)
        self._watch_waiting(self._plain)
        self._plain = _Tally()
        self._evaluated = _Tally()
        self._last_report_at = now
        if peak := devices.peak_memory(self._device):
            measures["work/peak_memory_mib"] = peak / 2**20
        return measures

    def _watch_waiting(self, steps: _Tally) -> None:
        """Say once, with the remedy, if the steps have long spent much of their time waiting for data."""
        if self._watched is None:  # the first report has the start of the workers in it
            self._watched = _Tally()
            return
        self._watched.seconds += steps.seconds
        self._watched.waited += steps.waited
        if self._watched.seconds < LARGE_WAIT_SECONDS:
            return
        share = min(self._watched.waited / self._watched.seconds, 1)
        self._watched = _Tally()
        if self._data_remedy and share >= LARGE_WAIT_SHARE:
            console.say(
                f"The steps spend {share:.0%} of their time waiting for data. "
                f"{self._data_remedy}, or make the samples cheaper to load."
            )
            self._data_remedy = None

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
