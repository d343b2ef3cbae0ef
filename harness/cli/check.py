"""Verify a run: every checksum, each step logged once, and every seam. Exits 1 if anything is broken."""

import argparse
import dataclasses
from typing import Any

from harness.cli import heavy_imports, printing
from harness.config import schema
from harness.config.settings import compare_flat, differences
from harness.evidence import check, code_diff, tables
from harness.evidence.compare import Comparison, Trace, compare
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--against", metavar="OTHER", help="also find the first step at which two runs diverge")
    parser.add_argument("--replay", action="store_true", help="also train straight across the newest seam")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    folder = locate.run(arguments.run, Wanted(logs=True, checkpoints="all"))
    other = locate.run(arguments.against, Wanted(logs=True)) if arguments.against else None
    found, more = check.check(folder), {}
    if not arguments.json:
        _show(folder, found)
    if other:
        more["against"] = _against(folder, other, found, speak=not arguments.json)
    if arguments.replay:
        more["replay"] = _replay(folder, found, speak=not arguments.json)
    if arguments.json:
        printing.as_json({"dir": str(folder), "ok": not found.problems, **dataclasses.asdict(found), **more})
    else:
        console.say("\n".join(f"Broken: {problem}" for problem in found.problems) or "OK: nothing is broken.")
    return int(bool(found.problems))


def _show(folder: RunFolder, found: check.Findings) -> None:
    counts = (
        f"{console.count(len(found.checkpoints), 'checkpoint')} intact, {console.count(found.steps, 'step')} logged"
    )
    console.say(f"{folder}: {counts}, {console.count(len(found.seams), 'seam')}.")
    if found.seams:
        rows = [
            [str(one.step), one.verdict, tables.loss(one.loss_before), tables.loss(one.loss_after), one.detail]
            for one in found.seams
        ]
        printing.table([["step", "seam", "loss before", "loss after", "evidence"], *rows])
    for note in found.notes:
        console.warn(note)
    for one in (one for one in found.seams if one.jump):
        console.warn(f"The loss jumps at step {one.step}, beyond the curve's noise. --replay tells if the seam did it.")


def _fields(comparison: Comparison) -> dict[str, Any]:
    return {"step": comparison.step, "summary": str(comparison), **dataclasses.asdict(comparison)}


def _against(folder: RunFolder, other: RunFolder, found: check.Findings, speak: bool) -> dict[str, Any]:
    comparison = compare(Trace.of(folder), Trace.of(other))
    if comparison.step is None and not comparison.steps and not comparison.states:
        raise InputError(f"{folder} and {other} have no step in common. Compare runs that overlap.")
    changed = differences(folder.settings(), other.settings(), schema.RECIPE, schema.LENGTH, schema.NUMERICS)
    numerics = compare_flat(folder.numerics(), other.numerics())
    changed += [one for one in numerics if one.key not in {known.key for known in changed}]
    if comparison.step is not None:
        found.problems.append(f"It diverges from {other} at step {comparison.step}.")
    if speak:
        console.say(f"Against {other}: {comparison}.")
        console.say(f"Settings that differ: {'; '.join(map(str, changed)) or 'none'}.")
    settings = {one.key: [one.old, one.new] for one in changed}
    return {"dir": str(other), **_fields(comparison), "settings": settings, **_code_against(folder, other, speak)}


def _code_against(folder: RunFolder, other: RunFolder, speak: bool) -> dict[str, Any]:
    """That of each run's latest attempt."""
    try:
        if not ((first := code_record.latest(folder)) and (second := code_record.latest(other))):
            raise InputError("An older release trained one of them, and recorded none.")
        diffs, packages = code_diff.files(first, second), code_diff.packages(first, second)
    except InputError as problem:
        console.warn(f"Their code cannot be compared. {problem}")
        return {"code": None, "packages": None}
    if speak:
        console.say(f"Packages that differ: {'; '.join(map(str, packages)) or 'none'}.")
        console.say("\n".join([f"Files that differ: {', '.join(diffs) or 'none'}.", *code_diff.shown(diffs)]))
    code = {path: "\n".join(lines) for path, lines in diffs.items()}
    return {"code": code, "packages": {one.key: [one.old, one.new] for one in packages}}


def _replay(folder: RunFolder, found: check.Findings, speak: bool) -> dict[str, Any]:
    with heavy_imports():
        from harness.evidence.replay import replay

    result = replay(folder, found.checkpoints, announce=speak)
    if result.verdict == "broken":
        found.problems.append(
            f"The replay across step {result.seam} diverges from it at step {result.comparison.step}."
        )
    if speak:
        console.say(f"Replay: {result.comparison}.")
    if result.verdict == "inconclusive":
        console.warn(f"The replay proves nothing, because the numerics differ: {'; '.join(result.excuses)}.")
    span = {"seam": result.seam, "start": result.start, "end": result.end}
    return {"verdict": result.verdict, **span, **_fields(result.comparison)}
