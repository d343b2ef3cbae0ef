"""This module moves one rank's own shards to and from the mirror. It runs in a worker's process, and writes no record.

The parts' names end with the id of their save. The mirror's writer spares those while rank 0's folder has a note with
that id, and lists them in a record like any other parts.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from harness.checkpoint import in_mirror
from harness.record.folder import RunFolder
from harness.remote import records
from harness.remote.mirror import PART_BYTES as WRITERS_PART_BYTES
from harness.remote.mirror import Mirror
from harness.runtime.errors import InputError, RunError, Unreachable

PART_BYTES = 64 << 20  # larger than other parts, since every record lists them all


class _Sender(Mirror):
    """A `_Sender` adds parts to a mirror without being its writer."""

    def send(self, path: Path, expected: Mapping[str, Any], save: str) -> list[str]:
        """Send a file, and return the names of its parts. `expected` is its entry for the manifest."""
        hasher = xxhash.xxh3_128()

        def hashed(content: bytes) -> bytes:
            hasher.update(content)
            return content

        def put(content: bytes) -> str:
            name = records.shard_part(xxhash.xxh3_128_hexdigest(content), save)
            self.store.put(f"parts/{name}", content)
            return name

        with open(path, "rb") as file:
            parts = list(self._each(put, map(hashed, iter(functools.partial(file.read, PART_BYTES), b""))))
        if hasher.hexdigest() != expected["checksum"]:
            raise RunError(f"{path} is not as it was written a moment ago. Check that disk.")
        return parts

    def resend(self, path: Path, parts: list[str]) -> None:
        """Send the parts of a verified file that are damaged or missing again, under the names that they had."""
        size = PART_BYTES if any(map(records.save_of, parts)) else WRITERS_PART_BYTES
        with open(path, "rb") as file:
            for number, name in enumerate(parts):
                if self.verify([name]):
                    continue
                file.seek(number * size)
                content = file.read(size)
                if xxhash.xxh3_128_hexdigest(content) != records.checksum_of(name):
                    raise RunError(f"{path} does not have the mirror's part {name}. Check that disk.")
                self.store.put(f"parts/{name}", content)


def send(url: str, path: str, files: Mapping[str, Any], save: str) -> dict[str, list[str]]:
    """Send the files of a folder, which `files` has the entries of, and return the names of each one's parts."""
    sender = _Sender(url)
    return {name: sender.send(Path(path, name), entry, save) for name, entry in files.items()}


def fetch(checkpoint: str, name: str, target: str) -> bool:
    """Download a file of a checkpoint that has a note, and return whether all its parts were there and sound."""
    note = in_mirror.read(Path(checkpoint))
    if not note or name not in note.files:
        return False
    mirror = Mirror(note.url)
    if mirror.download(note.files[name], Path(target)):
        return True
    if not mirror.store.listing("records"):  # which is an outage, and no damage
        raise Unreachable(f"Cannot reach {note.url}: the run's records are not there. Is its drive mounted?")
    return False


def is_sound(checkpoint: str) -> bool:
    """Return whether the mirror has every part that a checkpoint's note names, undamaged."""
    note = in_mirror.read(Path(checkpoint))
    return note is not None and _opened(note.url).verify(records.parts_of(note.files))


def resend(checkpoint: str, name: str, source: str) -> None:
    """Mend the mirror's copy of one file of a checkpoint that has a note, from a rank's verified copy."""
    if note := in_mirror.read(Path(checkpoint)):
        _opened(note.url).resend(Path(source), note.files[name])


def _opened(url: str) -> _Sender:
    """Return a mirror with its record read, whose tags spare the reading back of an object store's parts."""
    mirror = _Sender(url)
    if mirror.store.looks_unmounted():
        raise Unreachable(f"Cannot reach {url}: the run's records are not there. Is its drive mounted?")
    mirror.read()
    return mirror


def leave_mark(url: str, token: str, rank: int) -> None:
    """Write a small object by which rank 0 can tell that this rank reaches the same store."""
    Mirror(url).store.put(f"probes/{token}-{rank}", b"probe")


def collect_marks(url: str, token: str, ranks: int) -> None:
    """Delete the ranks' marks, and raise InputError if one is missing."""
    store = Mirror(url).store
    marks = [f"{token}-{rank}" for rank in range(ranks)]
    found = store.listing("probes")
    store.delete([f"probes/{mark}" for mark in marks if mark in found])
    if missing := [rank for rank, mark in enumerate(marks) if mark not in found]:
        raise InputError(f"For rank {missing[0]}, {url} is another place than for rank 0. Give all hosts one store.")


TASKS: dict[str, Callable[..., Any]] = {
    task.__name__: task for task in (send, fetch, is_sound, resend, leave_mark, collect_marks)
}


def awaited(folder: RunFolder, parts: list[str]) -> set[str]:
    """Return those of the ranks' parts that a checkpoint in the folder needs, or a save that is under way."""
    shard_parts = set(filter(records.save_of, parts))
    needed: set[str] = set()
    # A commit renames a staged folder. In this order, one that is renamed meanwhile is still met.
    for pattern in (".step-*", "step-*") if shard_parts else ():
        for path in folder.checkpoints.glob(f"{pattern}/{in_mirror.NAME}"):
            note = in_mirror.read(path.parent)
            if note:
                needed.update(records.parts_of(note.files))
                needed.update(name for name in shard_parts if records.save_of(name) == note.save)
            elif path.exists():  # it might name any of them
                return shard_parts
    return shard_parts & needed
