"""Writing a checkpoint. The loop waits for a copy into reused buffers, and a thread does the rest."""

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from harness.checkpoint import frozen, manifest, reader, shards, state_file, store, tree
from harness.checkpoint.host_copy import HostCopy
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.state import State
from harness.runtime import console
from harness.runtime.errors import Displaced, NonFinite, RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.ranks import Ranks

FAILURES = (OSError, RunError, safetensors.SafetensorError)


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
        self._copies: dict[str, HostCopy] = {}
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
        self._copy(tensors)
        sharded = {name: self._around(name, one) for name, one in tensors.items()} if self._sharded else {}
        device = next((one.device for one in tensors.values() if not one.is_cpu), devices.CPU)

        def work() -> Written:
            devices.select(device)  # a new thread starts on GPU 0, and would make a context there
            began, busy = time.perf_counter(), time.thread_time()
            for copy in self._copies.values():
                copy.put_channels_first()
            checked = dataclasses.replace(content, non_finite=self._non_finite(content, may_be_nan))
            committed = self._previous = self._write(checked, sharded, before_commit)
            if self._ranks.leads:
                after_commit()
            return Written(committed, time.perf_counter() - began, time.thread_time() - busy)

        return self._thread.submit(work)

    def close(self) -> None:
        self._thread.shutdown()
        self._copies.clear()

    def _copy(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._copies = {name: self._copies[name] for name in tensors if name in self._copies}
        busy = set()
        for name, tensor in tensors.items():
            source, copy = shards.local(tensor), self._copies.get(name)
            pinned = capabilities.pins_memory(source.device)
            if copy is None or not copy.fits(source):
                copy = self._copies[name] = HostCopy(source, pinned)
            copy.fill(source, pinned)
            if pinned:
                busy.add(source.device)
        for device in busy:
            devices.synchronize(device)

    def _around(self, name: str, live: torch.Tensor) -> torch.Tensor:
        copy = self._copies[name].tensor
        return shards.around(copy, live) if shards.is_sharded(live) else copy

    def _write(
        self, content: Manifest, sharded: dict[str, torch.Tensor], before_commit: Callable[[], object]
    ) -> Manifest:
        def commit() -> Manifest:
            whole = _with_shards(staged, content, sharded) if self._sharded else self._with_file(staged, content)
            before_commit()
            store.commit(staged, whole)
            return whole

        try:
            staged = self._ranks.on_rank0(lambda: store.stage(self._folder, content.step))
            if self._sharded:
                shards.save(staged, sharded, self._ranks.host_group)
            return self._ranks.on_rank0(commit)
        except FAILURES as problem:
            if self._ranks.leads and not isinstance(problem, Displaced):
                store.clear_leftovers(self._folder)
            raise

    def _with_file(self, staged: Path, content: Manifest) -> Manifest:
        """Write the tensors, and enter them in the manifest."""
        content = dataclasses.replace(content, tensors={name: one.describe() for name, one in self._copies.items()})
        used = self._freeze(content)
        elsewhere = {key for record in used.values() for key in record["tensors"]}
        own = {name: one for name, one in self._copies.items() if content.tensors[name]["checksum"] not in elsewhere}
        path = staged / "state.safetensors"
        return dataclasses.replace(content, frozen=used, files={path.name: state_file.write(path, own)})

    def _freeze(self, content: Manifest) -> dict[str, frozen.Record]:
        """The folders of frozen tensors that this checkpoint uses. A tensor that has changed is in none of them."""
        sums, before = {name: one["checksum"] for name, one in content.tensors.items()}, self._previous
        present = set(sums.values())
        used = {name: one for name, one in before.frozen.items() if present & set(one["tensors"])} if before else {}
        stored = {key for record in used.values() for key in record["tensors"]}
        # An average is frozen too, and changes. The trainer's is known by its name, and any other by a second look.
        new = {
            sums[name]: self._copies[name].content
            for name in self._state.frozen() & sums.keys()
            if sums[name] not in stored
            and self._copies[name].content.size
            and (before.tensors.get(name) == content.tensors[name] if before else not name.startswith("ema/"))
        }
        if sum(map(len, new.values())) >= frozen.FEWEST_BYTES:
            used.update([frozen.write(self._folder, new)])
        return used

    def _non_finite(self, content: Manifest, allowed: Collection[str]) -> list[str]:
        found = [
            name
            for name, copy in self._copies.items()
            if content.kinds[name.partition("/")[0]] in ("module", "optimizer") and not copy.is_finite()
        ]
        if found:
            unbounded = self._state.unbounded()
            found = [name for name in found if name not in unbounded or self._copies[name].tensor.isnan().any()]
        found = list(dict.fromkeys(name for names in self._ranks.gather(found) for name in names))
        if diverged := [name for name in found if name not in allowed]:
            raise NonFinite(f"At step {content.step}, these are not finite: {console.some(diverged, 3)}.", content.step)
        return found


def _with_shards(staged: Path, content: Manifest, names: Collection[str]) -> Manifest:
    """Enter what the ranks wrote in the manifest: one tensor at a time, so that this rank never holds them all."""
    paths = sorted(staged.glob("*.safetensors"))
    _, read = reader.open_tensors(paths)
    tensors = {name: tree.describe(read(name)) for name in names}
    return dataclasses.replace(content, tensors=tensors, files={path.name: manifest.checksum(path) for path in paths})
