"""Taking over from the attempt before: rolling the curve back, and recording how the two meet."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.metrics import rows as metrics
from harness.metrics.rows import Row
from harness.run import history, provenance, verdict
from harness.run.folder import RunFolder
from harness.run.history import AttemptRecord
from harness.runtime import console


def close_abandoned(folder: RunFolder) -> list[AttemptRecord]:
    """Record the end of an attempt that was killed along with everything that could have. Gives the history."""
    attempts = folder.history()
    if attempts and attempts[-1].state is None:
        last = attempts[-1] = verdict.abandoned(attempts[-1], folder.metrics)
        details = {"time": last.end_time, "state": last.state, "cause": last.cause}
        history.append(folder.attempts, history.event("end", last.number, last.end_step or 0, **details))
    return attempts


def half_way(attempts: Sequence[AttemptRecord], step: int) -> int | None:
    """A step to save at, if an attempt from this same checkpoint died before it made another."""
    for one in reversed(attempts):
        if one.start_step != step or one.state != "crashed":
            break
        if one.end_step and one.end_step > step:
            return step + max(1, (one.end_step - step) // 2)
    return None


class SeamWatch:
    def __init__(
        self,
        folder: RunFolder,
        attempts: Sequence[AttemptRecord],
        number: int,
        step: int,
        device: str,
        numerics: Mapping[str, Any],
        differing: Sequence[str],
    ) -> None:
        self._folder, self._number, self._step, self._device = folder, number, step, device
        self.on_verdict: Callable[[], object] = lambda: None
        metrics.roll_back(folder.metrics, step, folder.set_aside, number)
        before = metrics.last_rows(folder.metrics, verdict.WINDOW)
        if attempts and step > attempts[0].start_step and (not before or before[-1]["step"] != step):
            console.warn(f"{folder.metrics} lacks the row of step {step}, so the curve will have a gap.")
        earlier = metrics.rolled_back(folder.set_aside, step)
        # An attempt in between passes its numerics on through the checkpoints that it wrote.
        oldest = min((row.get("attempt", 0) for row in earlier.values()), default=number)
        involved = [numerics, *(one.numerics for one in attempts if one.number >= oldest)]
        exact = all(one.get("trainer.deterministic") and not provenance.changes(one, numerics) for one in involved)
        splits = {(one.get("ranks"), one.get("trainer.micro_batches")) for one in involved}
        self._check = verdict.SeamCheck(before, earlier, exact, differing, regrouped=len(splits) > 1)
        self._open = bool(attempts or differing)
        self._noted = False

    def events(self) -> list[dict[str, Any]]:
        """The verdict so far. It is on record from the start, since this attempt may be killed too."""
        if not self._open:
            return []
        seam = self._check.seam()
        details = {"seam": seam.verdict, "detail": seam.detail, "repeated": seam.repeated}
        return [history.event("seam", self._number, self._step, **details)]

    def start(self) -> None:
        if self._check.settled:
            self.conclude(record=False)

    def see(self, row: Row) -> None:
        if not self._open:
            return
        self._check.compare(row)
        if self._check.settled:
            self.conclude()
        elif not self._noted and self._check.seam().verdict != "broken":
            self._noted = True
            history.append(self._folder.attempts, *self.events())

    def conclude(self, record: bool = True) -> None:
        if not self._open:
            return
        if record:
            history.append(self._folder.attempts, *self.events())
        self._open, seam = False, self._check.seam()
        line = f"Resumed at step {self._step} on {self._device}"
        if seam.verdict == "broken":
            console.warn(f"{line}, and the seam is broken: {seam.detail}.")
        else:
            console.say(f"{line}: {seam.detail}")
        self.on_verdict()
