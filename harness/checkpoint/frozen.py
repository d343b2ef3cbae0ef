"""Tensors that never change, stored once for all of a run's checkpoints.

Every checkpoint rests on them, so no one file may matter. Each tensor's bytes are dealt into eight files, and a ninth
holds their XOR. Any eight give the other.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from harness.checkpoint import manifest
from harness.checkpoint.manifest import Damaged, Manifest
from harness.runtime import files

STRIPES = 8
NAMES = [*(f"stripe-{number}.safetensors" for number in range(STRIPES)), "parity.safetensors"]
FEWEST_BYTES = 1 << 20  # less than this stays in each checkpoint

Record = dict[str, Any]  # of one folder: `files` with their checksums, and `tensors`, the checksums of what it holds


def write(checkpoints: Path, contents: Mapping[str, np.ndarray]) -> tuple[str, Record]:
    """`contents` has the bytes of each tensor, by its checksum."""
    name = f"frozen-{xxhash.xxh3_64_hexdigest(json.dumps(sorted(contents)).encode())}"
    (folder := checkpoints / name).mkdir(exist_ok=True)
    stripes = {key: _dealt(content) for key, content in contents.items()}
    for number in range(STRIPES):
        _save(folder / NAMES[number], {key: parts[number] for key, parts in stripes.items()})
    _save(folder / NAMES[-1], {key: functools.reduce(np.bitwise_xor, parts) for key, parts in stripes.items()})
    files.sync(checkpoints)
    return name, {"files": {one: manifest.checksum(folder / one) for one in NAMES}, "tensors": sorted(contents)}


def _dealt(content: np.ndarray) -> np.ndarray:
    spare = -len(content) % STRIPES
    return (np.pad(content, (0, spare)) if spare else content).reshape(STRIPES, -1)


def _save(path: Path, stripe: dict[str, np.ndarray]) -> None:
    files.write_whole(path, safetensors.numpy.save(stripe))


def damaged(folder: Path, record: Record) -> list[str]:
    """The files that are not as written. More than one is too many."""
    found = [name for name in NAMES if _checksum(folder / name) != record["files"][name]]
    if len(found) > 1:
        raise Damaged(f"its frozen tensors are lost: {folder.name}/ lacks a sound {' and '.join(found[:3])}")
    return found


def _checksum(path: Path) -> Any:
    try:
        stat = path.stat()
        return _cached_checksum(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError:
        return None


@functools.lru_cache(64)
def _cached_checksum(path: Path, *stat: int) -> Any:  # all of a run's checkpoints name the same files
    return manifest.checksum(path)


def faults(checkpoints: Path, found: Manifest) -> list[Path]:
    folders = ((checkpoints / Path(name).name, record) for name, record in found.frozen.items())
    return [folder / name for folder, record in folders for name in damaged(folder, record)]


def _opened(folder: Path, record: Record) -> Callable[[str], list[np.ndarray]]:
    """A function that gives a tensor's nine stripes, of which one may have been made from the others."""
    lost = damaged(folder, record)
    opened = [safetensors.safe_open(folder / name, "np") for name in NAMES if name not in lost]

    def stripes(key: str) -> list[np.ndarray]:
        found = [file.get_tensor(key) for file in opened]
        if lost:
            found.insert(NAMES.index(lost[0]), functools.reduce(np.bitwise_xor, found))
        return found

    return stripes


def open_all(checkpoints: Path, found: Manifest) -> Callable[[str], np.ndarray]:
    """A function from a tensor's checksum to its bytes, which may end in padding."""
    sources = {}
    for name, record in found.frozen.items():
        sources.update(dict.fromkeys(record["tensors"], _opened(checkpoints / Path(name).name, record)))
    return lambda key: np.concatenate(sources[key](key)[:STRIPES])


def repair(checkpoints: Path, found: Manifest) -> list[Path]:
    for path in (broken := faults(checkpoints, found)):
        record = found.frozen[path.parent.name]
        stripes = _opened(path.parent, record)
        _save(path, {key: stripes(key)[NAMES.index(path.name)] for key in record["tensors"]})
    return broken


def prune(checkpoints: Path, used: Collection[str]) -> None:
    for folder in checkpoints.glob("frozen-*"):
        if re.fullmatch(r"frozen-[0-9a-f]{16}", folder.name) and folder.name not in used:
            shutil.rmtree(folder, ignore_errors=True)
