"""This module reads and writes .mirror.json in a run's folder, which says how far the run's mirror has got."""

import contextlib
import json
import math
from typing import Any

import xxhash

from harness.record.folder import RunFolder
from harness.runtime import files

Progress = dict[str, Any]
_KEYS = {"url", "step", "time", "problem"}


def read(folder: RunFolder) -> Progress | None:
    """Return the mirror's progress, or None if the file is missing or damaged. The next upload writes it anew.

    It has the mirror's `url`, the `step` of its newest checkpoint, the `time` of sending, and any `problem`.
    """
    try:
        fields = files.parse_record(folder.mirror_progress.read_bytes()) or {}
    except OSError:
        return None
    is_from_before_checksums = fields.keys() == _KEYS
    if not is_from_before_checksums and fields.pop("checksum", None) != _checksum(fields):
        return None
    return fields if fields.keys() >= _KEYS and _has_right_types(fields) else None


def is_damaged(folder: RunFolder) -> bool:
    """Return whether the file is there, and cannot be read."""
    return folder.mirror_progress.exists() and read(folder) is None


def write(folder: RunFolder, url: str, step: int | None, time: float, problem: str | None = None) -> None:
    """Replace the file, unless it says all this already."""
    progress = {"url": url, "step": step, "time": time, "problem": problem}
    if read(folder) != progress:
        with contextlib.suppress(OSError):  # the checkpoint writer reports a failing disk
            content = json.dumps({**progress, "checksum": _checksum(progress)})
            files.write_whole(folder.mirror_progress, content.encode())


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())


def _has_right_types(fields: dict[str, Any]) -> bool:
    return (
        isinstance(fields["url"], str)
        and type(fields["step"]) in (int, type(None))
        and type(fields["time"]) in (int, float)
        and 0 <= fields["time"] < math.inf
        and isinstance(fields["problem"], str | None)
    )
