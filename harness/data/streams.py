"""`Stream` reads an iterable dataset as one sequence, from any position, whatever the number of workers or ranks.

The stream is read in windows of samples. Each window has its own seed, and is shuffled by itself. To reach a position,
the source is given the state that it had at the start of that window. If it has no state, or that leads to another
batch, everything before the position is read again.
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
from harness.data.batches import BatchNote, Drawn, is_expected, with_last
from harness.runtime import console, seeding, signals, torch_private
from harness.runtime.errors import InputError

REPORT_SECONDS = 5.0


def is_stream(dataset: Any) -> bool:
    """Return whether a dataset can only be iterated over, and not read by index."""
    is_only_iterable = hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or is_only_iterable


def _whole(batch: Any) -> Any:
    return batch


@dataclass
class Stream:
    """A Stream makes the batches of an iterable dataset, from any epoch and offset."""

    source: Any
    seed: int
    batch_size: int
    collate: Callable[[list[Any]], Any]
    window: int | None = None  # the number of samples that are shuffled together
    drop_last: bool = False
    workers: dict[str, Any] = field(default_factory=dict)  # a DataLoader's options
    rank: int = 0  # this is 0 unless each rank has a stream of its own
    proof: Callable[[Any], Any] = _whole  # picks the part of a batch from which its signature is made
    first_state: Any = None  # the source's state before anything was read

    def __post_init__(self) -> None:
        if hasattr(self.source, "__next__") and not isinstance(self.source, IterableDataset):
            raise InputError("An iterator can be read only once. Give an IterableDataset, whose __iter__ starts anew.")
        self._stateful = hasattr(self.source, "state_dict") and hasattr(self.source, "load_state_dict")
        if self._stateful and self.first_state is None:
            self.first_state = copy.deepcopy(self.source.state_dict())
        if self.workers.get("num_workers", 0) > 1:
            console.say("A stream is one sequence, so one worker reads it.")
            self.workers = self.workers | {"num_workers": 1}

    def __call__(self, epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
        """Return the epoch's batches from `offset` on, read in a worker if the stream has one."""
        if not self.workers.get("num_workers"):
            return sources.as_in_worker(self.read(epoch, offset, expected))
        options: dict[str, Any] = self.workers | {"persistent_workers": False, "timeout": 0}
        reader = _InWorker(self, epoch, offset, expected)
        with signals.deferred():
            return iter(DataLoader(reader, None, collate_fn=sources.unchanged, generator=torch.Generator(), **options))

    def read(self, epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
        """Yield the batches from `offset` on. The source's saved state is used only if it gives the `expected` one."""
        if expected and expected["state"] and "source" in expected["state"]:
            with contextlib.closing(self._batches(epoch, offset, expected["state"])) as batches:
                first = next(batches, None)
                if first and is_expected(first, expected):
                    yield first
                    yield from batches
                    return
            console.say("The stream's own state leads to another batch, as it does when a shuffle buffer is not saved.")
        yield from self._batches(epoch, offset, None)

    def _batches(self, epoch: int, offset: int, state: dict[str, Any] | None) -> Any:
        """Yield the batches from `offset` on, starting the source from a window's `state`, or from its beginning."""
        seeder = seeding.Seeder(self.seed, "collate", self.rank, epoch)
        with self._in_epoch(epoch, state):
            samples = self._samples(epoch, offset, window_start=state["at"] if state else 0)
            chunks = iter(lambda: list(itertools.islice(samples, self.batch_size)), [])
            kept = (chunk for chunk in chunks if len(chunk) == self.batch_size or not self.drop_last)
            for chunk, last in with_last(kept):
                seeder.reseed(offset)
                batch = self.collate([sample for sample, _ in chunk])
                _, window_state = chunk[0]
                yield Drawn(batch, len(chunk), len(chunk), last, window_state, self.proof(batch))
                offset += len(chunk)
        if not offset:
            raise InputError(f"The stream gave no batch in epoch {epoch}. Its __iter__ must start anew each time.")

    def _samples(self, epoch: int, offset: int, window_start: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the samples from `offset` on, each with the state at the start of its window.

        `window_start` is the number of the sample that the source will give next.
        """
        size = self.window or self.batch_size
        seeder = seeding.Seeder(self.seed, "stream", self.rank, epoch)
        if offset - window_start >= size:
            console.say(f"Reading the stream again up to sample {offset:,}.")
        seeder.reseed(window_start)
        source = iter(self.source)
        reported_at = time.monotonic()
        while True:
            state: dict[str, Any] = {"at": window_start}
            if self._stateful and window_start and window_start + size > offset:
                state["source"] = copy.deepcopy(self.source.state_dict())
            seeder.reseed(window_start)
            window = list(itertools.islice(source, size))
            if not window:
                return
            if window_start + len(window) > offset:
                if self.window:
                    generator = seeding.generator(self.seed, "window", self.rank, epoch, window_start)
                    window = [window[index] for index in generator.permutation(len(window))]
                yield from zip(window[max(0, offset - window_start) :], itertools.repeat(state))
            elif time.monotonic() - reported_at > REPORT_SECONDS:
                console.say(f"  {window_start:,} of {offset:,} samples")
                reported_at = time.monotonic()
            window_start += len(window)

    @contextlib.contextmanager
    def _in_epoch(self, epoch: int, state: dict[str, Any] | None) -> Iterator[None]:
        """Put the source into the state that it would have in any other process that reads this epoch."""
        source = self.source
        takes_epoch = hasattr(source, "set_epoch")
        if self._stateful:
            source.load_state_dict(copy.deepcopy(self.first_state))
        if takes_epoch:
            source.set_epoch(epoch)
        own_generators = seeding.generators_in(source).values()
        seeding.Seeder(self.seed, "stream's own", self.rank, others=own_generators).reseed(epoch)
        if state:
            source.load_state_dict(copy.deepcopy(state["source"]))
        # Some parts count their own passes, as WebDataset's shuffles do. A new process, or a worker, would start at 0.
        counters = [] if takes_epoch else [part for _, part in seeding.parts_of(source) if _counts_passes(part)]
        counts_before = [part.epoch for part in counters]
        if not state:
            for part in counters:
                part.epoch += epoch
        try:
            yield
        finally:
            for part, count in zip(counters, counts_before, strict=True):
                part.epoch = count


def _counts_passes(part: Any) -> bool:
    return type(getattr(part, "__dict__", {}).get("epoch")) is int


@dataclass
class _InWorker(IterableDataset):
    """This dataset reads a Stream inside a DataLoader's worker, and hides from the source that it is in one."""

    stream: Stream
    epoch: int
    offset: int
    expected: BatchNote | None

    def __iter__(self) -> Iterator[Drawn]:
        signals.obey_only_parent()
        torch_private.hide_worker()
        return self.stream.read(self.epoch, self.offset, self.expected)
