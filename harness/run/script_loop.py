"""A user's loop around a `Run`: what it has logged in the step so far, and the batches that it draws."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from harness.config.settings import compare_flat
from harness.data.batches import BatchSource
from harness.metrics import keys
from harness.run import script
from harness.run.epochs import EpochLoop
from harness.run.loop_state import LoopState
from harness.run.script_batches import Batches
from harness.runtime import seeding
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from harness.run.run import Run

MOST_BATCHES_IN_A_STEP = 4096
NO_STEP = "Batches were drawn, and no step was ended. Loop over run.epochs, or call run.end_step after each update."


class ScriptLoop:
    def __init__(self, run: "Run") -> None:
        self.run, self.state = run, LoopState(run.state)
        self.epochs: EpochLoop | None = None
        self.values: dict[str, Any] = {}  # of the row that is being made
        self.unended = 0  # batches since the last step, in a loop without run.epochs
        self._kept: dict[int, Any] = {}

    def log(self, values: dict[str, Any]) -> None:
        run = self.run
        if self.epochs and not run.finished:
            self.epochs.log(values)
            return
        named = script.named(values, in_step=not run.finished)
        idle = run.begun and run.step > 0 and not (self.values or self.state.stepping)
        if run.finished or (idle and all(map(keys.is_evaluation, named))):
            run.amend(named)
        else:
            self.values.update(named)

    def row_of_step(self, values: dict[str, Any]) -> dict[str, Any]:
        if self.epochs:
            return self.epochs.row_of_step()
        logged, self.values, self.unended = self.values, {}, 0
        return {**self.state.end_step(), **logged, **script.named(values, in_step=True)}

    def iterate(self, batches: Batches) -> Iterator[Any]:
        run, ranks = self.run, self.run.options.ranks
        fingerprint = batches.fingerprint(ranks.size)
        if run.notes.data and ranks.size > 1:  # a rank's share of the samples is its own
            fingerprint |= {key: run.notes.data[key] for key in ("samples",) if ranks.rank and key in run.notes.data}
        run.notes.data = run.notes.data or fingerprint
        if changed := compare_flat(run.notes.data, fingerprint):
            raise InputError(
                f"The batches of {run.options.folder} have changed: {'; '.join(map(str, changed))}. "
                "They must be the same throughout a run. Put them back, or start another run. "
                "To validate, use a DataLoader by itself."
            )
        draw = batches.draw(run.options.seed, ranks.rank, run.notes.data_version > 1, self._kept)
        source = BatchSource(run.cursor, draw)
        return self.epochs.steps(source, batches) if self.epochs else self._freely(source)

    def _freely(self, source: BatchSource) -> Iterator[Any]:
        if not self.run.begun:
            self.run.begin()
        for batch in source.rest_of_epoch():
            self.unended += 1
            if self.unended > MOST_BATCHES_IN_A_STEP:
                raise InputError(NO_STEP)
            seeding.drop_cached_normal()  # with workers too
            yield batch

    def leave(self) -> None:
        if self.epochs:
            self.epochs.leave_early()
        elif self.unended > 1 and self.state.stepping:
            raise InputError(NO_STEP)
        elif self.unended:  # it was drawn, and not trained on
            self.run.cursor.peek = lambda: None
