"""This module tells how two copies of a run are related: whether a checkpoint of one lies on the way to the other's."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Manifest
from harness.metrics import keys, rows
from harness.record import history
from harness.record.folder import RunFolder
from harness.runtime import files


class Start(NamedTuple):
    """A start tells an attempt from another machine's attempt of the same number."""

    step: int
    time: str


Starts = dict[int, Start]  # by the attempt's number


def damaged_lines(folder: RunFolder) -> list[int]:
    """Return the numbers of the lines of attempts.jsonl that fail their checksums."""
    with contextlib.suppress(FileNotFoundError):
        return history.damaged_lines(folder.attempts)
    return []


def starts_of(folder: RunFolder) -> Starts:
    """Return the start of each attempt, from those lines of attempts.jsonl that pass their checksums."""
    lines = read_or_empty(folder.attempts).split(b"\n")[:-1]
    damaged = set(damaged_lines(folder))
    starts = {}
    for number, line in enumerate(lines, 1):
        event = files.parse_record(line) or {}
        if number not in damaged and event.get("event") == "start":
            with contextlib.suppress(KeyError, TypeError, ValueError):
                starts[int(event["attempt"])] = Start(int(event["step"]), event["time"])
    return starts


def read_or_empty(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def is_abandoned(step: int, attempt: int, starts: Starts) -> bool:
    """Return whether a later attempt went back to before this step of this attempt."""
    return any(number > attempt and start.step < step for number, start in starts.items())


def ids_of(folder: RunFolder) -> set[str]:
    """Return the run's id as its history has it and as its newest checkpoint has it. Either may be damaged."""
    checkpoint = folder.newest_manifest()
    return set(filter(None, (folder.identity(), checkpoint.notes.run if checkpoint else None)))


def is_same_run(first: RunFolder, second: RunFolder) -> bool:
    return bool(ids_of(first) & ids_of(second))


def seal_of(folder: RunFolder, step: int) -> str | None:
    """Return the checksum that a checkpoint's manifest gives for itself. It identifies the whole checkpoint."""
    path = store.path_of(folder.checkpoints, step) / manifest.NAME
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(128).partition(b'"checksum": "')[2][:32].decode("latin-1")
    return None


def leads_to(earlier: Manifest, its_folder: RunFolder, later: Manifest, later_folder: RunFolder) -> bool:
    """Return whether training passed through the checkpoint `earlier` on its way to the checkpoint `later`."""
    if earlier.step > later.step:
        return False
    if seal_of(its_folder, earlier.step) == seal_of(later_folder, earlier.step):
        return True
    saver = starts_of(its_folder).get(earlier.attempt)
    starts = {number: start for number, start in starts_of(later_folder).items() if number <= later.attempt}
    if saver and earlier.attempt in starts:
        return starts[earlier.attempt] == saver and not is_abandoned(earlier.step, earlier.attempt, starts)
    # The first attempt made the run's id, so it needs no history to be told from another machine's.
    is_of_first_attempt = earlier.attempt == 1 and earlier.notes.run and earlier.notes.run == later.notes.run
    if is_of_first_attempt and starts.keys() >= set(range(2, later.attempt + 1)):
        return not is_abandoned(earlier.step, earlier.attempt, starts)
    # A history does not know that attempt, perhaps through damage. The curve can tell as well.
    return is_curve_of(earlier, rows.lines(later_folder.metrics))


def is_curve_of(checkpoint: Manifest, lines: Iterable[tuple[int, bytes]]) -> bool:
    """Return whether rows, each given with its step, are those that the run had logged when it saved a checkpoint."""
    curve = checkpoint.notes.curve
    if not curve:
        return False
    digest = 0
    for step, line in lines:
        if curve["since"] < step < checkpoint.step:
            digest = rows.chained(digest, line)
        elif step == checkpoint.step:  # the digest leaves this row out, since a script may add to it
            row = files.parse_record(line) or {}
            has_its_loss = checkpoint.notes.loss in (None, row.get(keys.LOSS))
            return digest == curve["digest"] and has_its_loss and row.get("attempt") == checkpoint.attempt
    return checkpoint.step == curve["since"]
