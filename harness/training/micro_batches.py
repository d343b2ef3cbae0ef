"""Sharing a batch among the ranks, and cutting it up on each."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.data import order
from harness.runtime.ranks import Ranks

if TYPE_CHECKING:
    from harness.training.splits import Split


class MicroBatch(NamedTuple):
    inputs: Any
    weight: float = 1.0  # its fraction of the global batch
    samples: int = 0  # known where the batch is split


MicroBatches = list[MicroBatch]  # this rank's


@dataclass(frozen=True)
class MicroBatching:
    ranks: Ranks
    batch_size: int
    count: int

    @property
    def largest(self) -> int:
        return -(-self.batch_size // (self.ranks.size * self.count))

    def load(
        self, split: "Split", indices: order.Order, spans: Iterable[slice], epoch: int | None
    ) -> Iterator[MicroBatches]:
        ranks, chosen = self.ranks, split.chosen(indices)
        if ranks.size == self.count == 1:
            yield from ([MicroBatch(batch)] for batch in split.source.batches(chosen, spans, epoch))
            return
        planned, ahead = itertools.tee(order.shares(span, ranks.rank, ranks.size, self.largest) for span in spans)
        batches = split.source.batches(chosen, (span for one in ahead for span, _ in one), epoch)
        for shares in planned:
            yield [MicroBatch(next(batches), weight, span.stop - span.start) for span, weight in shares]
