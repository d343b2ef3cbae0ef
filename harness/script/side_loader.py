"""A `SideLoader` is a named loader beside a script's first one, with a position of its own."""

import sys
from collections.abc import Iterator
from typing import Any

from harness.data.batches import BatchSource, Cursor, Draw
from harness.runtime import seeding
from harness.runtime.errors import InputError

Site = tuple[int, int]  # a frame, and the instruction in it, that is asking an iterator for its next item


def consumer_site() -> Site:
    """Return the place from which the generator that calls this is being advanced, outside the harness."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("harness."):
        frame = frame.f_back
    return id(frame), frame.f_lasti


class SideLoader:
    """A SideLoader counts its passes and the batches drawn in the current one. It neither ends steps nor epochs."""

    def __init__(self, name: str, saved: dict[str, Any]) -> None:
        """`saved` is what `position` returned for a checkpoint, or is empty."""
        self._name = name
        self._cursor = Cursor(saved.get("pass", 0), saved.get("offset", 0), ends_epoch=saved.get("used_up", False))
        self._started_in: int | None = saved.get("started_in")  # the run's epoch, when the pass was last asked for
        self._before_draw = self.position()
        self.first_site: Site | None = None  # set while its latest iterator has given just one batch
        # In `zip(side, main)` its batch is drawn before the first loader can end the step before.
        self.runs_ahead = False

    def position(self) -> dict[str, Any]:
        """Return the place from which a resume is to go on."""
        cursor = self._cursor
        return {
            "pass": cursor.epoch,
            "offset": cursor.offset,
            "used_up": cursor.ends_epoch,
            "started_in": self._started_in,
        }

    def position_after_step(self) -> dict[str, Any]:
        """Return the position without any batch that was drawn for the step to come."""
        return self._before_draw if self.runs_ahead else self.position()

    def start(self, epoch: int | None, endless: bool) -> None:
        """Note that the script has asked for an iterator. In another of `run.epochs` than before, a pass begins."""
        if epoch is None or epoch == self._started_in:
            return
        self._started_in = epoch
        if self._cursor.offset and not endless:
            self._cursor.start_next_epoch()

    def batches(self, draw: Draw, endless: bool) -> Iterator[Any]:
        """Yield the rest of the pass, and if `endless`, one further pass after another."""
        cursor = self._cursor
        is_first = True
        self._before_draw = self.position()
        try:
            while True:
                if not cursor.ends_epoch:
                    for batch in BatchSource(cursor, draw).rest_of_epoch():
                        cursor.offset += cursor.used
                        cursor.used = 0
                        self.first_site = consumer_site() if is_first else None
                        is_first = False
                        seeding.drop_cached_normal()  # so that it does not matter whether a worker made the batch
                        yield batch
                        self._before_draw = self.position()
                if endless and not cursor.offset:
                    raise InputError(
                        f"The loader {self._name} gives no batch, so it cannot be endless. Check its data."
                    )
                cursor.start_next_epoch()
                if not endless:
                    return
        except GeneratorExit:
            if cursor.ends_epoch:  # nobody will be told that the pass is over, so the next iterator starts another
                cursor.start_next_epoch()
            raise
