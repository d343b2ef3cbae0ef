"""Which samples make which step. Nothing here is saved: it all follows from the seed and a position."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.data.permutation import Indices, shuffled
from harness.runtime import seeding
from harness.runtime.errors import InputError

HUGE = 1 << 24  # samples, from where drawing a whole order takes a second and its arrays half a gigabyte

Order = np.ndarray | Indices


def in_order(samples: int) -> Order:
    return Indices(samples) if samples > HUGE else np.arange(samples)


@dataclass(frozen=True)
class Position:
    step: int = 0
    epoch: int = 0
    offset: int = 0  # how many samples of the epoch are used up


@dataclass(frozen=True)
class Batching:
    samples: int
    size: int
    drop_last: bool = False
    shuffle: bool = True

    def __post_init__(self) -> None:
        if not self.count():
            raise InputError(
                f"{self.samples} samples make no batch of {self.size}. "
                + ("Lower the batch size, or turn off drop_last." if self.samples else "Check the data.")
            )

    def count(self, offset: int = 0) -> int:
        """The number of batches from `offset` to the end of an epoch."""
        whole, rest = divmod(max(self.samples - offset, 0), self.size)
        return whole + (rest > 0 and not self.drop_last)

    def spans(self, offset: int = 0) -> Iterator[slice]:
        for start in range(offset, offset + self.count(offset) * self.size, self.size):
            yield slice(start, min(start + self.size, self.samples))

    def order(self, seed: int, epoch: int, computed: bool = False) -> Order:
        """`computed` allows a huge data set an order that takes no memory. Older runs have the other."""
        if not self.shuffle:
            return in_order(self.samples)
        draw = seeding.generator(seed, "order", epoch)
        return shuffled(self.samples, draw) if computed and self.samples > HUGE else draw.permutation(self.samples)

    def steps_by(self, epochs: int, known: Position) -> int:
        """The step at which `epochs` epochs are over, counted from a known position."""
        return known.step + self.count(known.offset) + (epochs - known.epoch - 1) * self.count()

    def position(self, step: int, known: Position) -> Position:
        """Where a run stands after `step` updates."""
        if 0 <= (ahead := step - known.step) < self.count(known.offset):
            return Position(step, known.epoch, known.offset + ahead * self.size)
        epochs, batches = divmod(ahead - self.count(known.offset), self.count())
        return Position(step, max(known.epoch + 1 + epochs, 0), batches * self.size)


def shares(span: slice, rank: int, ranks: int, most: int) -> list[tuple[slice, float]]:
    """One rank's part of a batch, in micro-batches of at most `most` samples, each with its fraction of the batch.

    Every rank gets as many as the others, or it would leave them waiting. One with nothing
    in it borrows two samples and counts for nothing.
    """
    size = span.stop - span.start
    mine = _part(span, rank, ranks)
    count = -(-size // (ranks * most))
    return [_weighed(_part(mine, index, count), span) for index in range(count)]


def virtual_ranks_of(rank: int, ranks: int, virtual: int) -> range:
    return range(virtual)[_part(slice(0, virtual), rank, ranks)]


def virtual_shares(span: slice, numbers: range, virtual: int, count: int) -> list[tuple[slice, float]]:
    """The parts of some virtual ranks, each in `count` micro-batches. No real rank has a say in where they are cut."""
    parts = (_part(span, number, virtual) for number in numbers)
    return [_weighed(_part(part, index, count), span) for part in parts for index in range(count)]


def _weighed(part: slice, batch: slice) -> tuple[slice, float]:
    if part.stop == part.start:
        return slice(batch.start, min(batch.start + 2, batch.stop)), 0.0
    return part, (part.stop - part.start) / (batch.stop - batch.start)


def _part(span: slice, index: int, count: int) -> slice:
    each, larger = divmod(span.stop - span.start, count)
    start = span.start + index * each + min(index, larger)
    return slice(start, start + each + (index < larger))


def hold_out(samples: int, fraction: float, seed: int, computed: bool) -> tuple[Order, Order]:
    """The indices that train, and those that validate."""
    held = round(samples * fraction)
    if not 0 < held < samples:
        raise InputError(f"data.val_fraction={fraction} holds out {held} of {samples} samples. Change it.")
    if computed and samples > HUGE:
        mixed = shuffled(samples, seeding.generator(seed, "validation"))
        return mixed[Indices(samples - held, lambda positions: positions + held)], mixed[Indices(held)]
    order = seeding.generator(seed, "validation").permutation(samples)
    return np.sort(order[held:]), np.sort(order[:held])
