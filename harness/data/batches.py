"""A `Cursor` marks a run's place in its data, and a `BatchSource` gives the training batches from there on."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from harness.data import signature
from harness.data.order import Batching, Order

T = TypeVar("T")

# What a checkpoint says of the batch that comes next: its `signature`, and for a stream the `state` that leads to it.
BatchNote = dict[str, Any]


class Drawn(NamedTuple):
    """A Drawn is one batch, with what the cursor needs to know about it."""

    batch: Any
    used: int  # how far it moves the offset: by its samples, or for a DataLoader by one
    samples: int
    last: bool  # whether it ends its epoch
    state: Any = None  # a stream's state at the start of the batch's window
    proof: Any = None  # the values whose signature stands for the batch at a seam, if any do
    place: tuple[Order, slice] | None = None  # for indexed data: the epoch's order, and the batch's span of it


# A Draw takes an epoch, an offset in it and the note of the batch expected there, and gives the rest of that epoch.
Draw = Callable[[int, int, BatchNote | None], Iterator[Drawn]]


@dataclass
class Cursor:
    """A Cursor says where a run stands in its data. A source tells it of each batch, and the core moves it on."""

    epoch: int = 0
    offset: int = 0  # how much of the epoch the finished steps have used up

    # These describe the step in progress.
    used: int = 0
    samples: int = 0
    ends_epoch: bool = False
    latest: Drawn | None = None
    waited: float = 0.0  # seconds for which the loop had to wait for its batches

    expected: BatchNote | None = None  # the checkpoint's note, until the next batch has been held against it
    faults: list[str] = field(default_factory=list)  # signs that the data has changed, which break the seam
    peek: Callable[[], BatchNote | None] = lambda: None  # draws the next batch early, for a checkpoint's note
    extend_deadline: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    name_samples: Callable[[], str] | None = None

    def clear_step(self) -> None:
        """Forget the batches of the step in progress, once they are counted or if they were never trained on."""
        self.used = 0
        self.samples = 0
        self.ends_epoch = False
        self.latest = None
        self.waited = 0.0

    def start_next_epoch(self) -> None:
        """Move to the beginning of the next epoch."""
        self.epoch += 1
        self.offset = 0
        self.used = 0
        self.ends_epoch = False
        self.expected = None

    def signature(self) -> signature.Signature | None:
        """Return the signature of the step's last batch, or None if it drew none through this cursor."""
        if self.latest and self.latest.proof is not None:
            return note_of(self.latest)["signature"]
        if self.latest and self.latest.place:
            order, span = self.latest.place
            return signature.of(np.asarray(order[span]))
        return None

    def describe_batch(self) -> str:
        """Return words by which a user can find the batch of the step in progress."""
        place = f"the one from position {self.offset} of epoch {self.epoch}" if self.used else "the loop's own"
        return f"{place}, with {self.name_samples()}" if self.name_samples else place


class BatchSource:
    """A BatchSource hands out batches from the cursor's position, and notes each one in the cursor."""

    def __init__(self, cursor: Cursor, draw: Draw) -> None:
        self._cursor = cursor
        self._draw = draw

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches of one epoch after another, without end."""
        while True:
            yield from self.rest_of_epoch()

    def rest_of_epoch(self) -> Iterator[Any]:
        """Yield the batches that are left in the cursor's epoch."""
        cursor = self._cursor
        if cursor.ends_epoch:  # one step is taking batches from two epochs
            cursor.start_next_epoch()
        expected = cursor.expected
        cursor.expected = None
        draws = _Peekable(self._draw(cursor.epoch, cursor.offset + cursor.used, expected))
        with cursor.extend_deadline():  # a stream may have to be read again from its start
            drawn = self._wait_for(draws)
        if expected and not (drawn and is_expected(drawn, expected)):
            cursor.faults.append("the next batch is not the one that was to come, so the data or its order has changed")
        cursor.ends_epoch = drawn is None
        peek = draws.peek
        cursor.peek = peek if drawn and drawn.proof is not None else lambda: None
        try:
            while drawn:
                cursor.used += drawn.used
                cursor.samples += drawn.samples
                cursor.ends_epoch = drawn.last
                cursor.latest = drawn
                yield drawn.batch
                drawn = self._wait_for(draws)
        finally:
            if cursor.peek is peek:
                cursor.peek = lambda: None

    def _wait_for(self, draws: "_Peekable") -> Drawn | None:
        """Take the next batch, and note in the cursor how long that took."""
        began = time.perf_counter()
        drawn = draws.take()
        self._cursor.waited += time.perf_counter() - began
        return drawn


class _Peekable:
    """This lets a checkpoint look at the next batch without taking it away from the loop."""

    def __init__(self, draws: Iterator[Drawn]) -> None:
        self._draws = draws
        self._ahead: list[Drawn | Exception | None] = []

    def peek(self) -> BatchNote | None:
        if not self._ahead:
            try:
                self._ahead.append(next(self._draws, None))
            except Exception as problem:  # it belongs to the next step, and must not cost this one's checkpoint
                self._ahead.append(problem)
        upcoming = self._ahead[0]
        return note_of(upcoming) if isinstance(upcoming, Drawn) else None

    def take(self) -> Drawn | None:
        upcoming = self._ahead.pop() if self._ahead else next(self._draws, None)
        if isinstance(upcoming, Exception):
            raise upcoming
        return upcoming


def note_of(drawn: Drawn) -> BatchNote:
    """Return what a checkpoint keeps of a coming batch."""
    is_from_stream = drawn.state is not None
    return {"signature": signature.of(drawn.proof, text=is_from_stream), "state": drawn.state}


def is_expected(drawn: Drawn, expected: BatchNote) -> bool:
    """Return whether a batch is the one that a checkpoint's note describes."""
    return signature.agree(expected["signature"], note_of(drawn)["signature"])


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yield each item with a flag that says whether it is the last."""
    end: Any = object()
    return ((item, following is end) for item, following in itertools.pairwise(itertools.chain(items, [end])))


def indexed(
    batching: Batching,
    order: Callable[[int], Order],
    load: Callable[[Order, Iterable[slice], int], Iterator[Any]],
    proved: bool = False,
) -> Draw:
    """Return the `Draw` for data that can be read by index.

    `order(epoch)` gives an epoch's sample indices, and `load` the batches for spans of them. With `proved`, a
    checkpoint keeps a signature of the next batch's values.
    """

    def draw(epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
        indices = order(epoch)
        batches = load(indices, batching.spans(offset), epoch)
        count = batching.count(offset)
        for number, (span, batch) in enumerate(zip(batching.spans(offset), batches, strict=True), 1):
            size = span.stop - span.start
            yield Drawn(batch, size, size, number == count, None, batch if proved else None, (indices, span))

    return draw


def shortened(draw: Draw, length: int) -> Draw:
    """Return a `Draw` whose epochs end at the offset `length`, so that a drill soon crosses their ends."""

    def draw_short(epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
        for drawn in draw(epoch, offset, expected) if offset < length else ():
            offset += drawn.used
            yield drawn._replace(last=drawn.last or offset >= length)
            if offset >= length:
                return

    return draw_short
