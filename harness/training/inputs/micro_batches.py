"""This module shares each batch among the ranks, and cuts a rank's share into micro-batches."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.config.schema import Config
from harness.data import order
from harness.data.sources import SampleSource
from harness.runtime.ranks import Ranks


class MicroBatch(NamedTuple):
    """This record holds the part of a batch that goes through the model in one forward pass."""

    inputs: Any
    weight: float = 1.0  # its fraction of the global batch
    samples: int = 0  # how many it has; filled in only where a batch is split


MicroBatches = list[MicroBatch]  # one rank's share of one batch
Cutter = Callable[[slice], list[tuple[slice, float]]]  # from a batch's span to each micro-batch's span and weight


_MOST_DROPPED = 256  # how many samples in a row a collate function may drop at the start of the data


def first_batch(batch_of: Callable[[int], Any], count: int) -> Any:
    """Return `batch_of(count)`, a batch of the data's first samples, or a larger one if that leaves no sample.

    A collate function that drops bad samples fails in its own way when none is left, or gives an empty batch.
    """
    size = count
    while size < _MOST_DROPPED:
        try:
            batch = batch_of(size)
        except (LookupError, ValueError, TypeError, RuntimeError):
            batch = None  # if the cause is another, it comes up again below
        if not _is_empty(batch):
            return batch
        size *= 2
    return batch_of(size)


def _is_empty(batch: Any) -> bool:
    """Return whether a batch is None, or has nothing but empty parts."""
    if isinstance(batch, Mapping):
        return all(map(_is_empty, batch.values()))
    if isinstance(batch, list | tuple):
        return all(map(_is_empty, batch))
    return batch is None or getattr(batch, "shape", ())[:1] == (0,)


@dataclass(frozen=True)
class MicroBatching:
    """This record says how a global batch is divided among real or virtual ranks, and into micro-batches on each."""

    ranks: Ranks
    batch_size: int  # of the global batch
    count: int  # micro-batches for each rank
    virtual: int | None = None  # trainer.virtual_ranks

    @staticmethod
    def of(config: Config, ranks: Ranks) -> "MicroBatching":
        trainer = config.trainer
        return MicroBatching(ranks, config.data["batch_size"], trainer.micro_batches, trainer.virtual_ranks)

    @property
    def largest(self) -> int:
        """Return the number of samples in the largest micro-batch."""
        pieces = (self.virtual or self.ranks.size) * self.count
        return -(-self.batch_size // pieces)

    def cutter(self, rank: int | None = None) -> Cutter:
        """Return a function that finds a rank's micro-batches in a batch. It can be sent to a data worker."""
        if rank is None:
            rank = self.ranks.rank
        if self.virtual:
            numbers = order.virtual_ranks_of(rank, self.ranks.size, self.virtual)
            return functools.partial(order.virtual_shares, numbers=numbers, virtual=self.virtual, count=self.count)
        return functools.partial(order.shares, rank=rank, ranks=self.ranks.size, most=self.largest)

    @property
    def first_number(self) -> int:
        """Return the number of this rank's first micro-batch, counting through those of all virtual ranks."""
        return order.virtual_ranks_of(self.ranks.rank, self.ranks.size, self.virtual or 1).start * self.count

    def load(
        self, source: SampleSource, indices: order.Order, spans: Iterable[slice], epoch: int | None
    ) -> Iterator[MicroBatches]:
        """Yield this rank's micro-batches for each span of `indices`. Other ranks' samples are never read."""
        if self.ranks.size == self.count == 1 and not self.virtual:
            yield from ([MicroBatch(batch)] for batch in source.batches(indices, spans, epoch))
            return
        # The source gets its own copy of the plan, since its workers read ahead.
        planned, ahead = itertools.tee(map(self.cutter(), spans))
        batches = source.batches(indices, (span for shares in ahead for span, _ in shares), epoch)
        for shares in planned:
            yield [MicroBatch(next(batches), weight, span.stop - span.start) for span, weight in shares]
