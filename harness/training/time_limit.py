"""This module implements `trainer.max_time`, which pauses a run early enough to end before a deadline."""

import math
import time
from collections.abc import Callable

from harness.runtime.ranks import Ranks

EXIT_SECONDS = 2.0


class TimeLimit:
    """This class times the steps, and says when another step, an evaluation and a save might no longer fit."""

    def __init__(self, deadline: float, ranks: Ranks, clock: Callable[[], float] = time.time) -> None:
        self._deadline = deadline
        self._ranks = ranks
        self._clock = clock
        self._last_asked: float | None = None
        self._shortest_step = math.inf
        self._longest_step = 0.0

    def is_up(self, batches_to_evaluate: int, save_seconds: float, steps: int = 1) -> bool:
        """Return whether to pause now, so as to leave time for that many further `steps`.

        Every rank must ask once before each step, and all get the same answer.
        """
        now = self._clock()
        if self._last_asked is not None:
            step_seconds = now - self._last_asked
            self._shortest_step = min(self._shortest_step, step_seconds)
            self._longest_step = max(self._longest_step, step_seconds)
        self._last_asked = now
        # An evaluation batch has no backward pass, so it takes less than half a step.
        evaluation_seconds = batches_to_evaluate * self._shortest_step / 2 if self._longest_step else 0.0
        work_seconds = max(self._longest_step, evaluation_seconds) + (steps - 1) * self._longest_step
        latest_end = now + work_seconds + 2 * save_seconds + EXIT_SECONDS
        return bool(self._ranks.all_reduce_max(latest_end >= self._deadline)[0])
