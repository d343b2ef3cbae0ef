"""This module defines a mirror's records: the JSON files that list a run's files as parts."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.checkpoint import store
from harness.runtime import files
from harness.runtime.errors import RunError

FORMAT = 1
FORMAT_WITH_SHARDS = 2  # of a record that lists parts which the ranks have sent themselves
RECORD_NAME = re.compile(r"(\d{10})\.(json|backup)")
# The number of the record that it was sent for, and its checksum. A rank's part has 0, and ends with its save's id.
PART_NAME = re.compile(r"\d{10}-[0-9a-f]{32}(-[0-9a-f]{16})?")

_KEYS_BEFORE_CHECKSUMS = {"format", "number", "writer", "claim", "time", "files", "checkpoints"}

Files = dict[str, list[str]]  # the names of each file's parts, by the file's path in the run
Summary = dict[str, Any]  # a checkpoint's `seal`, `attempt`, `frozen` folders, `scores` and `best`


class DamagedMirror(RunError):
    """A mirror holds a run, but no record says which parts make it up."""


@dataclass(frozen=True)
class Record:
    """A record is one state of a mirror. The one with the highest number counts."""

    number: int = 0
    writer: str = ""  # the id of the command that wrote it
    claim: int = 0  # the number of that writer's first record
    time: float = 0.0  # when the files were last sent. Nothing is decided by it
    files: Files = field(default_factory=dict)
    checkpoints: dict[str, Summary] = field(default_factory=dict)  # by step
    # Records from before there were checksums lack the rest.
    config: str = ""  # a second copy of config.yaml, since it says which checkpoints to keep
    history: str = ""  # a second copy of attempts.jsonl, since it says how the run's copies are related
    tags: dict[str, str] = field(default_factory=dict)  # the store's tag of each part when it was known to be sound
    set_aside: Files = field(default_factory=dict)  # parts that belong to the run no more, and are never deleted

    def steps(self) -> list[int]:
        return sorted(map(int, self.checkpoints))

    def files_of(self, step: int) -> Files:
        """Return the files that a checkpoint needs, its frozen tensors included."""
        folders = [store.path_of(Path(), step).name, *self.checkpoints[str(step)]["frozen"]]
        prefixes = tuple(f"checkpoints/{folder}/" for folder in folders)
        return {path: parts for path, parts in self.files.items() if path.startswith(prefixes)}

    def logs(self) -> Files:
        """Return every file that belongs to no checkpoint."""
        return {path: parts for path, parts in self.files.items() if not path.startswith("checkpoints/")}


def parts_of(listed: Files) -> list[str]:
    """Return the names of the parts of some files, each once."""
    return list(dict.fromkeys(name for parts in listed.values() for name in parts))


def number_of(name: str) -> int:
    """Return the number with which the name of a record or a part begins."""
    return int(name[:10])


def checksum_of(part: str) -> str:
    return part[11:43]


def shard_part(checksum: str, save: str) -> str:
    """Return the name of a part that a rank sends itself."""
    return f"{0:010}-{checksum}-{save}"


def save_of(part: str) -> str:
    """Return the id of the save in which a rank has sent a part. It is empty for any other part."""
    return part[44:]


def names_for(number: int) -> tuple[str, str]:
    """Return the names of a record and of its backup, which has the same content."""
    return f"{number:010}.json", f"{number:010}.backup"


def encode(record: Record) -> bytes:
    has_shards = any(map(save_of, [*parts_of(record.files), *parts_of(record.set_aside)]))
    fields = {"format": FORMAT_WITH_SHARDS if has_shards else FORMAT, **vars(record)}
    return json.dumps({**fields, "checksum": _checksum(fields)}).encode()


def decode(content: bytes, number: int) -> Record | None:
    """Return the record in the file of this number, or None if the file is not as a harness wrote it."""
    fields = files.parse_record(content) or {}
    if fields.keys() != _KEYS_BEFORE_CHECKSUMS and fields.pop("checksum", None) != _checksum(fields):
        return None
    if fields.get("format") not in (FORMAT, FORMAT_WITH_SHARDS) or fields.get("number") != number:
        return None
    record = Record(**{known.name: fields[known.name] for known in dataclasses.fields(Record) if known.name in fields})
    return record if _is_valid(record) else None


def is_of_later_format(content: bytes) -> bool:
    """Return whether a file that cannot be decoded was written by a later release, rather than damaged."""
    fields = files.parse_record(content) or {}
    stated = fields.pop("checksum", None)
    if type(fields.get("format")) is not int or fields["format"] <= FORMAT_WITH_SHARDS:
        return False
    return all(stated != _checksum({**fields, "format": known}) for known in (FORMAT, FORMAT_WITH_SHARDS))


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields).encode())


def _is_valid(record: Record) -> bool:
    """Return whether each value has its type. That is all that can be asked of a record without a checksum."""
    if not all(isinstance(value, dict) for value in (record.files, record.checkpoints, record.tags, record.set_aside)):
        return False
    return (
        isinstance(record.writer, str)
        and isinstance(record.config, str)
        and isinstance(record.history, str)
        and type(record.claim) is int
        and _is_number(record.time)
        and all(_is_inside_a_run(path) for path in record.files)
        and all(_are_names(parts, PART_NAME) for parts in [*record.files.values(), *record.set_aside.values()])
        and all(re.fullmatch(r"0|[1-9][0-9]*", step) for step in record.checkpoints)
        and all(_is_summary(summary) for summary in record.checkpoints.values())
    )


def _is_inside_a_run(path: str) -> bool:
    """Return whether a path stays inside a run's folder on every system, and names none of its hidden files."""
    return not re.search(r"(^|/)(\.|/|$)|[\\\0]|(^|/)[A-Za-z]:", path)


def _are_names(names: Any, pattern: re.Pattern[str]) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) and pattern.fullmatch(name) for name in names)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_summary(summary: Any) -> bool:
    if not (isinstance(summary, dict) and summary.keys() >= {"seal", "frozen", "scores", "best"}):
        return False
    return (
        _are_names(summary["frozen"], re.compile(r"frozen-\w+"))
        and type(summary.get("attempt", 0)) is int
        and isinstance(summary["scores"], dict)
        and all(map(_is_number, summary["scores"].values()))
        and (summary["best"] is None or _is_best(summary["best"]))
    )


def _is_best(best: Any) -> bool:
    return (
        isinstance(best, dict)
        and isinstance(best.get("monitor"), str)
        and best.get("mode") in ("min", "max")
        and _is_number(best.get("value"))
        and type(best.get("step")) is int
    )
