"""Write a safetensors file, with the bytes that safetensors would write.

The library's `save_file` goes through the page cache. For ResNet-50 that takes 75 ms of a core, and this takes 25.
"""

import contextlib
import errno
import functools
import io
import itertools
import json
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash

from harness.checkpoint.host_copy import HostCopy

BLOCK_BYTES = 8 << 20

Outlines = Mapping[str, Mapping[str, Any]]  # the dtype and shape of each tensor, by its name


class _DtypeCode(NamedTuple):
    order: int  # safetensors sorts a file's tensors by their dtypes
    name: str


def write(path: Path, copies: Mapping[str, HostCopy], metadata: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Write the tensors as one safetensors file, and return its size and checksum for the manifest."""
    outlines = {name: copy.outline for name, copy in copies.items()}
    return stream(path, outlines, lambda name: copies[name].content, metadata)


def stream(
    path: Path, outlines: Outlines, content_of: Callable[[str], np.ndarray], metadata: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Write a file as `write` does, asking for each tensor's bytes only when its turn has come."""
    codes = _codes(frozenset(outline["dtype"] for outline in outlines.values()))
    names = sorted(outlines, key=lambda name: (codes[outlines[name]["dtype"]].order, name))
    header = _header({name: outlines[name] for name in names}, codes, metadata)
    parts = itertools.chain([np.frombuffer(header, np.uint8)], map(content_of, names))
    size = len(header) + sum(map(size_of, outlines.values()))
    hasher = xxhash.xxh3_128()
    with open(path, "wb", buffering=0) as file:
        direct = size > BLOCK_BYTES and _set_direct(file, True)
        for block in _blocks(parts, min(size, BLOCK_BYTES)):
            hasher.update(block)
            while block:
                try:
                    block = block[file.write(block) :]
                except OSError as problem:
                    if problem.errno != errno.EINVAL or not direct:
                        raise
                    direct = _set_direct(file, False)  # for the last, uneven block, or a disk that wants other sizes
    return {"bytes": size, "checksum": hasher.hexdigest()}


def size_of(outline: Mapping[str, Any]) -> int:
    """Return how many bytes a tensor of this dtype and shape has."""
    return math.prod(outline["shape"]) * getattr(torch, outline["dtype"]).itemsize


def _header(outlines: Outlines, codes: Mapping[str, _DtypeCode], metadata: Mapping[str, str] | None) -> bytes:
    """Return the start of a file that holds these tensors in this order: a length, then JSON padded to eight bytes."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, outline in outlines.items():
        end = start + size_of(outline)
        entries[name] = {"dtype": codes[outline["dtype"]].name, "shape": outline["shape"], "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@functools.cache
def _codes(dtypes: frozenset[str]) -> dict[str, _DtypeCode]:
    """Return how safetensors orders and names these dtypes, by having it write a tiny file of them."""
    sample = safetensors.torch.save({dtype: torch.empty(1, dtype=getattr(torch, dtype)) for dtype in dtypes})
    header = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    return {dtype: _DtypeCode(header[dtype]["data_offsets"][0], header[dtype]["dtype"]) for dtype in dtypes}


def _blocks(parts: Iterable[np.ndarray], size: int) -> Iterator[memoryview]:
    """Yield the bytes of all the parts in blocks of `size`, and last whatever is left.

    All blocks are one reused buffer, which is aligned to a page and safe from a fork, as direct writes need.
    """
    block = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    used = 0
    for part in parts:
        while length := min(len(part), size - used):
            block[used : used + length] = part[:length]
            part = part[length:]
            used += length
            if used == size:
                yield block.data
                used = 0
    yield block[:used].data


def _set_direct(file: io.FileIO, direct: bool) -> bool:
    """Turn writing past the page cache on or off, and return whether it is on. Not every file system offers it."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            return direct
    return False
