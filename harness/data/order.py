"""This module decides which samples make which step. None of it is saved: it follows from the seed and a position."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.data.permutation import Indices, shuffled
from harness.runtime import seeding
from harness.runtime.errors import InputError

HUGE = 1 << 24  # beyond this many samples, drawing a whole order takes a second and half a gigabyte

Order = np.ndarray | Indices


def in_order(samples: int) -> Order:
    """Return the indices from 0 up to `samples`, unshuffled."""
    return Indices(samples) if samples > HUGE else np.arange(samples)


@dataclass(frozen=True)
class Position:
    """A Position says how far a run has come, in steps and in its data."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # how many samples of the epoch are used up


@dataclass(frozen=True)
class Batching:
    """A Batching cuts an epoch of so many samples into batches of one size."""

    samples: int
    size: int
    drop_last: bool = False
    shuffle: bool = True

    def __post_init__(self) -> None:
        if not self.count():
            remedy = "Lower the batch size, or turn off drop_last." if self.samples else "Check the data."
            raise InputError(f"{self.samples} samples make no batch of {self.size}. {remedy}")

    def count(self, offset: int = 0) -> int:
        """Return the number of batches from `offset` to the end of an epoch."""
        whole, rest = divmod(max(self.samples - offset, 0), self.size)
        return whole + 1 if rest and not self.drop_last else whole

    def spans(self, offset: int = 0) -> Iterator[slice]:
        """Yield each batch from `offset` on, as a slice of the epoch's order."""
        for start in range(offset, offset + self.count(offset) * self.size, self.size):
            yield slice(start, min(start + self.size, self.samples))

    def order(self, seed: int, epoch: int, computed: bool = False) -> Order:
        """Return an epoch's sample indices, in the order in which they are trained on.

        With `computed`, a huge data set gets an order that takes no memory. Runs of data version 1 have none.
        """
        if not self.shuffle:
            return in_order(self.samples)
        draw = seeding.generator(seed, "order", epoch)
        return shuffled(self.samples, draw) if computed and self.samples > HUGE else draw.permutation(self.samples)

    def steps_by(self, epochs: int, known: Position) -> int:
        """Return the step at which `epochs` epochs are over, counted from a known position."""
        return known.step + self.count(known.offset) + (epochs - known.epoch - 1) * self.count()

    def position(self, step: int, known: Position) -> Position:
        """Return where a run stands after `step` updates, counted from a known position."""
        ahead = step - known.step
        if 0 <= ahead < self.count(known.offset):
            return Position(step, known.epoch, known.offset + ahead * self.size)
        epochs, batches = divmod(ahead - self.count(known.offset), self.count())
        return Position(step, max(known.epoch + 1 + epochs, 0), batches * self.size)


def shares(span: slice, rank: int, ranks: int, most: int) -> list[tuple[slice, float]]:
    """Cut a rank's part of a batch into micro-batches of at most `most` samples, each with its fraction of the batch.

    Every rank gets as many micro-batches as the others, or it would leave them waiting. An empty one borrows two
    samples, and has the fraction 0.
    """
    size = span.stop - span.start
    own_part = _part(span, rank, ranks)
    count = math.ceil(size / (ranks * most))
    return [_weighed(_part(own_part, index, count), span) for index in range(count)]


def virtual_ranks_of(rank: int, ranks: int, virtual: int) -> range:
    """Return the numbers of the virtual ranks that a real rank computes."""
    return range(virtual)[_part(slice(0, virtual), rank, ranks)]


def virtual_shares(span: slice, numbers: range, virtual: int, count: int) -> list[tuple[slice, float]]:
    """Cut these virtual ranks' parts of a batch into `count` micro-batches each, whatever the real ranks are."""
    parts = (_part(span, number, virtual) for number in numbers)
    return [_weighed(_part(part, index, count), span) for part in parts for index in range(count)]


def _weighed(part: slice, batch: slice) -> tuple[slice, float]:
    """Return a micro-batch with its fraction of the batch. An empty one borrows two samples, as BatchNorm needs."""
    if part.stop == part.start:
        return slice(batch.start, min(batch.start + 2, batch.stop)), 0.0
    return part, (part.stop - part.start) / (batch.stop - batch.start)


def _part(span: slice, index: int, count: int) -> slice:
    """Return one of `count` nearly equal parts of a span. The larger parts come first."""
    each, larger = divmod(span.stop - span.start, count)
    start = span.start + index * each + min(index, larger)
    return slice(start, start + each + (index < larger))


def hold_out(samples: int, fraction: float, seed: int, computed: bool) -> tuple[Order, Order]:
    """Split the indices at random, and return those that train and those that validate."""
    held = round(samples * fraction)
    if not 0 < held < samples:
        raise InputError(f"data.val_fraction={fraction} holds out {held} of {samples} samples. Change it.")
    if computed and samples > HUGE:
        mixed = shuffled(samples, seeding.generator(seed, "validation"))
        return mixed[Indices(samples - held, lambda positions: positions + held)], mixed[Indices(held)]
    order = seeding.generator(seed, "validation").permutation(samples)
    return np.sort(order[held:]), np.sort(order[:held])
