"""This module does `check`: it verifies everything that a run's own files can prove about it."""

import collections
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from harness.checkpoint import frozen, in_mirror, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.evidence.reports import curves
from harness.evidence.reports.curves import Curves, Series
from harness.metrics import epochs, keys, media_index, rows
from harness.record import code_record, history, mirror_progress, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import seam
from harness.runtime import console
from harness.runtime.errors import InputError

JUMP = 6.0  # in units of the curve's noise


@dataclass(frozen=True)
class SeamFinding:
    """A SeamFinding is the verdict on one resume, with the loss on both sides of it. Its fields are JSON keys."""

    attempt: int
    step: int
    verdict: str
    detail: str
    loss_before: float | None
    loss_after: float | None
    jump: bool


@dataclass
class Findings:
    """Findings hold all that `check` found in a run. The fields are JSON keys."""

    checkpoints: list[int] = field(default_factory=list)  # the steps of the intact ones
    steps: int = 0
    seams: list[SeamFinding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # damage to files that a resume makes anew, and what is unchecked


def check(folder: RunFolder) -> Findings:
    """Verify a run's checkpoints, config, history, code, curve, media and seams, and hold them against each other."""
    findings = Findings()
    attempts = folder.history()
    intact = _intact_checkpoints(folder, findings.problems)
    notes = {saved.step: in_mirror.read(store.path_of(folder.checkpoints, saved.step)) for saved in intact}
    findings.checkpoints = [step for step, note in notes.items() if not note]
    if unchecked := {step: note.url for step, note in notes.items() if note}:
        findings.notes.append(
            f"The tensors of step {console.some(map(str, unchecked))} are only in the mirror, and were not checked. "
            f"To check them: {console.command('check', unchecked[max(unchecked)])}"
        )
    newest = intact[-1] if intact else None
    if not (newest and newest.notes.recipe):
        folder.settings()  # refuses a config that cannot be read
    if fault := recipe.fault_in_config(folder, newest):
        findings.problems.append(f"{fault}.")
    if folder.url and (damage := (mirror_progress.read(folder) or {}).get("problem")):
        findings.problems.append(damage)
    findings.problems += _faults_in_history(folder, attempts, intact)
    findings.problems += dict.fromkeys(_faults_in_code(folder, attempts))

    curve = curves.read(folder.metrics)
    findings.steps = len(curve.steps)
    first = newest.origin["step"] if newest else 0
    if attempts:
        first = attempts[0].start_step
    findings.problems += _faults_in_steps(curve, first, newest.step if newest else first)
    if not folder.in_use():  # a resume rolls the curve back while this reads it
        findings.problems += _edits_to_curve(folder, attempts, intact)
        findings.problems += _losses_unlike_checkpoints(folder, curve, intact)
        findings.problems += _faults_in_media(folder, intact)
        findings.notes += _missing_views(folder, attempts, newest)

    findings.seams = [_seam(attempt, curve.loss) for attempt in attempts if attempt.seam]
    for finding in findings.seams:
        if finding.verdict == "broken":
            findings.problems.append(f"The seam at step {finding.step} is broken: {finding.detail}.")
    return findings


def _intact_checkpoints(folder: RunFolder, problems: list[str]) -> list[Manifest]:
    """Verify every checkpoint. Return the manifests of the good ones, and add what is damaged to `problems`."""
    check_owner = folder.check_owner()
    intact = []
    for step in store.steps(folder.checkpoints):
        path = store.path_of(folder.checkpoints, step)
        try:
            intact.append(store.verify(folder.checkpoints, step, check_owner, skip_mirrored=True))
        except Damaged as problem:
            if path.exists():  # a live run may have pruned it
                problems.append(f"Checkpoint {path.name} is damaged: {problem}.")
    mendable = (path for checkpoint in intact for path in frozen.faults(folder.checkpoints, checkpoint))
    for path in dict.fromkeys(mendable):
        problems.append(f"{path} is damaged or missing. Nothing is lost yet, and a resume mends it.")
    return intact


def _faults_in_history(folder: RunFolder, attempts: list[AttemptRecord], intact: list[Manifest]) -> Iterator[str]:
    """Yield what is wrong with attempts.jsonl, and where it disagrees with the checkpoints."""
    if not folder.attempts.is_file():
        yield f"{folder.attempts.name} is missing."
        return
    if damaged := history.damaged_lines(folder.attempts):
        yield f"{folder.attempts.name} has damaged or edited lines: {console.some(map(str, damaged))}."
    recorded = {(attempt.number, attempt.run) for attempt in attempts}
    unexplained = [str(saved.step) for saved in intact if (saved.attempt, saved.notes.run) not in recorded]
    if unexplained:
        yield f"{folder.attempts.name} lacks the attempt that saved step {console.some(unexplained)}."
    if len({attempt.run for attempt in attempts} - {None}) > 1:
        yield f"{folder.attempts.name} has attempts of more than one run."
    if attempts and not folder.in_use():
        needed = _last_step_saved(attempts)
        kept = store.steps(folder.checkpoints)
        if needed is not None and max(kept, default=-1) < needed:
            yield f"The checkpoint of step {needed} is missing." if kept else "The run has no checkpoint."


def _last_step_saved(attempts: list[AttemptRecord]) -> int | None:
    """Return the latest step of which the history proves that it had a checkpoint, or None."""
    last = attempts[-1]
    if last.state == "finished" or (last.state == "stopped" and last.cause != history.UNSAVED):
        return last.end_step
    return last.start_step if last.start_step > attempts[0].start_step else None


def _faults_in_code(folder: RunFolder, attempts: list[AttemptRecord]) -> Iterator[str]:
    """Yield a message for each file of recorded code that is missing or damaged."""
    for name in dict.fromkeys(attempt.code for attempt in attempts if attempt.code):
        try:
            yield from code_record.CodeRecord.at(folder.code / name).faults()
        except InputError as problem:
            yield str(problem)


def _edits_to_curve(folder: RunFolder, attempts: list[AttemptRecord], intact: list[Manifest]) -> Iterator[str]:
    """Yield the spans of steps in which metrics.jsonl has been changed since it was written.

    Each checkpoint has a digest of the rows before its own, and the last attempt's end has a digest of all rows.
    """
    seals = {saved.step - 1: saved.notes.curve for saved in intact if saved.notes.curve}
    if attempts and attempts[-1].curve and attempts[-1].state in ("finished", "stopped"):
        seals[attempts[-1].end_step or 0] = attempts[-1].curve
    if not seals:
        return
    since = max(seal["since"] for seal in seals.values())
    checked_to = since
    digest = 0
    for step, line in rows.lines(folder.metrics):
        if step <= since:
            continue
        digest = rows.chained(digest, line)
        if step not in seals:
            continue
        if digest != seals[step]["digest"]:
            span = f"step {step}" if step == checked_to + 1 else f"steps {checked_to + 1} to {step}"
            yield f"{folder.metrics.name} is not as it was written, in {span}."
        digest = seals[step]["digest"]  # so that one edit does not put all later spans in doubt
        checked_to = step


def _losses_unlike_checkpoints(folder: RunFolder, curve: Curves, intact: list[Manifest]) -> Iterator[str]:
    """Yield a message for each checkpoint that noted another loss for its step than the curve has."""
    losses = curve.series.get(keys.LOSS)
    if not losses:
        return
    for saved in intact:
        logged = losses.between(saved.step - 1, saved.step)
        if logged and saved.notes.loss is not None and logged[0] != saved.notes.loss:
            yield f"{folder.metrics.name} has another loss at step {saved.step} than that step's checkpoint."


def _faults_in_media(folder: RunFolder, intact: list[Manifest]) -> Iterator[str]:
    """Yield what is damaged or missing in media.jsonl, and among the pictures that it lists."""
    index = folder.media_index.name
    lines = list(media_index.read(folder.media_index))
    entries = list(filter(None, lines))
    damaged = [str(number) for number, entry in enumerate(lines, 1) if not entry]
    if damaged:
        yield f"{index} has damaged or edited lines: {console.some(damaged)}."
    counts = collections.Counter((entry.name, entry.step) for entry in entries)
    repeated = [f"{name} at step {step}" for (name, step), count in counts.items() if count > 1]
    if repeated:
        yield f"Media logged more than once: {console.some(repeated, 3)} ({index})."
    for saved in reversed(intact):
        lacking = saved.notes.media - len(damaged) - sum(step <= saved.step for _, step in counts)
        if lacking > 0:
            yield f"{index} lacks {console.count(lacking, 'line')} that it had at step {saved.step}."
            break
    pictures = (entry for entry in entries if entry.kind == "image")
    lost = [entry.content["file"] for entry in pictures if not media_index.picture(folder.media, entry)]
    if lost:
        yield f"Pictures in {folder.media.name}/ are damaged or missing: {console.some(lost, 3)}."


def _missing_views(folder: RunFolder, attempts: list[AttemptRecord], newest: Manifest | None) -> Iterator[str]:
    """Yield a note for each missing file that only shows the run: epochs.csv, the log and TensorBoard's events."""
    if newest and not epochs.is_whole(folder.epochs, newest.epoch, folder.metrics):
        yield f"{folder.epochs.name} is missing or damaged. A resume makes it anew."
    if attempts and not folder.log.is_file():
        yield f"{folder.log.name} is missing."
    if any(attempt.tensorboard for attempt in attempts) and not any(folder.tensorboard.glob("events.*")):
        yield f"{folder.tensorboard.name}/ has no event file. A resume makes one anew."


def _faults_in_steps(curve: Curves, first: int, reached: int) -> Iterator[str]:
    """Yield what is wrong unless each step after `first`, at least up to `reached`, is logged once and in order."""
    if curve.damaged:
        yield f"metrics.jsonl has damaged lines: {console.some(map(str, curve.damaged))}."
    unique, counts = np.unique(curve.steps, return_counts=True)
    if (counts > 1).any():
        yield f"Steps logged more than once: {console.some(map(str, unique[counts > 1]))} (metrics.jsonl)."
    elif (np.diff(curve.steps) < 0).any():
        yield "The steps in metrics.jsonl are out of order."
    last = max([reached, *unique[-1:]])
    bounds = np.concatenate([[first], unique[unique > first], [last + 1]])
    gaps = [(bounds[index] + 1, bounds[index + 1] - 1) for index in np.flatnonzero(np.diff(bounds) > 1)]
    if gaps:
        spans = (str(start) if start == end else f"{start} to {end}" for start, end in gaps)
        yield f"Steps not logged: {console.some(spans)} (metrics.jsonl)."


def _seam(attempt: AttemptRecord, loss: Series | None) -> SeamFinding:
    """Return an attempt's recorded seam, with the loss on both sides and whether it jumps there."""
    assert attempt.seam
    step = attempt.start_step
    before = loss.between(step - seam.WINDOW, step) if loss else []
    after = loss.between(step, step + seam.WINDOW) if loss else []
    jump = False
    if len(before) >= 5 and after and attempt.seam.verdict != "exact":  # an exact one has proved its curve
        # Medians, because one batch may be odd: an epoch's last is often short.
        moved = abs(statistics.median(after[:3]) - statistics.median(before[-3:]))
        jump = moved > JUMP * seam.noise(before)
    loss_before = before[-1] if before else None
    loss_after = after[0] if after else None
    return SeamFinding(attempt.number, step, attempt.seam.verdict, attempt.seam.detail, loss_before, loss_after, jump)
