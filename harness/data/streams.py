"""A stream as one logical sequence, from any position, whatever the number of workers or ranks.

It is read in windows. Each has its own seed, and is shuffled by itself. A position is reached from the source's own
state at the start of its window, or failing that by reading everything before it again.
"""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from harness.data import sources
from harness.data.batches import Drawn, Note, is_expected, with_last
from harness.runtime import console, seeding, signals, torch_private
from harness.runtime.errors import InputError

REPORT_SECONDS = 5.0


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (
        hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")
    )


def _whole(batch: Any) -> Any:
    return batch


@dataclass
class Stream:
    source: Any
    seed: int
    batch_size: int
    collate: Callable[[list[Any]], Any]
    window: int | None = None  # the samples that are shuffled together
    drop_last: bool = False
    workers: dict[str, Any] = field(default_factory=dict)  # a DataLoader's options
    rank: int = 0  # where each rank has a stream of its own
    proof: Callable[[Any], Any] = _whole  # the part of a batch that stands for it
    first_state: Any = None  # the source's, before anything was read

    def __post_init__(self) -> None:
        if hasattr(self.source, "__next__") and not isinstance(self.source, IterableDataset):
            raise InputError("An iterator can be read only once. Give an IterableDataset, whose __iter__ starts anew.")
        self._stateful = hasattr(self.source, "state_dict") and hasattr(self.source, "load_state_dict")
        if self._stateful and self.first_state is None:
            self.first_state = copy.deepcopy(self.source.state_dict())
        if self.workers.get("num_workers", 0) > 1:
            console.say("A stream is one sequence, so one worker reads it.")
            self.workers = self.workers | {"num_workers": 1}

    def __call__(self, epoch: int, offset: int, expected: Note | None) -> Iterator[Drawn]:
        if not self.workers.get("num_workers"):
            return sources.apart(self.read(epoch, offset, expected))
        options: dict[str, Any] = self.workers | {"persistent_workers": False, "timeout": 0}
        reader = _InWorker(self, epoch, offset, expected)
        with signals.deferred():
            return iter(DataLoader(reader, None, collate_fn=sources.unchanged, generator=torch.Generator(), **options))

    def read(self, epoch: int, offset: int, expected: Note | None) -> Iterator[Drawn]:
        if expected and expected["state"] and "source" in expected["state"]:
            with contextlib.closing(self._batches(epoch, offset, expected["state"])) as batches:
                if (first := next(batches, None)) and is_expected(first, expected):
                    yield first
                    yield from batches
                    return
            console.say("The stream's own state leads to another batch, as it does when a shuffle buffer is not saved.")
        yield from self._batches(epoch, offset, None)

    def _batches(self, epoch: int, offset: int, state: dict[str, Any] | None) -> Any:
        seeder, found = seeding.Seeder(self.seed, "collate", self.rank, epoch), False
        with self._in_epoch(epoch, state):
            samples = self._samples(epoch, offset, state["at"] if state else 0)
            chunks = iter(lambda: list(itertools.islice(samples, self.batch_size)), [])
            for chunk, last in with_last(one for one in chunks if len(one) == self.batch_size or not self.drop_last):
                seeder.reseed(offset)
                batch, found = self.collate([sample for sample, _ in chunk]), True
                yield Drawn(batch, len(chunk), len(chunk), last, chunk[0][1], self.proof(batch))
                offset += len(chunk)
        if not found and not offset:
            raise InputError(f"The stream gave no batch in epoch {epoch}. Its __iter__ must start anew each time.")

    def _samples(self, epoch: int, offset: int, at: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Those from `offset` on, each with the state at the start of its window. The source stands at `at`."""
        size, seeder = self.window or self.batch_size, seeding.Seeder(self.seed, "stream", self.rank, epoch)
        if offset - at >= size:
            console.say(f"Reading the stream again up to sample {offset:,}.")
        seeder.reseed(at)
        source, said = iter(self.source), time.monotonic()
        while True:
            state: dict[str, Any] = {"at": at}
            if self._stateful and at and at + size > offset:
                state["source"] = copy.deepcopy(self.source.state_dict())
            seeder.reseed(at)
            if not (window := list(itertools.islice(source, size))):
                return
            if at + len(window) > offset:
                if self.window:
                    order = seeding.generator(self.seed, "window", self.rank, epoch, at).permutation(len(window))
                    window = [window[index] for index in order]
                yield from zip(window[max(0, offset - at) :], itertools.repeat(state))
            elif time.monotonic() - said > REPORT_SECONDS:
                console.say(f"  {at:,} of {offset:,} samples")
                said = time.monotonic()
            at += len(window)

    @contextlib.contextmanager
    def _in_epoch(self, epoch: int, state: dict[str, Any] | None) -> Iterator[None]:
        """Make the source the same as in any other process that reads this epoch."""
        source, told = self.source, hasattr(self.source, "set_epoch")
        if self._stateful:
            source.load_state_dict(copy.deepcopy(self.first_state))
        if told:
            source.set_epoch(epoch)
        seeding.Seeder(self.seed, "stream's own", self.rank, others=seeding.generators_in(source).values()).reseed(
            epoch
        )
        if state:
            source.load_state_dict(copy.deepcopy(state["source"]))
        # Some count their own passes, as WebDataset's shuffles do. A new process, or a worker, would start at 0.
        parts = [] if told else [one for _, one in seeding.parts_of(source) if _counts_passes(one)]
        before = [one.epoch for one in parts]
        for one in parts if not state else ():
            one.epoch += epoch
        try:
            yield
        finally:
            for one, count in zip(parts, before, strict=True):
                one.epoch = count


def _counts_passes(one: Any) -> bool:
    return type(getattr(one, "__dict__", {}).get("epoch")) is int


@dataclass
class _InWorker(IterableDataset):
    stream: Stream
    epoch: int
    offset: int
    expected: Note | None

    def __iter__(self) -> Iterator[Drawn]:
        signals.obey_only_parent()
        torch_private.hide_worker()
        return self.stream.read(self.epoch, self.offset, self.expected)
