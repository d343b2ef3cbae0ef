"""This module makes a split of a stream. Every rank reads all of the stream, and keeps its share of each batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.data import transfer
from harness.data.batches import BatchNote, Draw, Drawn, is_expected, note_of
from harness.data.streams import Stream
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities
from harness.runtime.seeding import Seeder, generators_in, preserved
from harness.training.inputs.micro_batches import Cutter, MicroBatch, MicroBatches, MicroBatching, first_batch


@dataclass
class StreamSplit:
    """This class offers a stream, which can only be read from its start, with the main methods of a `Split`."""

    stream: Stream  # with the user's collate function
    device: torch.device

    @property
    def length(self) -> int | None:
        """Return the number of samples, or None if the stream has no `__len__`."""
        try:
            return len(self.stream.source)
        except TypeError:
            return None

    def first(self, count: int) -> Any:
        """Return one batch of the stream's first `count` samples."""

        def batch_of(size: int) -> Any:
            unshuffled = dataclasses.replace(self.stream, batch_size=size, window=None, workers={})
            return next(unshuffled(0, 0, None)).batch

        return transfer.moved(first_batch(batch_of, count), self.device)

    def starts_anew(self) -> bool:
        """Return whether reading the stream twice gives the same first sample."""
        singly = dataclasses.replace(self.stream, batch_size=1, collate=list, window=None, workers={})
        return is_expected(next(singly(0, 0, None)), note_of(next(singly(0, 0, None))))

    def draw(self, micro_batching: MicroBatching) -> Draw:
        """Return the function that yields the rest of an epoch from an offset, as this rank's micro-batches."""
        share = functools.partial(
            _collate_share, self.stream.collate, micro_batching.cutter(), bool(micro_batching.virtual)
        )
        pinned = {"pin_memory": capabilities.pins_memory(self.device)}
        stream = dataclasses.replace(
            self.stream, collate=share, proof=_end_samples, workers=self.stream.workers | pinned
        )

        def draw(epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
            for drawn in stream(epoch, offset, expected):
                offset += drawn.used
                if self.length and not stream.drop_last and drawn.last != (offset >= self.length):
                    raise InputError(
                        f"A stream has another length than the {self.length} that its __len__ says. Correct that."
                    )
                on_host, _ = drawn.batch
                on_device = [part._replace(inputs=transfer.moved(part.inputs, self.device)) for part in on_host]
                yield drawn._replace(batch=on_device)

        return draw

    def whole(self, micro_batching: MicroBatching) -> Iterator[MicroBatches]:
        """Yield the whole stream once, as evaluation reads it."""
        return (drawn.batch for drawn in self.draw(micro_batching)(0, 0, None))


def _collate_share(collate: Callable[[list[Any]], Any], cut: Cutter, virtual: bool, samples: list[Any]) -> Any:
    """Collate this rank's micro-batches, and return them with the whole batch's first and last sample.

    Those two samples identify the batch at a seam, however it is split.
    """
    micro_batches = []
    # A part's randomness, as in mixup, must not depend on which parts the same real rank collated before it.
    seeder = None
    if virtual:
        seeder = Seeder(int(torch.randint(1 << 31, ())), others=generators_in(collate).values())
    with preserved() if virtual else contextlib.nullcontext():
        for span, weight in cut(slice(0, len(samples))):
            if seeder:
                seeder.reseed(span.start)
            micro_batches.append(MicroBatch(collate(samples[span]), weight, span.stop - span.start))
    return micro_batches, (samples[0], samples[-1])


def _end_samples(collated: Any) -> Any:
    """Return the first and last sample from a result of `_collate_share`."""
    return collated[1]
