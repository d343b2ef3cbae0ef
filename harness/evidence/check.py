"""Everything that a run's own files can prove about it."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from harness.checkpoint import frozen, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.evidence import curves
from harness.evidence.curves import Curves, Series
from harness.metrics import epochs, keys, rows
from harness.record import code_record, history, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import seam
from harness.runtime import console
from harness.runtime.errors import InputError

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
    notes: list[str] = field(default_factory=list)  # of the files that are only views


def check(folder: RunFolder) -> Findings:
    found, attempts, vet = Findings(), folder.history(), folder.vet()
    intact: list[Manifest] = []
    for step in store.steps(folder.checkpoints):
        try:
            intact.append(store.verify(folder.checkpoints, step, vet))
        except Damaged as problem:
            if (path := store.path_of(folder.checkpoints, step)).exists():  # a live run may have pruned it
                found.problems.append(f"Checkpoint {path.name} is damaged: {problem}.")
    found.checkpoints = [one.step for one in intact]
    for path in dict.fromkeys(path for one in intact for path in frozen.faults(folder.checkpoints, one)):
        found.problems.append(f"{path} is damaged or missing. Nothing is lost yet, and a resume mends it.")
    newest = intact[-1] if intact else None
    if not (newest and newest.notes.recipe):
        folder.settings()  # refuses a config that cannot be read
    if fault := recipe.fault_in_config(folder, newest):
        found.problems.append(f"{fault}.")
    found.problems += _faults_in_history(folder, attempts, intact)
    found.problems += dict.fromkeys(_faults_in_code(folder, attempts))
    curve = curves.read(folder.metrics)
    found.steps = len(curve.steps)
    first = attempts[0].start_step if attempts else newest.origin["step"] if newest else 0
    found.problems += _faults_in_steps(curve, first, max(found.checkpoints, default=first))
    if not folder.in_use():  # a resume rolls the curve back while this reads it
        found.problems += _edits_to_curve(folder, curve, attempts, intact)
        found.notes += _missing_views(folder, attempts, newest)
    found.seams = [_seam(one, curve.loss) for one in attempts if one.seam]
    found.problems += [
        f"The seam at step {s.step} is broken: {s.detail}." for s in found.seams if s.verdict == "broken"
    ]
    return found


def _faults_in_history(folder: RunFolder, attempts: list[AttemptRecord], intact: list[Manifest]) -> Iterator[str]:
    if not folder.attempts.is_file():
        yield f"{folder.attempts.name} is missing."
        return
    if damaged := history.damaged_lines(folder.attempts):
        yield f"{folder.attempts.name} has damaged or edited lines: {console.some(map(str, damaged))}."
    known = {(one.number, one.run) for one in attempts}
    if strangers := [str(one.step) for one in intact if (one.attempt, one.notes.run) not in known]:
        yield f"{folder.attempts.name} lacks the attempt that saved step {console.some(strangers)}."
    if len({one.run for one in attempts} - {None}) > 1:
        yield f"{folder.attempts.name} has attempts of more than one run."
    if attempts and not folder.in_use():
        last, there = attempts[-1], store.steps(folder.checkpoints)
        saved = last.state == "finished" or (last.state == "stopped" and last.cause != history.UNSAVED)
        needed = last.end_step if saved else last.start_step if last.start_step > attempts[0].start_step else None
        if needed is not None and max(there, default=-1) < needed:
            yield f"The checkpoint of step {needed} is missing." if there else "The run has no checkpoint."


def _faults_in_code(folder: RunFolder, attempts: list[AttemptRecord]) -> Iterator[str]:
    for name in dict.fromkeys(one.code for one in attempts if one.code):
        try:
            yield from code_record.CodeRecord.at(folder.code / name).faults()
        except InputError as problem:
            yield str(problem)


def _edits_to_curve(
    folder: RunFolder, curve: Curves, attempts: list[AttemptRecord], intact: list[Manifest]
) -> Iterator[str]:
    """Each checkpoint has a digest of the rows before its own, and the last attempt's end has one of them all."""
    sealed = {one.step - 1: one.notes.curve for one in intact if one.notes.curve}
    if attempts and attempts[-1].curve and attempts[-1].state in ("finished", "stopped"):
        sealed[attempts[-1].end_step or 0] = attempts[-1].curve
    digest, since = 0, max((one["since"] for one in sealed.values()), default=0)
    good = since
    for step, line in rows.lines(folder.metrics) if sealed else ():
        if step > since:
            digest = rows.chained(digest, line)
            if step in sealed:
                if digest != sealed[step]["digest"]:
                    span = f"step {step}" if step == good + 1 else f"steps {good + 1} to {step}"
                    yield f"{folder.metrics.name} is not as it was written, in {span}."
                digest, good = sealed[step]["digest"], step
    losses = curve.series.get(keys.LOSS)
    for one in intact if losses else ():
        if (
            one.notes.loss is not None
            and losses
            and losses.between(one.step - 1, one.step)[:1] not in ([], [one.notes.loss])
        ):
            yield f"{folder.metrics.name} has another loss at step {one.step} than that step's checkpoint."


def _missing_views(folder: RunFolder, attempts: list[AttemptRecord], newest: Manifest | None) -> Iterator[str]:
    if newest and not epochs.is_whole(folder.epochs, newest.epoch, folder.metrics):
        yield f"{folder.epochs.name} is missing or damaged. A resume makes it anew."
    if attempts and not folder.log.is_file():
        yield f"{folder.log.name} is missing."
    if any(one.tensorboard for one in attempts) and not any(folder.tensorboard.glob("events.*")):
        yield f"{folder.tensorboard.name}/ has no event file. A resume makes one anew."


def _faults_in_steps(curve: Curves, first: int, reached: int) -> list[str]:
    faults = [f"metrics.jsonl has damaged lines: {console.some(map(str, curve.damaged))}."] * bool(curve.damaged)
    unique, counts = np.unique(curve.steps, return_counts=True)
    if (counts > 1).any():
        faults.append(f"Steps logged more than once: {console.some(map(str, unique[counts > 1]))} (metrics.jsonl).")
    elif (np.diff(curve.steps) < 0).any():
        faults.append("The steps in metrics.jsonl are out of order.")
    bounds = np.concatenate([[first], unique[unique > first], [max([reached, *unique[-1:]]) + 1]])
    gaps = [(bounds[at] + 1, bounds[at + 1] - 1) for at in np.flatnonzero(np.diff(bounds) > 1)]
    if gaps:
        faults.append(
            f"Steps not logged: {console.some(str(a) if a == b else f'{a} to {b}' for a, b in gaps)} (metrics.jsonl)."
        )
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
