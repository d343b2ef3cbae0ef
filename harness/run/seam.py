"""`SeamCheck` judges a resume by the restored state, and by the steps that run a second time."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from harness.metrics import keys
from harness.metrics.rows import Row
from harness.record import comparison
from harness.record.history import Seam
from harness.runtime import console

if TYPE_CHECKING:  # it needs torch, and `check` uses this module's measure of noise without
    from harness.run.overlap import Outcome, Recorded

WINDOW = 20  # runs with other numerics drift apart in the end, so only the first repeated steps count
TOLERANCE = 0.6  # for the mean gap over a whole window, in units of the curve's noise
LEAP = 8.0  # for the first gap alone
NOT_CHECKED = "what lies outside the checkpoint was not checked"
MODEL_DIGEST = "work/model_digest"  # a host may log it, since a step's loss says nothing of that step's update


def noise(losses: Sequence[float]) -> float:
    """Return how far the loss moves from one step to the next by itself."""
    moves = [abs(after - before) for before, after in itertools.pairwise(losses)]
    floor = 0.02 * statistics.fmean(map(abs, losses)) if losses else 0.0  # even a smooth curve is rounded in 16 bits
    return max(statistics.fmean(moves) if moves else 0.0, floor)


class SeamCheck:
    """A SeamCheck is shown each new row, and compares it with the row that the same step gave before."""

    def __init__(
        self,
        kept_rows: Sequence[Row],
        rolled_back: Mapping[int, Row],
        exact: bool,
        faults: Sequence[str],
        regrouped: bool = False,
        overlap: "Recorded | None" = None,
    ) -> None:
        """`kept_rows` are the last rows before the seam, and `faults` what is known to be wrong with the restore.

        `exact` says that equal bits can be demanded. `regrouped` says that batches are now split in another way, which
        gives BatchNorm other statistics.
        """
        self._exact = exact
        self._tolerance = TOLERANCE * (2 if regrouped else 1)
        self._fault = "; ".join(faults) or None
        self._overlap = overlap
        self._to_repeat = {**rolled_back, **(overlap.rows if overlap else {})}
        # Under other numerics, the overlap's one loss is too little to convict a resume by.
        self._can_convict = bool(rolled_back)
        self._other_rate: str | None = None  # which an edit of the code may well have asked for
        self._repeated = 0
        self._gaps: list[float] = []
        self.step_of_outcome = overlap.last_step if overlap and exact else None
        self.repeated_outcome: Outcome | None = None  # the attempt sets it once that step has run again

        around = [*kept_rows, *(self._to_repeat[step] for step in sorted(self._to_repeat)[:WINDOW])]
        self._loss_key = next(filter(None, map(keys.main_loss, reversed(around))), "")
        self._noise = noise([row[self._loss_key] for row in around if row.get(self._loss_key) is not None])

    @property
    def settled(self) -> bool:
        """Return whether the verdict is final, because a fault was found or nothing is left to repeat."""
        return self._fault is not None or not self._to_repeat

    def compare(self, row: Row) -> None:
        """Compare a step's row with the one on record, if the step has run before."""
        old = self._to_repeat.pop(row["step"], None)
        if old is None:
            return
        difference = self._difference_in_bits(old, row) if self._exact else self._difference_beyond_noise(old, row)
        if difference:
            self._fault = f"at step {row['step']}, {difference}"

    def _difference_in_bits(self, old: Row, new: Row) -> str | None:
        rows = comparison.compare_rows([(old, new)])
        outcome = self.repeated_outcome if new["step"] == self.step_of_outcome else None
        # The same learning rate alone says nothing of the model, so such a row does not count as a repeated step.
        if outcome or not all(map(keys.is_lr, rows.compared)):
            self._repeated += 1
        differences = []
        if rows.difference:
            key = rows.difference.key
            differences.append(f"{key} is {new[key]!r} and was {old[key]!r}")
        if outcome and self._overlap:
            if outcome.has_other_batch(self._overlap.outcome):
                differences.append("the batch is another one, so the data or its order has changed")
            objects = outcome.differing_objects(self._overlap.outcome)
            if objects and not differences:
                names = console.some(["the loop's gradients or modes" if n == "_leftovers" else n for n in objects], 4)
                differences.append(f"the state of {names} is not what that step left before")
        if old.get(MODEL_DIGEST, 0) and new.get(MODEL_DIGEST, old[MODEL_DIGEST]) != old[MODEL_DIGEST]:
            differences = differences or ["the model is not what that step left before"]
        return "; ".join(differences) or None

    def _difference_beyond_noise(self, old: Row, new: Row) -> str | None:
        key = self._loss_key
        if old.get(key) is None or key not in new:
            return None
        self._repeated += 1
        if self._repeated == 1:  # later learning rates may follow from the losses, as on a plateau
            for rate in filter(keys.is_lr, new):
                if old.get(rate) is not None and not math.isclose(new[rate], old[rate], rel_tol=1e-6):
                    self._other_rate = f"{rate} is {new[rate]!r} and was {old[rate]!r}"
            if self._other_rate and self._can_convict:
                return self._other_rate
        if self._repeated > WINDOW:
            return None
        self._gaps.append(abs(new[key] - old[key]))
        leaps = self._repeated == 1 and self._gaps[0] > LEAP * self._noise
        window_is_over = self._repeated == WINDOW or not self._to_repeat
        if self._can_convict and (leaps or (window_is_over and self._too_far())):
            return f"{key} is {new[key]!r} and was {old[key]!r} ({self._gap_and_noise()})"
        return None

    def _too_far(self) -> bool:
        allowed = self._tolerance * math.sqrt(WINDOW / len(self._gaps))  # few steps prove less
        return statistics.fmean(self._gaps) > allowed * self._noise

    def _gap_and_noise(self) -> str:
        return f"mean gap {statistics.fmean(self._gaps):.2g}, the curve's noise {self._noise:.2g}"

    def seam(self) -> Seam:
        """Return the verdict on what has been compared so far.

        It is `exact` for equal bits, `close` for losses within the noise under other numerics, `restored` if only the
        state could be verified, and `broken` for a fault or a difference.
        """
        repeated = console.count(self._repeated, "repeated step")
        if self._fault:
            return Seam("broken", self._fault, self._repeated)
        if not self._repeated:
            return Seam("restored", f"state verified, no step repeated, so {NOT_CHECKED}")
        if self._exact:
            return Seam("exact", f"{repeated} identical", self._repeated)
        if self._other_rate:
            detail = f"state verified; under other numerics or code, {self._other_rate}, so {NOT_CHECKED}"
            return Seam("restored", detail, self._repeated)
        if not self._too_far():
            return Seam("close", f"{repeated} close ({self._gap_and_noise()})", self._repeated)
        if self._can_convict:
            return Seam("broken", f"{repeated} too far apart ({self._gap_and_noise()})", self._repeated)
        detail = f"state verified; under other numerics, {repeated} cannot tell ({self._gap_and_noise()})"
        return Seam("restored", f"{detail}, so {NOT_CHECKED}", self._repeated)
