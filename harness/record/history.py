"""This module writes and reads attempts.jsonl, which has the start, seam and end of each attempt as events."""

import codecs
import dataclasses
import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.metrics import rows
from harness.record import events
from harness.record.events import Event
from harness.runtime import console, files

VANISHED = "killed, or the machine went down"
UNSAVED = "stopped without saving"
_FROM_START = ("device", "numerics", "total_steps", "tensorboard", "changed", "run", "script", "code")
_FROM_END = ("state", "cause", "best", "curve", "non_finite")
_ORIGIN = ("hardware", "harness", "python", "git", "dirty", "command", "cwd", "launch", "ranks")


@dataclass(frozen=True)
class Seam:
    """A seam is where an attempt takes over from the one before. Its verdict says how well the two agree."""

    verdict: str  # exact, close, restored or broken
    detail: str
    repeated: int = 0  # how many steps both attempts ran


@dataclass(frozen=True)
class AttemptRecord:
    """This record gathers all that the events say about one attempt, which is one process's turn at a run."""

    number: int
    start_step: int
    started: str
    device: str
    numerics: dict[str, Any]  # all that decides the bits besides the recipe
    run: str | None = None  # the id that its checkpoints have
    script: dict[str, Any] | None = None  # the `words` after `python` that started it, and its `cwd`
    code: str | None = None  # the name of its index in code/
    origin: dict[str, Any] = field(default_factory=dict)  # where it ran: see _ORIGIN
    total_steps: int | None = None
    tensorboard: bool = False
    changed: list[str] = field(default_factory=list)  # how its numerics differ from the previous attempt's
    seam: Seam | None = None
    end_step: int | None = None
    end_time: str | None = None
    state: str | None = None  # finished, stopped, failed or crashed; None until the end is recorded
    cause: str | None = None
    best: dict[str, Any] | None = None  # the run's best metric when this attempt ended
    curve: dict[str, int] | None = None  # a `digest` of the rows after the step `since`
    non_finite: int | None = None  # the step at which it met a NaN or an infinity
    passing_fault: int | None = None  # the step of the previous attempt's NaN, if it did not come back


def summary(attempt: AttemptRecord) -> str:
    """Describe an attempt's start, seam and end in one line."""
    line = f"Attempt {attempt.number} from step {attempt.start_step} on {attempt.device}"
    if attempt.seam:
        line += f", seam {attempt.seam.verdict}: {attempt.seam.detail}"
    if attempt.state:
        line += f"; {attempt.state} at step {attempt.end_step}"
    if attempt.cause and attempt.cause != attempt.state:
        line += f" ({attempt.cause})"
    return line


def abandoned(attempt: AttemptRecord, curve: Path) -> AttemptRecord:
    """Return an attempt that has no recorded end as one that crashed after its last row in `curve`."""
    step = attempt.start_step
    time = attempt.started
    last_row = next(rows.backwards(curve), None)
    if last_row and last_row.get("attempt") == attempt.number:
        step = last_row["step"]
        time = timestamp(curve.stat().st_mtime)
    return dataclasses.replace(attempt, end_step=step, end_time=time, state="crashed", cause=VANISHED)


def timestamp(seconds: float | None = None) -> str:
    """Return a Unix time, or the present, as local ISO time with its zone."""
    moment = datetime.datetime.now() if seconds is None else datetime.datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="milliseconds")


def seconds_between(earlier: str, later: str) -> float:
    """Return the seconds from one of the events' times to another."""
    return (datetime.datetime.fromisoformat(later) - datetime.datetime.fromisoformat(earlier)).total_seconds()


def event(kind: str, attempt: int, step: int, **details: Any) -> Event:
    """Return a new event, stamped with the present time."""
    return {"event": kind, "attempt": attempt, "step": step, "time": timestamp(), **details}


def append(path: Path, *new_events: Event) -> bool:
    """Append events durably, and return whether that worked. A failing disk gets a warning.

    Each event's checksum also covers the line before it, so that a missing line shows.
    """
    try:
        if torn := files.repair_tail(path).strip():
            console.warn(f"{path} ended in an unfinished or damaged line of {len(torn):,} bytes, which is dropped.")
        with open(path, "a+b") as file:
            _, line = next(files.lines_backwards(file), (0, b""))
            lines = []
            for new_event in new_events:
                line = json.dumps({**new_event, "checksum": _checksum(line, new_event)}).encode() + b"\n"
                lines.append(line)
            file.write(b"".join(lines))
        files.sync(path)
    except OSError as problem:
        console.warn(f"Could not write to {path}: {problem}")
        return False
    return True


def _checksum(line_before: bytes, content: Event) -> str:
    return xxhash.xxh3_64_hexdigest(line_before.strip() + json.dumps(content).encode())


def damaged_lines(path: Path) -> list[int]:
    """Return the numbers of the lines that are malformed, are not as they were written, or follow a missing line."""
    damaged = []
    line_before = b""
    has_checksums = False  # the first release wrote none
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        if not line.strip():
            continue
        line = line.removeprefix(codecs.BOM_UTF8)
        parsed = files.parse_record(line) or {}
        has_checksums = has_checksums or "checksum" in parsed
        checksum = parsed.pop("checksum", None)
        if events.usable_part(parsed) != parsed or (has_checksums and checksum != _checksum(line_before, parsed)):
            damaged.append(number)
        line_before = line
    return damaged


def read(path: Path) -> list[AttemptRecord]:
    """Return a run's attempts, oldest first. Damage costs only the value or the event that it touches."""
    if not path.is_file():
        return []
    attempts: dict[int, dict[str, Any]] = {}
    for line in path.read_bytes().splitlines():
        if usable := events.usable_part(files.parse_record(line)):
            _fold(usable, attempts)
    return [AttemptRecord(**fields) for fields in attempts.values()]


def _fold(entry: Event, attempts: dict[int, dict[str, Any]]) -> None:
    """Add what an event says to the fields of its attempt's `AttemptRecord`."""
    number = entry["attempt"]
    kind = entry["event"]
    # A full disk may have cost the start event. What followed it still counts.
    if kind == "start" or number not in attempts:
        start = {"number": number, "start_step": entry["step"], "started": entry["time"]}
        attempts[number] = {**start, "device": "?", "numerics": {}}
    fields = attempts[number]

    if kind == "start":
        fields.update({key: entry[key] for key in _FROM_START if key in entry})
        fields["origin"] = {key: entry[key] for key in _ORIGIN if key in entry}
    elif kind == "plan":
        fields["total_steps"] = entry["total_steps"]
    elif kind == "code":
        fields["code"] = entry["code"]
    elif kind == "passing fault":
        fields["passing_fault"] = entry["step"]
    elif kind == "seam":
        fields["seam"] = Seam(entry["seam"], entry["detail"], entry["repeated"])
    elif kind == "end":
        fields.update(end_step=entry["step"], end_time=entry["time"])
        fields.update({key: entry.get(key) for key in _FROM_END})
