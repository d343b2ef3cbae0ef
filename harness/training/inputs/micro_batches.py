"""Sharing a batch among the ranks, and cutting it up on each."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.config.schema import Config
from harness.data import order
from harness.runtime.ranks import Ranks

if TYPE_CHECKING:
    from harness.training.inputs.splits import Split


class MicroBatch(NamedTuple):
    inputs: Any
    weight: float = 1.0  # its fraction of the global batch
    samples: int = 0  # known where the batch is split


MicroBatches = list[MicroBatch]  # this rank's
Cutter = Callable[[slice], list[tuple[slice, float]]]


@dataclass(frozen=True)
class MicroBatching:
    ranks: Ranks
    batch_size: int
    count: int
    virtual: int | None = None

    @staticmethod
    def of(config: Config, ranks: Ranks) -> "MicroBatching":
        trainer = config.trainer
        return MicroBatching(ranks, config.data["batch_size"], trainer.micro_batches, trainer.virtual_ranks)

    @property
    def largest(self) -> int:
        return -(-self.batch_size // ((self.virtual or self.ranks.size) * self.count))

    def cutter(self, rank: int | None = None) -> Cutter:
        """It cuts a rank's micro-batches out of a batch, in a data worker too."""
        rank, size = self.ranks.rank if rank is None else rank, self.ranks.size
        if self.virtual:
            numbers = order.virtual_ranks_of(rank, size, self.virtual)
            return functools.partial(order.virtual_shares, numbers=numbers, virtual=self.virtual, count=self.count)
        return functools.partial(order.shares, rank=rank, ranks=size, most=self.largest)

    @property
    def first_number(self) -> int:
        """Of this rank's first micro-batch, among those of all virtual ranks."""
        return order.virtual_ranks_of(self.ranks.rank, self.ranks.size, self.virtual or 1).start * self.count

    def load(
        self, split: "Split", indices: order.Order, spans: Iterable[slice], epoch: int | None
    ) -> Iterator[MicroBatches]:
        ranks, chosen = self.ranks, split.chosen(indices)
        if ranks.size == self.count == 1 and not self.virtual:
            yield from ([MicroBatch(batch)] for batch in split.source.batches(chosen, spans, epoch))
            return
        planned, ahead = itertools.tee(map(self.cutter(), spans))
        batches = split.source.batches(chosen, (span for one in ahead for span, _ in one), epoch)
        for shares in planned:
            yield [MicroBatch(next(batches), weight, span.stop - span.start) for span, weight in shares]
