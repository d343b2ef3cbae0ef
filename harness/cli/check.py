"""Verify a run: every checksum, each step logged once, and every seam. Exits 1 if anything is broken."""

import argparse
import dataclasses
from typing import Any

from harness.cli import choosing, heavy_imports, printing
from harness.config import schema
from harness.config.settings import ABSENT, Difference, compare_flat, differences, flatten, with_defaults
from harness.evidence import check, code_diff, tables
from harness.evidence.compare import Comparison, Trace, compare
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.remote.locate import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or the URL of its mirror")
    parser.add_argument("--against", metavar="OTHER", help="also find the first step at which two runs diverge")
    parser.add_argument("--replay", action="store_true", help="also train straight across the newest seam")
    choosing.add_allow_writes(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    folder = locate(arguments.run, Wanted(logs=True, checkpoints="all"))
    other = locate(arguments.against, Wanted(logs=True)) if arguments.against else None
    speak = not arguments.json
    findings = check.check(folder)
    if speak:
        _show(folder, findings)
    extras = {}
    if other:
        extras["against"] = _against(folder, other, findings, speak)
    if arguments.replay:
        extras["replay"] = _replay(folder, findings, speak, arguments.allow_writes)
    if arguments.json:
        printing.as_json({"dir": str(folder), "ok": not findings.problems, **dataclasses.asdict(findings), **extras})
    elif findings.problems:
        console.say("\n".join(f"Broken: {problem}" for problem in findings.problems))
    elif arguments.replay and extras["replay"]["verdict"] == "inconclusive":
        console.say("Inconclusive: the run's files are whole, but the replay could not prove the seam.")
    else:
        console.say("OK: nothing is broken.")
    return int(bool(findings.problems))


def _show(folder: RunFolder, findings: check.Findings) -> None:
    """Print the counts, the table of seams, and the warnings."""
    checkpoints = console.count(len(findings.checkpoints), "checkpoint")
    steps = console.count(findings.steps, "step")
    console.say(f"{folder}: {checkpoints} intact, {steps} logged, {console.count(len(findings.seams), 'seam')}.")
    if findings.seams:
        rows = [
            [str(seam.step), seam.verdict, tables.loss(seam.loss_before), tables.loss(seam.loss_after), seam.detail]
            for seam in findings.seams
        ]
        printing.table([["step", "seam", "loss before", "loss after", "evidence"], *rows])
    for note in findings.notes:
        console.warn(note)
    for step in (seam.step for seam in findings.seams if seam.jump):
        console.warn(f"The loss jumps at step {step}, beyond the curve's noise. --replay tells if the seam did it.")


def _json_of(comparison: Comparison) -> dict[str, Any]:
    return {"step": comparison.step, "summary": str(comparison), **dataclasses.asdict(comparison)}


def _against(folder: RunFolder, other: RunFolder, findings: check.Findings, speak: bool) -> dict[str, Any]:
    """Compare two runs, add a divergence to the findings, and return the result for --json."""
    comparison = compare(Trace.of(folder), Trace.of(other))
    if comparison.step is None and not comparison.identical:
        if comparison.skipped_states:
            raise InputError(f"Nothing could be compared of {folder} and {other}. {comparison.why_skipped}")
        raise InputError(
            f"{folder} and {other} have no step in common at which both logged the same result or kept a checkpoint, "
            "so nothing could be compared. Compare runs that overlap."
        )
    changes = differences(folder.settings(), other.settings(), schema.RECIPE, schema.LENGTH, schema.NUMERICS)
    listed = {change.key for change in changes}
    changes += [change for change in _numerics_changes(folder, other) if change.key not in listed]
    if comparison.step is not None:
        findings.problems.append(f"It diverges from {other} at step {comparison.step}.")
    if speak:
        console.say(f"Against {other}: {comparison}.\n{comparison.coverage}")
        console.say(f"Settings that differ: {'; '.join(map(str, changes)) or 'none'}.")
    settings = {change.key: [change.old, change.new] for change in changes}
    return {"dir": str(other), **_json_of(comparison), "settings": settings, **_code_against(folder, other, speak)}


def _numerics_changes(folder: RunFolder, other: RunFolder) -> list[Difference]:
    """Return how two runs' numerics differ. A setting that an earlier release did not record had its default."""
    defaults = flatten(with_defaults({}))
    changes = compare_flat(folder.numerics(), other.numerics())
    unrecorded = {key: ([ABSENT, default], [default, ABSENT]) for key, default in defaults.items()}
    return [change for change in changes if [change.old, change.new] not in unrecorded.get(change.key, ())]


def _code_against(folder: RunFolder, other: RunFolder, speak: bool) -> dict[str, Any]:
    """Compare the source files and packages of the two runs' latest attempts, and return the result for --json."""
    try:
        first = code_record.latest(folder)
        second = code_record.latest(other)
        if not (first and second):
            raise InputError("An older release trained one of them, and recorded none.")
        diffs = code_diff.files(first, second)
        packages = code_diff.packages(first, second)
    except InputError as problem:
        console.warn(f"Their code cannot be compared. {problem}")
        return {"code": None, "packages": None}
    if speak:
        console.say(f"Packages that differ: {'; '.join(map(str, packages)) or 'none'}.")
        console.say("\n".join([f"Files that differ: {', '.join(diffs) or 'none'}.", *code_diff.shown(diffs)]))
    code = {path: "\n".join(lines) for path, lines in diffs.items()}
    return {"code": code, "packages": {package.key: [package.old, package.new] for package in packages}}


def _replay(folder: RunFolder, findings: check.Findings, speak: bool, allow_writes: bool) -> dict[str, Any]:
    """Replay the newest seam, add a divergence to the findings, and return the result for --json."""
    with heavy_imports():
        from harness.evidence.replay import replay

    result = replay(folder, findings.checkpoints, announce=speak, allow_writes=allow_writes)
    comparison = result.comparison
    if result.verdict == "broken":
        findings.problems.append(f"The replay across step {result.seam} diverges from it at step {comparison.step}.")
    if speak:
        console.say(f"Replay: {comparison}.\n{comparison.coverage}")
    if result.verdict == "inconclusive":
        console.warn(f"The replay proves nothing, because the numerics differ: {'; '.join(result.reasons)}.")
    span = {"seam": result.seam, "start": result.start, "end": result.end}
    return {"verdict": result.verdict, **span, "reasons": result.reasons, **_json_of(comparison)}
