"""Training batches from a position."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from harness.data import signature
from harness.data.order import Batching, Order

T = TypeVar("T")

Note = dict[str, Any]  # of the batch that comes next: its `signature`, and for a stream the `state` that leads to it


class Drawn(NamedTuple):
    batch: Any
    used: int  # how far it moves the offset: by its samples, or for a DataLoader by one
    samples: int
    last: bool  # of its epoch
    state: Any = None  # a stream's
    proof: Any = None  # what stands for it at a seam, if anything does


Draw = Callable[[int, int, Note | None], Iterator[Drawn]]  # the rest of an epoch, from an offset in it


@dataclass
class Cursor:
    """Where a run stands in its data. A source tells it of each batch, and `Run.end_step` moves it on."""

    epoch: int = 0
    offset: int = 0  # how much of the epoch is used up
    expected: Note | None = None  # what the checkpoint says of the next batch
    doubt: Callable[[str], object] = print
    patient: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    peek: Callable[[], Note | None] = lambda: None
    used: int = 0  # by the step in progress, as are the next two
    samples: int = 0
    ends_epoch: bool = False

    def put_back(self) -> None:
        self.used, self.samples, self.ends_epoch = 0, 0, False


class BatchSource:
    def __init__(self, cursor: Cursor, draw: Draw) -> None:
        self._cursor, self._draw = cursor, draw

    def __iter__(self) -> Iterator[Any]:
        """Epoch after epoch."""
        while True:
            yield from self.rest_of_epoch()

    def rest_of_epoch(self) -> Iterator[Any]:
        cursor = self._cursor
        if cursor.ends_epoch:  # one step is taking batches from two epochs
            cursor.epoch, cursor.offset, cursor.used, cursor.ends_epoch = cursor.epoch + 1, 0, 0, False
        expected, cursor.expected = cursor.expected, None
        draws = self._draw(cursor.epoch, cursor.offset + cursor.used, expected)
        ahead: list[Drawn | Exception | None] = []

        def peek() -> Note | None:
            try:
                ahead[:] = ahead or [next(draws, None)]
            except Exception as problem:  # it belongs to the next step, and must not cost this one's checkpoint
                ahead.append(problem)
            return note_of(ahead[0]) if isinstance(ahead[0], Drawn) else None

        with cursor.patient():  # a stream may have to be replayed
            drawn = next(draws, None)
        if expected and not (drawn and is_expected(drawn, expected)):
            cursor.doubt("the next batch is not the one that was to come, so the data or its order has changed")
        cursor.ends_epoch = drawn is None
        cursor.peek = peek if drawn and drawn.proof is not None else lambda: None
        try:
            while drawn:
                cursor.used += drawn.used
                cursor.samples += drawn.samples
                cursor.ends_epoch = drawn.last
                yield drawn.batch
                if isinstance(following := ahead.pop() if ahead else next(draws, None), Exception):
                    raise following
                drawn = following
        finally:
            if cursor.peek is peek:
                cursor.peek = lambda: None


def note_of(drawn: Drawn) -> Note:
    return {"signature": signature.of(drawn.proof, text=drawn.state is not None), "state": drawn.state}


def is_expected(drawn: Drawn, expected: Note) -> bool:
    return signature.agree(expected["signature"], note_of(drawn)["signature"])


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    end: Any = object()
    return ((item, following is end) for item, following in itertools.pairwise(itertools.chain(items, [end])))


def indexed(
    batching: Batching,
    order: Callable[[int], Order],
    load: Callable[[Order, Iterable[slice], int], Iterator[Any]],
    proved: bool = False,
) -> Draw:
    """For data that can be read by index. `order` gives an epoch's, and `load` the batches for spans of that."""

    def draw(epoch: int, offset: int, expected: Note | None) -> Iterator[Drawn]:
        batches, left = load(order(epoch), batching.spans(offset), epoch), batching.count(offset)
        for number, (span, batch) in enumerate(zip(batching.spans(offset), batches, strict=True), 1):
            size = span.stop - span.start
            yield Drawn(batch, size, size, number == left, None, batch if proved else None)

    return draw
