"""Check the files that hold a run's frozen tensors. This needs no NumPy, so `status` starts quickly.

`frozen.py` writes and reads those files, and explains their layout.
"""

import functools
from pathlib import Path
from typing import Any

from harness.checkpoint import manifest
from harness.checkpoint.manifest import Damaged, Manifest

STRIPES = 8
NAMES = [*(f"stripe-{number}.safetensors" for number in range(STRIPES)), "parity.safetensors"]

# A manifest's entry for one folder: `files` with their checksums, and `tensors`, the checksums of the tensors in it.
Record = dict[str, Any]


def damaged(folder: Path, record: Record) -> list[str]:
    """Return the name of the folder's damaged file, if it has one. Raise Damaged for more, which parity cannot mend."""
    names = [name for name in NAMES if _checksum(folder / name) != record["files"][name]]
    if len(names) > 1:
        raise Damaged(f"its frozen tensors are lost: {folder.name}/ lacks a sound {' and '.join(names[:3])}")
    return names


def faults(checkpoints: Path, saved: Manifest) -> list[Path]:
    """Return the damaged frozen files of a checkpoint, all of which can be rebuilt. Raise Damaged if some cannot."""
    paths = []
    for folder_name, record in saved.frozen.items():
        folder = checkpoints / Path(folder_name).name
        paths += [folder / name for name in damaged(folder, record)]
    return paths


def _checksum(path: Path) -> dict[str, Any] | None:
    try:
        stat = path.stat()
        return _cached_checksum(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError:
        return None


@functools.lru_cache(64)
def _cached_checksum(path: Path, *stat: int) -> dict[str, Any]:
    """Return a file's checksum, computed once for each `stat`: all of a run's checkpoints name the same files."""
    return manifest.checksum(path)
