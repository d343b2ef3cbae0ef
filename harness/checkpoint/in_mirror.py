"""Read and write in-mirror.json, which stands in a sharded checkpoint's folder in the place of its tensors' files.

Where the ranks share no file system, each sends its files to the run's mirror before rank 0 commits. Rank 0's folder
then has the manifest, and this note of the parts that make up each file.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.runtime import files, shapes
from harness.runtime.errors import InputError

NAME = "in-mirror.json"

_PARTS = shapes.list_of(lambda name: shapes.text(name) and bool(re.fullmatch(r"[0-9a-f-]+", name)))
_NOTE = shapes.record({"url": shapes.text, "save": shapes.text, "files": shapes.dict_of(_PARTS)})


class OnlyInMirror(InputError):
    """A checkpoint's tensors are wanted, and are not in its folder."""


@dataclass(frozen=True)
class Note:
    """A Note says where in a mirror the files of one checkpoint are."""

    url: str
    save: str = ""  # the id with which the names of the parts end. It is noted before any of them is sent
    files: dict[str, list[str]] = field(default_factory=dict)  # the names of each file's parts


def applies(checkpoint: Path) -> bool:
    """Return whether a checkpoint's folder has a note instead of its tensors."""
    return (checkpoint / NAME).exists()


def read(checkpoint: Path) -> Note | None:
    """Return the note in a checkpoint's folder, or None if it has none that can be read."""
    try:
        fields = files.parse_record((checkpoint / NAME).read_bytes()) or {}
    except OSError:
        return None
    return Note(fields["url"], fields["save"], fields["files"]) if _NOTE(fields) else None


def write(checkpoint: Path, note: Note) -> None:
    """Put a note into a checkpoint's folder, or replace the one that is there."""
    files.write_whole(checkpoint / NAME, json.dumps(dataclasses.asdict(note)).encode())
