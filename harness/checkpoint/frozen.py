"""Store the tensors that never change once, for all of a run's checkpoints.

Every checkpoint depends on them, so the loss of one file must not matter. Each tensor's bytes are cut into eight
stripes, which go into eight files, and a ninth file holds their XOR. Any eight of the nine give the missing one.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from harness.checkpoint import manifest
from harness.checkpoint.frozen_files import NAMES, STRIPES, Record, damaged, faults
from harness.checkpoint.manifest import Manifest
from harness.runtime import files

FEWEST_BYTES = 1 << 20  # frozen tensors that add up to less than this stay in each checkpoint


def write(checkpoints: Path, contents: Mapping[str, np.ndarray]) -> tuple[str, Record]:
    """Write a folder of frozen tensors, and return its name and its entry for the manifest.

    `contents` has the bytes of each tensor, by its checksum.
    """
    checksums = sorted(contents)
    folder = checkpoints / f"frozen-{xxhash.xxh3_64_hexdigest(json.dumps(checksums).encode())}"
    folder.mkdir(exist_ok=True)
    stripes = {key: _cut_into_stripes(content) for key, content in contents.items()}
    for number in range(STRIPES):
        _save(folder / NAMES[number], {key: parts[number] for key, parts in stripes.items()})
    _save(folder / NAMES[-1], {key: functools.reduce(np.bitwise_xor, parts) for key, parts in stripes.items()})
    files.sync(checkpoints)
    return folder.name, {"files": {name: manifest.checksum(folder / name) for name in NAMES}, "tensors": checksums}


def _cut_into_stripes(content: np.ndarray) -> np.ndarray:
    padding = -len(content) % STRIPES
    padded = np.pad(content, (0, padding)) if padding else content
    return padded.reshape(STRIPES, -1)


def _save(path: Path, stripe: dict[str, np.ndarray]) -> None:
    files.write_whole(path, safetensors.numpy.save(stripe))


def _open_stripes(folder: Path, record: Record) -> Callable[[str], list[np.ndarray]]:
    """Return a function from a tensor's checksum to its nine stripes. A damaged stripe is rebuilt from the others."""
    lost = damaged(folder, record)
    opened = [safetensors.safe_open(folder / name, "np") for name in NAMES if name not in lost]

    def read_stripes(key: str) -> list[np.ndarray]:
        stripes = [file.get_tensor(key) for file in opened]
        if lost:
            stripes.insert(NAMES.index(lost[0]), functools.reduce(np.bitwise_xor, stripes))
        return stripes

    return read_stripes


def open_all(checkpoints: Path, saved: Manifest) -> Callable[[str], np.ndarray]:
    """Return a function from the checksum of a checkpoint's frozen tensor to its bytes, which may end in padding."""
    readers = {}
    for name, record in saved.frozen.items():
        read_stripes = _open_stripes(checkpoints / Path(name).name, record)
        readers.update(dict.fromkeys(record["tensors"], read_stripes))
    return lambda key: np.concatenate(readers[key](key)[:STRIPES])


def repair(checkpoints: Path, saved: Manifest) -> list[Path]:
    """Rebuild a checkpoint's damaged frozen files from the sound ones, and return their paths."""
    broken = faults(checkpoints, saved)
    for path in broken:
        record = saved.frozen[path.parent.name]
        read_stripes = _open_stripes(path.parent, record)
        _save(path, {key: read_stripes(key)[NAMES.index(path.name)] for key in record["tensors"]})
    return broken


def prune(checkpoints: Path, used: Collection[str]) -> None:
    """Delete the folders of frozen tensors whose names are not in `used`."""
    for folder in checkpoints.glob("frozen-*"):
        if re.fullmatch(r"frozen-[0-9a-f]{16}", folder.name) and folder.name not in used:
            shutil.rmtree(folder, ignore_errors=True)
