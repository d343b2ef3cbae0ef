"""Training batches from a position."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from harness.data.order import Batching, Order

Load = Callable[[Order, Iterable[slice], int], Iterator[Any]]  # an epoch's order, spans of it, and the epoch


@dataclass
class Cursor:
    """Where a run stands in its data. A source tells it of each batch, and `Run.end_step` moves it on."""

    epoch: int = 0
    offset: int = 0  # how many samples of the epoch are used up
    drawn: int = 0  # how many the step in progress has taken
    ends_epoch: bool = False  # whether they are the epoch's last


@dataclass
class BatchSource:
    """Batches of data that can be read by index."""

    cursor: Cursor
    batching: Batching
    order: Callable[[int], Order]  # of an epoch
    load: Load

    def rest_of_epoch(self) -> Iterator[Any]:
        cursor, batching = self.cursor, self.batching
        epoch, offset, left = cursor.epoch, cursor.offset, batching.count(cursor.offset)
        batches = self.load(self.order(epoch), batching.spans(offset), epoch)
        for number, (span, batch) in enumerate(zip(batching.spans(offset), batches, strict=True), 1):
            cursor.drawn, cursor.ends_epoch = span.stop - span.start, number == left
            yield batch

    def __iter__(self) -> Iterator[Any]:
        while True:
            if not self.batching.count(self.cursor.offset):  # a fork with drop_last may start past the last batch
                self.cursor.epoch, self.cursor.offset = self.cursor.epoch + 1, 0
            yield from self.rest_of_epoch()
