"""This module reads a trial's validation curve from its run, and tells from that whether it has reached a rung."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from harness.checkpoint import store
from harness.metrics import keys, rows
from harness.record import status
from harness.record.folder import RunFolder
from harness.runtime import files


def rung_step(first_step: int, total_steps: int, part: Fraction) -> int:
    """Return the step at which a run has had `part` of its training. Only a fork's `first_step` is above 0."""
    return first_step + math.ceil(part * (total_steps - first_step))


@dataclass(frozen=True)
class TrialCurve:
    """This record holds all that a search needs to know of one run. The defaults are for one that has not started."""

    first_step: int = 0
    step: int = 0
    total_steps: int = 0
    saved_step: int = 0  # of the newest checkpoint
    finished: bool = False
    diverged_at: int | None = None  # the step of a NaN or an infinity that came back when it was replayed
    monitor: str | None = None
    mode: str = "min"
    evaluations: dict[int, float | None] = field(default_factory=dict)  # by step; None if it was not finite

    def pause_step(self, part: Fraction) -> int:
        """Return the step that the trial is judged at for a rung: that of its first evaluation at or after the rung.

        If it has had no such evaluation, return its last planned step.
        """
        earliest = rung_step(self.first_step, self.total_steps, part)
        return next((step for step in self.evaluations if earliest <= step < self.total_steps), self.total_steps)

    def has_reached(self, part: Fraction) -> bool:
        """Return whether the score at a rung is final. Rows after the newest checkpoint may yet be rolled back."""
        step = self.pause_step(part)
        return self.finished or (step < self.total_steps and step <= self.saved_step)

    def score(self, part: Fraction = Fraction(1)) -> float | None:
        """Return the best value up to a rung. Later ones do not count, so training on by hand changes no ranking."""
        last_step = self.pause_step(part)
        values = [value for step, value in self.evaluations.items() if step <= last_step and value is not None]
        best_of = max if self.mode == "max" else min
        return best_of(values, default=None)

    def cost(self, part: Fraction = Fraction(1)) -> float:
        """Return the score at a rung as a sort key, which is lowest for the best trial."""
        score = self.score(part)
        if score is None:
            return math.inf
        return -score if self.mode == "max" else score


def read(folder: RunFolder) -> TrialCurve:
    """Read the curve of the trial whose run is, or will be, in `folder`."""
    attempts = folder.history() if folder.is_run() else []
    if not attempts:
        return TrialCurve()
    run_status = status.of(folder)
    best = run_status["best"] or {"monitor": None, "mode": "min"}
    was_replayed = len(attempts) > 1 and attempts[-2].non_finite is not None
    return TrialCurve(
        first_step=attempts[0].start_step,
        step=run_status["step"],
        # The first length counts, because the user may have made the run longer since.
        total_steps=next((attempt.total_steps for attempt in attempts if attempt.total_steps), 0),
        saved_step=max(store.steps(folder.checkpoints), default=0),
        finished=any(attempt.state == "finished" for attempt in attempts),
        diverged_at=attempts[-1].non_finite if was_replayed else None,
        monitor=best["monitor"],
        mode=best["mode"],
        evaluations=_evaluations(folder, best["monitor"]),
    )


def is_validation(key: str) -> bool:
    """Return whether a row's key is a validation metric, of the model or of its EMA."""
    return key.startswith("val") and keys.is_evaluation(key)


def _evaluations(folder: RunFolder, monitor: str | None) -> dict[int, float | None]:
    """Return the value of `monitor` at each step at which the run was validated."""
    evaluations = {}
    for step, line in rows.lines(folder.metrics):
        row = files.parse_record(line) if b'"val' in line else None  # parsing only these lines is much quicker
        if row and rows.is_row(row) and any(map(is_validation, row)):
            evaluations[step] = row.get(monitor or "")
    return evaluations
