"""`trainer.max_time`: pausing early enough that the next step, an evaluation and the save would all have fitted."""

import math
import time
from collections.abc import Callable

from harness.runtime.ranks import Ranks

EXIT_SECONDS = 2.0


class TimeLimit:
    def __init__(self, deadline: float, ranks: Ranks, clock: Callable[[], float] = time.time) -> None:
        self._deadline, self._ranks, self._clock = deadline, ranks, clock
        self._last: float | None = None
        self._shortest, self._longest = math.inf, 0.0

    def is_up(self, batches_to_evaluate: int, save_seconds: float) -> bool:
        """Ask once before each step."""
        now = self._clock()
        if self._last is not None:
            self._shortest, self._longest = min(self._shortest, now - self._last), max(self._longest, now - self._last)
        self._last = now
        # An evaluation batch has no backward pass, so it takes less than half a step.
        evaluating = batches_to_evaluate * self._shortest / 2 if self._longest else 0.0
        up = now + max(self._longest, evaluating) + 2 * save_seconds + EXIT_SECONDS >= self._deadline
        return bool(self._ranks.all_reduce_max(up)[0])
