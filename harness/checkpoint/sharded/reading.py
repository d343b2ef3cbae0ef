"""Read any rows of a sharded checkpoint's tensors, from just the files and the bytes that hold them."""

import contextlib
import json
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from harness.checkpoint import manifest, manifest_shape, tree
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.sharded import blocks
from harness.runtime.errors import RunError

Obtain = Callable[[str], Path]  # gives the path of a sound copy of one of a checkpoint's files, by its name


class ShardFiles:
    """ShardFiles reads the tensors of one checkpoint in format 2. It maps no file, and keeps no tensor."""

    def __init__(self, folder: Path, saved: Manifest, obtain: Obtain | None = None, verifying: bool = False) -> None:
        """Open all files now, so that a live run cannot prune them, or with `obtain` each one when it is needed.

        `verifying` has each file checked before its first use, for a caller that has not checked them all.
        """
        self._folder = folder
        self._saved = saved
        self._obtain = obtain or folder.joinpath
        self._verifying = verifying
        self._spans = {name: group["rows"] for group in saved.shards or () for name in group["tensors"]}
        self._files: dict[str, BinaryIO] = {}
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}
        self._closing = contextlib.ExitStack()
        weakref.finalize(self, self._closing.close)
        if obtain is None:
            for name in saved.files:
                self._open(name)

    def read(self, name: str) -> torch.Tensor:
        """Return a whole tensor."""
        entry = self._saved.tensors[name]
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
        self.fill(name, 0, tensor)
        return tensor

    def fill(self, name: str, start: int, target: torch.Tensor) -> None:
        """Copy as many rows of a tensor as `target` has into it, beginning with the row `start`."""
        entry = self._saved.tensors[name]
        if not (target.is_cpu and target.is_contiguous() and tree.dtype_name(target.dtype) == entry["dtype"]):
            staging = torch.empty(target.shape, dtype=getattr(torch, entry["dtype"]), device="cpu")
            self.fill(name, start, staging)
            target.copy_(staging)
            return
        row = blocks.row_bytes(entry)
        stop = start + manifest_shape.row_count(target.shape)
        content = tree.content_of(target.detach()).data
        spans = [(manifest.UNSHARDED_FILE, 0, manifest_shape.row_count(entry["shape"]))]
        if name in self._spans:
            spans = [(manifest.shard_file(rank), first, end) for rank, first, end in self._spans[name]]
        for file_name, first, end in spans:
            low, high = max(start, first), min(stop, end)
            if low < high and row:
                wanted = content[(low - start) * row : (high - start) * row]
                self._read(file_name, name, (end - first) * row, (low - first) * row, wanted)

    def _read(self, file_name: str, name: str, size: int, skipped: int, target: memoryview) -> None:
        """Fill `target` from a file's part of a tensor, which must have `size` bytes, after `skipped` of those."""
        file = self._open(file_name)
        data_start, header = self._header(file_name)
        begins, ends = header.get(name, {}).get("data_offsets", (0, math.inf))
        if ends - begins != size:
            raise self._damaged(f"{file_name} lacks the rows of {name} that {manifest.NAME} lists")
        file.seek(data_start + begins + skipped)
        while target:
            length = file.readinto(target)  # type: ignore[attr-defined]
            if not length:
                raise self._damaged(f"{file_name} is cut short")
            target = target[length:]

    def _open(self, file_name: str) -> BinaryIO:
        if file_name not in self._files:
            path = self._obtain(Path(file_name).name)
            self._files[file_name] = self._closing.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
        return self._files[file_name]

    def _header(self, file_name: str) -> tuple[int, dict[str, Any]]:
        """Return where the tensors begin in a safetensors file, and its table of them."""
        if file_name not in self._headers:
            file = self._open(file_name)
            if self._verifying and manifest.checksum_of(file) != self._saved.files[file_name]:
                raise self._damaged(f"{file_name} does not match its checksum in {manifest.NAME}")
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            try:
                self._headers[file_name] = 8 + length, json.loads(file.read(min(length, manifest.MAX_BYTES)))
            except ValueError:
                raise self._damaged(f"{file_name} is no safetensors file") from None
        return self._headers[file_name]

    def _damaged(self, reason: str) -> RunError:
        return RunError(f"Checkpoint {self._folder} is damaged: {reason}. Choose another.")
