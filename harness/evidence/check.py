"""Everything that a run's own files can prove about it."""

import statistics
from dataclasses import dataclass, field

import numpy as np

from harness.checkpoint import store
from harness.checkpoint.manifest import Damaged
from harness.evidence import curves
from harness.evidence.curves import Curves, Series
from harness.run import seam
from harness.run.folder import RunFolder
from harness.run.history import AttemptRecord
from harness.runtime import console

JUMP = 6.0  # in units of the curve's noise


@dataclass(frozen=True)
class SeamFinding:
    attempt: int
    step: int
    verdict: str
    detail: str
    loss_before: float | None
    loss_after: float | None
    jump: bool


@dataclass
class Findings:
    checkpoints: list[int] = field(default_factory=list)  # those that are intact
    steps: int = 0
    seams: list[SeamFinding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(folder: RunFolder) -> Findings:
    found, attempts = Findings(), folder.history()
    folder.settings()  # refuses a config that cannot be read
    for step in store.steps(folder.checkpoints):
        try:
            store.verify(folder.checkpoints, step)
            found.checkpoints.append(step)
        except Damaged as problem:
            if (path := store.path_of(folder.checkpoints, step)).exists():  # a live run may have pruned it
                found.problems.append(f"Checkpoint {path.name} is damaged: {problem}.")
    ended = attempts and attempts[-1].state in ("finished", "stopped")
    if ended and not found.checkpoints and not found.problems:
        found.problems.append("The run has no checkpoint.")
    curve = curves.read(folder.metrics)
    found.steps = len(curve.steps)
    first = attempts[0].start_step if attempts else 0
    found.problems += _faults_in_steps(curve, first, max(found.checkpoints, default=first))
    found.seams = [_seam(one, curve.loss) for one in attempts if one.seam]
    found.problems += [
        f"The seam at step {s.step} is broken: {s.detail}." for s in found.seams if s.verdict == "broken"
    ]
    return found


def _faults_in_steps(curve: Curves, first: int, reached: int) -> list[str]:
    faults = [f"metrics.jsonl has damaged lines: {console.some(map(str, curve.damaged))}."] * bool(curve.damaged)
    unique, counts = np.unique(curve.steps, return_counts=True)
    if (counts > 1).any():
        faults.append(f"Steps logged more than once: {console.some(map(str, unique[counts > 1]))}.")
    elif (np.diff(curve.steps) < 0).any():
        faults.append("The steps in metrics.jsonl are out of order.")
    bounds = np.concatenate([[first], unique[unique > first], [max([reached, *unique[-1:]]) + 1]])
    gaps = [(bounds[at] + 1, bounds[at + 1] - 1) for at in np.flatnonzero(np.diff(bounds) > 1)]
    if gaps:
        faults.append(f"Steps not logged: {console.some(str(a) if a == b else f'{a} to {b}' for a, b in gaps)}.")
    return faults


def _seam(attempt: AttemptRecord, loss: Series | None) -> SeamFinding:
    assert attempt.seam
    step = attempt.start_step
    before = loss.between(step - seam.WINDOW, step) if loss else []
    after = loss.between(step, step + seam.WINDOW) if loss else []
    jump = False
    if len(before) >= 5 and after and attempt.seam.verdict != "exact":  # an exact one has proved its curve
        # Medians, because one batch may be odd: an epoch's last is often short.
        moved = abs(statistics.median(after[:3]) - statistics.median(before[-3:]))
        jump = moved > JUMP * seam.noise(before)
    sides = (before[-1] if before else None, after[0] if after else None)
    return SeamFinding(attempt.number, step, attempt.seam.verdict, attempt.seam.detail, *sides, jump)
