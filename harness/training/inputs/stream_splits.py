"""A split that can only be read from its start. Every rank reads all of it, and keeps its share of each batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.data import sources
from harness.data.batches import Draw, Drawn, Note, is_expected, note_of
from harness.data.streams import Stream
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities
from harness.runtime.seeding import Seeder, generators_in, preserved
from harness.training.inputs.micro_batches import Cutter, MicroBatch, MicroBatches, MicroBatching


@dataclass
class StreamSplit:
    stream: Stream  # with the user's collate function
    device: torch.device

    @property
    def length(self) -> int | None:
        try:
            return len(self.stream.source)
        except TypeError:
            return None

    def first(self, count: int) -> Any:
        few = dataclasses.replace(self.stream, batch_size=count, window=None, workers={})
        return sources.moved(next(few(0, 0, None)).batch, self.device)

    def starts_anew(self) -> bool:
        """Whether reading it twice gives the same first sample."""
        one = dataclasses.replace(self.stream, batch_size=1, collate=list, window=None, workers={})
        return is_expected(next(one(0, 0, None)), note_of(next(one(0, 0, None))))

    def draw(self, sharing: MicroBatching) -> Draw:
        share = functools.partial(_shared, self.stream.collate, sharing.cutter(), bool(sharing.virtual))
        pinned = {"pin_memory": capabilities.pins_memory(self.device)}
        stream = dataclasses.replace(self.stream, collate=share, proof=_second, workers=self.stream.workers | pinned)

        def draw(epoch: int, offset: int, expected: Note | None) -> Iterator[Drawn]:
            for drawn in stream(epoch, offset, expected):
                offset += drawn.used
                if self.length and not stream.drop_last and drawn.last != (offset >= self.length):
                    raise InputError(
                        f"A stream has another length than the {self.length} that its __len__ says. Correct that."
                    )
                yield drawn._replace(
                    batch=[one._replace(inputs=sources.moved(one.inputs, self.device)) for one in drawn.batch[0]]
                )

        return draw

    def whole(self, sharing: MicroBatching) -> Iterator[MicroBatches]:
        return (drawn.batch for drawn in self.draw(sharing)(0, 0, None))


def _shared(collate: Callable[[list[Any]], Any], cut: Cutter, virtual: bool, samples: list[Any]) -> Any:
    """This rank's micro-batches, and samples that stand for the batch however it is split."""
    made = []
    # A part's randomness, as in mixup, must not depend on which parts the same real rank collated before it.
    seeder = Seeder(int(torch.randint(1 << 31, ())), others=generators_in(collate).values()) if virtual else None
    with preserved() if virtual else contextlib.nullcontext():
        for span, weight in cut(slice(0, len(samples))):
            if seeder:
                seeder.reseed(span.start)
            made.append(MicroBatch(collate(samples[span]), weight, span.stop - span.start))
    return made, (samples[0], samples[-1])


def _second(pair: Any) -> Any:
    return pair[1]
