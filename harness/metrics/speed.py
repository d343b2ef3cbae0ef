"""How fast training goes, and how much memory it takes."""

import torch

from harness.runtime.hardware import devices

EVERY_SECONDS = 1.0


class Speedometer:
    def __init__(self, device: torch.device, now: float) -> None:
        self._device, self._added, self._measured = device, now, now
        self._tallies = [0.0, 0.0], [0.0, 0.0]  # amount and seconds, of steps without an evaluation and with one
        self._unit, self._speed = "samples", 0.0

    def add(self, now: float, samples: int, evaluated: bool, last: bool) -> dict[str, float]:
        """Count a step. About once a second, there is something to log."""
        tally = self._tallies[evaluated]
        tally[0] += samples or 1
        tally[1] += now - self._added
        self._added, self._unit = now, "samples" if samples else "steps"  # a loop's own batches have no known size
        if not last and now - self._measured < EVERY_SECONDS:
            return {}
        self._speed = self._current()
        self._tallies, self._measured = ([0.0, 0.0], [0.0, 0.0]), now
        peak = devices.peak_memory(self._device)
        return {
            f"work/{self._unit}_per_second": self._speed,
            **({"work/peak_memory_mib": peak / 2**20} if peak else {}),
        }

    def _current(self) -> float:
        """Steps that were followed by an evaluation count only if there has been no other kind."""
        if not self._tallies[0][0] and self._speed:
            return self._speed
        amount, seconds = self._tallies[0] if self._tallies[0][0] else self._tallies[1]
        return amount / max(seconds, 1e-9)

    def text(self) -> str:
        speed = self._speed or self._current()
        return f"{speed:,.{0 if speed >= 100 else 1}f} {self._unit}/s"
