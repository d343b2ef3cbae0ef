"""attempts.jsonl: the start, seam and end of each attempt, as one event a line."""

import codecs
import contextlib
import dataclasses
import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.metrics import rows
from harness.runtime import console, files

VANISHED = "killed, or the machine went down"
UNSAVED = "stopped without saving"
_ORIGIN = ("hardware", "harness", "python", "git", "dirty", "command", "cwd", "launch", "ranks")


@dataclass(frozen=True)
class Seam:
    """Where an attempt meets the one before it."""

    verdict: str  # exact, close, restored or broken
    detail: str
    repeated: int = 0


@dataclass(frozen=True)
class AttemptRecord:
    number: int
    start_step: int
    started: str
    device: str
    numerics: dict[str, Any]
    run: str | None = None  # the id that its checkpoints have
    script: dict[str, Any] | None = None  # the `words` after `python` that started it, and its `cwd`
    code: str | None = None  # the name of its index in code/
    origin: dict[str, Any] = field(default_factory=dict)  # where it ran: see _ORIGIN
    total_steps: int | None = None
    tensorboard: bool = False
    changed: list[str] = field(default_factory=list)  # numerics, against the attempt before
    seam: Seam | None = None
    end_step: int | None = None
    end_time: str | None = None
    state: str | None = None  # finished, stopped, failed or crashed; None until the end is recorded
    cause: str | None = None
    best: dict[str, Any] | None = None  # the run's best metric when this attempt ended
    curve: dict[str, int] | None = None  # as in a checkpoint's notes, but with the last row
    non_finite: int | None = None  # the step at which it met a NaN or an infinity
    passing_fault: int | None = None  # the step at which the attempt before it did, and this one did not


def summary(attempt: AttemptRecord) -> str:
    line = f"Attempt {attempt.number} from step {attempt.start_step} on {attempt.device}"
    if attempt.seam:
        line += f", seam {attempt.seam.verdict}: {attempt.seam.detail}"
    if attempt.state:
        line += f"; {attempt.state} at step {attempt.end_step}"
    return line + (f" ({attempt.cause})" if attempt.cause and attempt.cause != attempt.state else "")


def abandoned(attempt: AttemptRecord, curve: Path) -> AttemptRecord:
    """The record of an attempt that was killed together with whatever could have recorded its end."""
    step, time = attempt.start_step, attempt.started
    if (last := rows.last_rows(curve, 1)) and last[0].get("attempt") == attempt.number:
        step, time = last[0]["step"], timestamp(curve.stat().st_mtime)
    return dataclasses.replace(attempt, end_step=step, end_time=time, state="crashed", cause=VANISHED)


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.datetime.now() if seconds is None else datetime.datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="milliseconds")


def seconds_between(earlier: str, later: str) -> float:
    return (datetime.datetime.fromisoformat(later) - datetime.datetime.fromisoformat(earlier)).total_seconds()


def event(kind: str, attempt: int, step: int, **details: Any) -> dict[str, Any]:
    return {"event": kind, "attempt": attempt, "step": step, "time": timestamp(), **details}


def append(path: Path, *events: dict[str, Any]) -> bool:
    """Record events, each with a checksum that covers the line before it too. A failing disk gets a warning."""
    try:
        files.repair_tail(path)
        with open(path, "a+b") as file:
            lines = [next(files.lines_backwards(file), (0, b""))[1]]
            for one in events:
                lines.append(json.dumps({**one, "checksum": _checksum(lines[-1], one)}).encode() + b"\n")
            file.write(b"".join(lines[1:]))
        files.sync(path)
    except OSError as problem:
        console.warn(f"Could not write to {path}: {problem}")
        return False
    return True


def _checksum(line_before: bytes, one: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(line_before.strip() + json.dumps(one).encode())


def damaged_lines(path: Path) -> list[int]:
    """The numbers of the lines that are not as they were written, or that follow a gap."""
    found, before, chained = [], b"", False
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        if not line.strip():
            continue
        one = files.parse_record(line.removeprefix(codecs.BOM_UTF8))
        chained = chained or (one is not None and "checksum" in one)
        if one is None or (chained and one.pop("checksum", None) != _checksum(before, one)):
            found.append(number)
        before = line.removeprefix(codecs.BOM_UTF8)
    return found


def read(path: Path) -> list[AttemptRecord]:
    attempts: dict[int, dict[str, Any]] = {}
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        # A damaged line loses its own event and no other.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            _fold(files.parse_record(line) or {}, attempts)
    return [AttemptRecord(**fields) for fields in attempts.values()]


def _fold(one: dict[str, Any], attempts: dict[int, dict[str, Any]]) -> None:
    number, step, time = int(one["attempt"]), int(one["step"]), one["time"]
    datetime.datetime.fromisoformat(time)
    if one["event"] == "start":
        kept = {key: one[key] for key in ("device", "numerics", "total_steps", "tensorboard", "changed")}
        attempts[number] = {"number": number, "start_step": step, "started": time, **kept}
        attempts[number].update(run=one.get("run"), script=one.get("script"), code=one.get("code"))
        attempts[number]["origin"] = {key: one[key] for key in _ORIGIN if key in one}
        return
    # A full disk may have cost the start. What followed still counts.
    attempts.setdefault(number, {"number": number, "start_step": step, "started": time, "device": "?", "numerics": {}})
    if one["event"] == "plan":
        attempts[number]["total_steps"] = one["total_steps"]
    elif one["event"] == "code":
        attempts[number]["code"] = one["code"]
    elif one["event"] == "passing fault":
        attempts[number]["passing_fault"] = step
    elif one["event"] == "seam":
        attempts[number]["seam"] = Seam(one["seam"], one["detail"], one["repeated"])
    elif one["event"] == "end":
        attempts[number].update(end_step=step, end_time=time, state=one["state"], cause=one["cause"])
        attempts[number].update(best=one.get("best"), curve=one.get("curve"), non_finite=one.get("non_finite"))
