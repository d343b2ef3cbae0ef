"""Judging a seam: by the restored state, and by the steps that run a second time."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from harness.metrics import keys
from harness.metrics.rows import Row
from harness.record.history import Seam
from harness.runtime import console

WINDOW = 20  # runs with other numerics drift apart in the end, so only the first repeated steps count
TOLERANCE = 0.6  # for the mean gap over a whole window, in units of the curve's noise
LEAP = 8.0  # for the first gap alone


def noise(losses: Sequence[float]) -> float:
    """How far the loss moves from one step to the next by itself."""
    steps = [abs(after - before) for before, after in itertools.pairwise(losses)]
    floor = 0.02 * statistics.fmean(map(abs, losses)) if losses else 0.0  # a smooth curve, in 16 bits
    return max(statistics.fmean(steps) if steps else 0.0, floor)


class SeamCheck:
    def __init__(
        self,
        before: Sequence[Row],
        earlier: Mapping[int, Row],
        exact: bool,
        faults: Sequence[str],
        regrouped: bool = False,
    ) -> None:
        """`before` are the last rows kept, `earlier` those rolled back, `faults` those of the restore.

        `regrouped` says that batches are now split in another way, which gives BatchNorm other statistics.
        """
        self._tolerance = TOLERANCE * (2 if regrouped else 1)
        self._earlier = {step: row for step, row in earlier.items() if keys.main_loss(row)}
        self._exact = exact
        self._repeated = 0
        self._gaps: list[float] = []
        self._fault = "; ".join(faults) or None
        recorded = [*before, *(self._earlier[step] for step in sorted(self._earlier)[:WINDOW])]
        self._key = keys.main_loss(recorded[-1]) if recorded else None
        self._noise = noise([row[self._key] for row in recorded if self._key and row.get(self._key) is not None])

    @property
    def settled(self) -> bool:
        return self._fault is not None or not self._earlier

    def compare(self, row: Row) -> None:
        if (old := self._earlier.pop(row["step"], None)) is None:
            return
        shared = [key for key in row if old.get(key) is not None]
        losses = [key for key in shared if keys.is_loss(key) or key == self._key]
        if not losses:
            return
        self._repeated += 1
        if self._exact:
            wrong = [key for key in shared if (key in losses or keys.is_lr(key)) and row[key] != old[key]]
        else:
            # Later rates may follow from the losses, as on a plateau.
            rates = [key for key in shared if keys.is_lr(key) and self._repeated == 1]
            wrong = [key for key in rates if not math.isclose(row[key], old[key], rel_tol=1e-6)]
            if self._repeated <= WINDOW and self._key in losses:
                self._gaps.append(abs(row[self._key] - old[self._key]))
                leap = self._repeated == 1 and self._gaps[0] > LEAP * self._noise
                if leap or ((self._repeated == WINDOW or not self._earlier) and self._too_far()):
                    wrong.append(self._key)
        if wrong:
            key = wrong[0]
            self._fault = f"at step {row['step']}, {key} is {row[key]!r} and was {old[key]!r}"
            if key == self._key and self._gaps:
                self._fault += f" ({self._gap_and_noise()})"

    def _too_far(self) -> bool:
        allowed = self._tolerance * math.sqrt(WINDOW / len(self._gaps))  # few steps prove less
        return statistics.fmean(self._gaps) > allowed * self._noise

    def _gap_and_noise(self) -> str:
        return f"mean gap {statistics.fmean(self._gaps):.2g}, the curve's noise {self._noise:.2g}"

    def seam(self) -> Seam:
        """The verdict on what has been seen so far."""
        repeated = console.count(self._repeated, "repeated step")
        if self._fault:
            return Seam("broken", self._fault, self._repeated)
        if not self._repeated:
            return Seam("restored", "state verified, no step repeated")
        if self._exact:
            return Seam("exact", f"{repeated} identical", self._repeated)
        if not self._gaps:
            return Seam("close", repeated, self._repeated)
        verdict = "broken" if self._too_far() else "close"
        judged = "too far apart" if verdict == "broken" else "close"
        return Seam(verdict, f"{repeated} {judged} ({self._gap_and_noise()})", self._repeated)
