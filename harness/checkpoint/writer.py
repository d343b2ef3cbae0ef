"""Writing a checkpoint. The loop waits for a copy into reused buffers, and a thread does the rest."""

import dataclasses
import json
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash

from harness.checkpoint import frozen, manifest, reader, shards, store, tree
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.state import State
from harness.runtime import capabilities, console, devices
from harness.runtime.errors import Displaced, NonFinite, RunError
from harness.runtime.ranks import Ranks

FAILURES = (OSError, RunError, safetensors.SafetensorError)

_CACHE_BYTES = 1 << 17  # work on a block of this size stays in a core's own cache


class Written(NamedTuple):
    manifest: Manifest
    seconds: float
    busy_seconds: float  # on a core, which training may have wanted


class Writer:
    def __init__(self, folder: Path, state: State, previous: Manifest | None, ranks: Ranks | None = None) -> None:
        """`ranks` is for state that is sharded: a group that nothing else uses."""
        self._folder, self._state, self._previous = folder, state, previous
        self._ranks = ranks or Ranks()
        self._sharded = ranks is not None
        self._buffers: dict[str, torch.Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def write(
        self,
        content: Manifest,
        tensors: Mapping[str, torch.Tensor],
        may_be_nan: Collection[str],
        before_commit: Callable[[], object],
        after_commit: Callable[[], object],
    ) -> "Future[Written]":
        """Copy the tensors now.

        The one before must be done, since they share the buffers.
        """
        copies, unsorted = self._copy(tensors)
        device = next((one.device for one in tensors.values() if not one.is_cpu), devices.CPU)

        def work() -> Written:
            devices.select(device)  # a new thread starts on GPU 0, and would make a context there
            began, busy = time.perf_counter(), time.thread_time()
            for buffer in unsorted:
                _put_channels_first(buffer)
            checked = dataclasses.replace(content, non_finite=self._non_finite(content, may_be_nan))
            committed = self._previous = self._write(checked, copies, before_commit)
            if self._ranks.leads:
                after_commit()
            return Written(committed, time.perf_counter() - began, time.thread_time() - busy)

        return self._thread.submit(work)

    def close(self) -> None:
        self._thread.shutdown()
        self._buffers.clear()

    def _copy(self, tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
        """The copies, and those buffers among them whose values are still in channels_last order."""
        self._buffers = {name: self._buffers[name] for name in tensors if name in self._buffers}
        copies, unsorted, busy = {}, [], set()
        for name, tensor in tensors.items():
            source, buffer = shards.local(tensor), self._buffers.get(name)
            pinned = capabilities.pins_memory(source.device)
            if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
                buffer = self._buffers[name] = torch.empty(source.shape, dtype=source.dtype, pin_memory=pinned)
            if not source.is_contiguous() and source.is_contiguous(memory_format=torch.channels_last):
                unsorted.append(buffer)  # reordering takes twice as long as copying, so it is left to the thread
                buffer.as_strided(source.shape, source.stride()).copy_(source, non_blocking=pinned)
            else:
                buffer.copy_(source, non_blocking=pinned)
            if pinned:
                busy.add(source.device)
            copies[name] = shards.around(buffer, tensor) if shards.is_sharded(tensor) else buffer
        for device in busy:
            devices.synchronize(device)
        return copies, unsorted

    def _write(
        self, content: Manifest, copies: dict[str, torch.Tensor], before_commit: Callable[[], object]
    ) -> Manifest:
        try:
            staged = self._ranks.on_rank0(lambda: store.stage(self._folder, content.step))
            if self._sharded:
                shards.save(staged, copies, self._ranks.host_group)
            else:
                content = dataclasses.replace(
                    content, tensors={name: tree.describe(one) for name, one in copies.items()}
                )
                content = dataclasses.replace(content, frozen=self._freeze(content, copies))
                elsewhere = {key for record in content.frozen.values() for key in record["tensors"]}
                own = {name: one for name, one in copies.items() if content.tensors[name]["checksum"] not in elsewhere}
                safetensors.torch.save_file(own, staged / "state.safetensors")
            return self._ranks.on_rank0(lambda: self._commit(staged, content, copies, before_commit))
        except FAILURES as problem:
            if self._ranks.leads and not isinstance(problem, Displaced):
                store.clear_leftovers(self._folder)
            raise

    def _freeze(self, content: Manifest, copies: dict[str, torch.Tensor]) -> dict[str, frozen.Record]:
        """The folders of frozen tensors that this checkpoint uses. A tensor that has changed is in none of them."""
        sums, before = {name: one["checksum"] for name, one in content.tensors.items()}, self._previous
        present = set(sums.values())
        used = {name: one for name, one in before.frozen.items() if present & set(one["tensors"])} if before else {}
        stored = {key for record in used.values() for key in record["tensors"]}
        # An average is frozen too, and changes. The trainer's is known by its name, and any other by a second look.
        new = {
            sums[name]: tree.content_of(copies[name])
            for name in self._state.frozen() & sums.keys()
            if sums[name] not in stored
            and copies[name].numel()
            and (before.tensors.get(name) == content.tensors[name] if before else not name.startswith("ema/"))
        }
        if sum(map(len, new.values())) >= frozen.FEWEST_BYTES:
            used.update([frozen.write(self._folder, new)])
        return used

    def _non_finite(self, content: Manifest, allowed: Collection[str]) -> list[str]:
        found = [
            name
            for name, buffer in self._buffers.items()
            if content.kinds[name.partition("/")[0]] in ("module", "optimizer") and not _is_finite(buffer)
        ]
        if found:
            unbounded = self._state.unbounded()
            found = [name for name in found if name not in unbounded or self._buffers[name].isnan().any()]
        found = list(dict.fromkeys(name for names in self._ranks.gather(found) for name in names))
        if diverged := [name for name in found if name not in allowed]:
            raise NonFinite(f"At step {content.step}, these are not finite: {console.some(diverged, 3)}.", content.step)
        return found

    def _commit(
        self, staged: Path, content: Manifest, copies: dict[str, torch.Tensor], before_commit: Callable[[], object]
    ) -> Manifest:
        paths = sorted(staged.glob("*.safetensors"))
        described = content.tensors
        if self._sharded:  # one tensor at a time, so that this rank never holds them all
            _, read = reader.open_tensors(paths)
            described = {name: tree.describe(read(name)) for name in copies}
        content = dataclasses.replace(
            content,
            tensors=described,
            files={path.name: manifest.checksum(path) if self._sharded else _checksum(path, copies) for path in paths},
        )
        before_commit()
        store.commit(staged, content)
        return content


def _checksum(path: Path, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Of a safetensors file that was written from these, for which only its header need be read back."""
    with open(path, "rb") as file:
        header = file.read(int.from_bytes(length := file.read(8), "little"))
    hasher, size, places = xxhash.xxh3_128(length + header), 8 + len(header), json.loads(header)
    for name in sorted(places, key=lambda name: places[name]["data_offsets"]):
        hasher.update((content := tree.content_of(tensors[name])).data)
        size += len(content)
    return {"bytes": size, "checksum": hasher.hexdigest()}


def _put_channels_first(buffer: torch.Tensor) -> None:
    outputs, channels = buffer.shape[:2]
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[buffer.element_size()]
    values = buffer.view(whole).numpy().reshape(outputs, channels, -1)
    step = max(1, _CACHE_BYTES // max(1, values[:1].nbytes))
    for block in (values[start : start + step] for start in range(0, outputs, step)):
        block[...] = block.reshape(len(block), -1, channels).transpose(0, 2, 1).copy()


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.dtype in (torch.float32, torch.float64):  # NumPy leaves the training threads' cores alone
        values = tensor.numpy().reshape(-1)
        step = _CACHE_BYTES
        return all(np.isfinite(values[start : start + step]).all() for start in range(0, len(values), step))
    return not tensor.is_floating_point() or bool(tensor.float().isfinite().all())
