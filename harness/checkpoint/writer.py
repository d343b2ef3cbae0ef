"""Write a checkpoint. The loop waits only for a copy into reused buffers, and a thread does the rest."""

import ctypes
import dataclasses
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# safetensors would import this at the first save, in the writer's thread. The first step of a compiled model fails if
# that adds a name to numpy while Dynamo is listing numpy's names.
import numpy.ctypeslib  # noqa: F401
import safetensors
import torch

from harness.checkpoint import frozen, frozen_files, in_mirror, shards, side_stream, state_file, store
from harness.checkpoint.host_copy import HostCopy
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.sharded import writing
from harness.checkpoint.state import State
from harness.runtime import console
from harness.runtime.errors import Displaced, NonFinite, RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.ranks import Ranks

FAILURES = (OSError, RunError, safetensors.SafetensorError)  # what a save that fails can raise


class Written(NamedTuple):
    """Written is the outcome of a save that succeeded."""

    manifest: Manifest
    seconds: float
    busy_seconds: float  # on a core, which training may have wanted


class Writer:
    """A Writer writes one checkpoint at a time, in a thread of its own."""

    def __init__(
        self,
        folder: Path,
        state: State,
        previous: Manifest | None,
        ranks: Ranks | None = None,
        outbox: writing.Outbox | None = None,
    ) -> None:
        """Prepare to write into `folder`. Sharded state needs `ranks`, with a group that nothing else uses."""
        self._folder = folder
        self._state = state
        self._previous = previous
        self._ranks = ranks or Ranks()
        self._sharded = ranks is not None
        self._outbox = outbox
        self._copies: dict[str, HostCopy] = {}
        self._pinning_devices: set[torch.device] = set()  # from which copies go into pinned memory
        self._places: dict[str, writing.Place] = {}  # of the copies that are shards
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def write(
        self,
        content: Manifest,
        tensors: Mapping[str, torch.Tensor],
        may_be_nan: Collection[str],
        before_commit: Callable[[], object],
        after_commit: Callable[[], object],
    ) -> "Future[Written]":
        """Copy the tensors now, and return a future for the writing of the checkpoint.

        The previous write must be done, since they share the buffers. The future raises NonFinite if a tensor of a
        module or optimizer has diverged, unless its path is in `may_be_nan`.
        """
        names = list(tensors)
        self._copies = {name: self._copies[name] for name in tensors if name in self._copies}
        arrivals = self._copy(self._own_parts(tensors) if self._sharded else tensors.items())
        content = dataclasses.replace(content, replaced=self._state.replaced)
        device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), devices.CPU)

        def work() -> Written:
            devices.select(device)  # a new thread starts on GPU 0, and would make a context there
            began = time.perf_counter()
            for arrival in arrivals:
                arrival.synchronize()
            busy_before = time.thread_time()
            non_finite = self._ranks.on_each(
                lambda: self._inspect(content), lambda found: _unless_diverged(found, may_be_nan, content.step)
            )
            checked = dataclasses.replace(content, non_finite=non_finite)
            committed = self._previous = self._write(checked, names, before_commit)
            if self._ranks.leads:
                after_commit()
            return Written(committed, time.perf_counter() - began, time.thread_time() - busy_before)

        return self._thread.submit(work)

    def close(self) -> None:
        """Wait for the write in progress, and free the thread and the buffers."""
        self._thread.shutdown()
        try:
            for device in self._pinning_devices:
                devices.synchronize(device)
        except RuntimeError:
            # Freeing pinned memory calls the device. If that has failed, as after a device-side assert, PyTorch aborts
            # the process, and the error is lost. So the buffers get a reference that not even Python's exit drops.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._copies))
        self._copies = {}

    def _own_parts(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield what this rank writes of a sharded state: its rows, and on rank 0 the tensors that all have whole."""
        self._places = {}
        for name, tensor in tensors.items():
            if shards.is_split(tensor):
                own = shards.own_rows(tensor)
                if not own.is_replica:
                    self._places[name] = writing.Place(own.start, tuple(tensor.shape))
                    yield name, own.rows
            elif self._ranks.leads:
                yield name, shards.local(tensor)

    def _copy(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> list[torch.cuda.Event]:
        """Copy the tensors to the host, into the previous save's buffers where those still fit.

        Copies from CUDA go on in the background, and are complete once the returned events have passed.
        """
        on_cuda = defaultdict(list)
        for name, source in tensors:
            copy = self._copies.get(name)
            pinned = capabilities.pins_memory(source.device)
            if copy is None or not copy.fits(source):
                copy = self._copies[name] = HostCopy(source, pinned)
            if pinned:
                self._pinning_devices.add(source.device)
            if source.is_cuda:
                on_cuda[source.device].append((source, copy))
            else:
                copy.fill(source, pinned)
        for device in self._pinning_devices - on_cuda.keys():
            devices.synchronize(device)
        return [side_stream.start_copying(pairs) for pairs in on_cuda.values()]

    def _write(self, content: Manifest, names: list[str], before_commit: Callable[[], object]) -> Manifest:
        """Stage the files and commit them, and return the complete manifest. A failure leaves nothing behind."""

        def commit(whole: Manifest) -> Manifest:
            before_commit()
            store.commit(staged, whole)
            return whole

        try:
            staged = self._ranks.on_rank0(lambda: store.stage(self._folder, content.step))
            if self._sharded:
                return self._write_shards(staged, content, names, commit)
            return commit(self._with_file(staged, content))
        except FAILURES as problem:
            if self._ranks.leads and not isinstance(problem, Displaced):
                store.clear_leftovers(self._folder)
            raise

    def _write_shards(
        self, staged: Path, content: Manifest, names: list[str], commit: Callable[[Manifest], Manifest]
    ) -> Manifest:
        """Have each rank make its own files durable, in `staged` or else in the mirror, and then rank 0 commit."""
        ranks, outbox = self._ranks, self._outbox
        note = ranks.on_rank0(lambda: _announce(staged, outbox.url)) if outbox else None

        def write_own() -> writing.Report:
            folder = outbox.emptied_for(content.step) if outbox else staged
            report = writing.write(folder, ranks.rank, self._copies, self._places)
            return report._replace(parts=outbox.send(folder, report.files, note.save)) if outbox and note else report

        def commit_all(reports: list[writing.Report]) -> Manifest:
            whole = writing.entered(content, names, reports)
            if note:
                sent = {name: parts for report in reports for name, parts in (report.parts or {}).items()}
                in_mirror.write(staged, dataclasses.replace(note, files=sent))
            else:
                writing.require_files(staged, whole)
            return commit(whole)

        return ranks.on_each(write_own, commit_all)

    def _with_file(self, staged: Path, content: Manifest) -> Manifest:
        """Write the tensors that are not frozen into one file, and return the manifest with all tensors entered."""
        content = dataclasses.replace(content, tensors={name: copy.describe() for name, copy in self._copies.items()})
        used = self._freeze(content)
        elsewhere = {key for record in used.values() for key in record["tensors"]}
        own = {name: copy for name, copy in self._copies.items() if content.tensors[name]["checksum"] not in elsewhere}
        path = staged / "state.safetensors"
        return dataclasses.replace(content, frozen=used, files={path.name: state_file.write(path, own)})

    def _freeze(self, content: Manifest) -> dict[str, frozen_files.Record]:
        """Store the tensors that have become frozen, and return the frozen folders that this checkpoint uses."""
        checksums = {name: entry["checksum"] for name, entry in content.tensors.items()}
        present = set(checksums.values())
        earlier = self._previous.frozen if self._previous else {}
        used = {name: record for name, record in earlier.items() if present & set(record["tensors"])}
        stored = {key for record in used.values() for key in record["tensors"]}
        new = {
            checksums[name]: self._copies[name].content
            for name in self._state.frozen() & checksums.keys()
            if checksums[name] not in stored and self._copies[name].content.size and self._is_steady(name, content)
        }
        if sum(map(len, new.values())) >= frozen.FEWEST_BYTES:
            folder_name, record = frozen.write(self._folder, new)
            used[folder_name] = record
        return used

    def _is_steady(self, name: str, content: Manifest) -> bool:
        """Return whether a tensor that needs no gradient also stays the same. EMA weights change at every step.

        So its checksum must be as in the previous checkpoint. At the first save, only those under `ema/` are ruled out.
        """
        if self._previous:
            return self._previous.tensors.get(name) == content.tensors[name]
        return not name.startswith("ema/")

    def _inspect(self, content: Manifest) -> list[str]:
        """Put the copies in the files' order, and return the paths of the weights and moments that are not finite."""
        for copy in self._copies.values():
            copy.put_channels_first()
        paths = [
            name
            for name, copy in self._copies.items()
            if content.kinds[name.partition("/")[0]] in ("module", "optimizer") and not copy.is_finite()
        ]
        if paths:
            unbounded = self._state.unbounded()
            paths = [name for name in paths if name not in unbounded or self._copies[name].tensor.isnan().any()]
        return paths


def _announce(staged: Path, url: str) -> in_mirror.Note:
    """Note a new id for the parts that the ranks are about to send, so that the mirror's writer spares them."""
    note = in_mirror.Note(url, secrets.token_hex(8))
    in_mirror.write(staged, note)
    return note


def _unless_diverged(of_ranks: list[list[str]], allowed: Collection[str], step: int) -> list[str]:
    """Return the paths that any rank has found not to be finite. Raise NonFinite unless all are `allowed`."""
    paths = list(dict.fromkeys(name for names in of_ranks for name in names))
    diverged = [name for name in paths if name not in allowed]
    if diverged:
        raise NonFinite(f"At step {step}, these are not finite: {console.some(diverged, 3)}.", step)
    return paths
