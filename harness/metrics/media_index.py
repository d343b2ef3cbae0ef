"""This module reads and edits media.jsonl, which lists a run's pictures, texts and histograms. It needs no torch.

A text or a histogram is in its line. A picture is a file in media/, whose name ends in its checksum.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from harness.runtime import files, shapes

_PICTURE = re.compile(r"(?P<slot>step-(?P<step>\d{8,19})-[\w-]*)-(?P<checksum>[0-9a-f]{16})\.png", re.ASCII)


@dataclass(frozen=True)
class Entry:
    """An Entry is one line of media.jsonl. A run has at most one for each step and name."""

    step: int
    attempt: int
    name: str
    kind: str  # image, text or histogram
    content: dict[str, Any]  # `file`, `width` and `height`; `text`; or `edges`, `counts` and `non_finite`

    def line(self) -> bytes:
        """Return the entry as a line of JSON, with a checksum of its other fields."""
        fields = {"step": self.step, "attempt": self.attempt, "name": self.name, "kind": self.kind, **self.content}
        return (json.dumps({**fields, "checksum": _checksum(fields)}) + "\n").encode()


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())


def parse(line: bytes) -> Entry | None:
    """Return the entry on a line, or None if the line is damaged."""
    fields = files.parse_record(line) or {}
    if fields.pop("checksum", None) != _checksum(fields):
        return None
    step, attempt, name, kind = (fields.pop(key, -1) for key in ("step", "attempt", "name", "kind"))
    entry = Entry(step, attempt, name, kind, content=fields)
    is_placed = shapes.count(entry.step) and shapes.count(entry.attempt) and isinstance(entry.name, str)
    return entry if is_placed and _has_its_content(entry) else None


def _has_its_content(entry: Entry) -> bool:
    """Return whether an entry has the values of its kind. A picture's name must not lead out of media/."""
    content = entry.content
    if entry.kind == "text":
        return isinstance(content.get("text"), str)
    if entry.kind == "image":
        has_size = shapes.count(content.get("width")) and shapes.count(content.get("height"))
        return has_size and bool(_PICTURE.fullmatch(str(content.get("file"))))
    edges = content.get("edges")
    counts = content.get("counts")
    if entry.kind != "histogram" or not (isinstance(edges, list) and isinstance(counts, list)):
        return False
    has_edges = len(edges) == len(counts) + 1 > 1 and all(type(edge) is float for edge in edges)
    return has_edges and all(map(shapes.count, [*counts, content.get("non_finite")]))


def entries_in(index: bytes) -> list[Entry]:
    """Return the intact entries in the content of a media.jsonl."""
    return list(filter(None, map(parse, index.split(b"\n")[:-1])))


def read(path: Path) -> Iterator[Entry | None]:
    """Yield each complete line as an entry, or as None if it is damaged."""
    if path.is_file():
        with open(path, "rb") as file:
            yield from (parse(line) for line in file if line.endswith(b"\n"))


def tail(path: Path, after: int) -> tuple[int, list[Entry]]:
    """Return the offset at which the entries after step `after` begin, and those entries. Only they are read."""
    later: list[Entry] = []
    if not path.is_file():
        return 0, later
    with open(path, "rb") as file:
        for offset, line in files.lines_backwards(file):
            entry = parse(line)
            if entry and entry.step <= after:
                return offset + len(line), later[::-1]
            if entry:
                later.append(entry)
    return 0, later[::-1]


def picture_name(step: int, name: str, png: bytes) -> str:
    """Return the file name for a picture, which is valid on every system whatever the picture is called."""
    plain_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:60]
    return f"step-{step:08}-{plain_name}-{xxhash.xxh3_64_hexdigest(png)}.png"


def step_of_picture(file_name: str) -> int | None:
    """Return the step in a picture's file name, or None if the harness would not have given that name."""
    match = _PICTURE.fullmatch(file_name)
    return int(match["step"]) if match else None


def is_sound(file_name: str, png: bytes) -> bool:
    """Return whether a picture's bytes have the checksum in its file name."""
    return file_name.endswith(f"-{xxhash.xxh3_64_hexdigest(png)}.png")


def picture(folder: Path, entry: Entry) -> bytes | None:
    """Return an entry's PNG from the media folder, or None if it is missing or damaged."""
    try:
        png = (folder / entry.content["file"]).read_bytes()
    except OSError:
        return None
    return png if is_sound(entry.content["file"], png) else None


def picture_names(entries: Iterable[Entry]) -> list[str]:
    """Return the names of the files that the entries need."""
    return [entry.content["file"] for entry in entries if entry.kind == "image"]


def stale_pictures(file_names: Iterable[str], entries: Iterable[Entry], last_step: float = math.inf) -> list[str]:
    """Return the pictures that are off the curve: those after `last_step`, and those that another has replaced.

    Any other file stays, also if no entry names it. It may be the user's, or its line may be damaged.
    """
    needed = set(picture_names(entries))
    filled_slots = {name.rpartition("-")[0] for name in needed}
    matches = filter(None, (_PICTURE.fullmatch(name) for name in file_names if name not in needed))
    return [match[0] for match in matches if int(match["step"]) > last_step or match["slot"] in filled_slots]


def roll_back(path: Path, folder: Path, step: int, set_aside: Path) -> list[Entry]:
    """Move the lines after `step` to the file `set_aside`, and delete their pictures. Return the other entries."""
    if path.is_file():
        end, _ = tail(path, after=step)
        with open(path, "r+b") as file:
            file.seek(end)
            if later_lines := file.read():
                set_aside.parent.mkdir(exist_ok=True)
                files.write_whole(set_aside, later_lines)
                file.truncate(end)
    entries = list(filter(None, read(path)))
    for name in stale_pictures((picture.name for picture in folder.glob("step-*.png")), entries, step):
        files.retrying((folder / name).unlink)
    return entries
