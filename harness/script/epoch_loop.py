"""`EpochLoop` finds the steps of a loop over `run.epochs` and `run.batches`.

A step ends when the next batch is asked for. An epoch's last step is held back until the code after the batches has
run, so that its checkpoint has what that code did.
"""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from harness.metrics import keys
from harness.run.core import RunCore
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import SLOW
from harness.runtime.seeding import Seeder
from harness.script import logged_values
from harness.script.batches import Request
from harness.script.feed import FURTHER_LOADER
from harness.script.steps import Steps


class EpochLoop:
    """An EpochLoop hands out `count` epochs and their batches, and ends one step for each batch."""

    def __init__(self, core: RunCore, steps: Steps, count: int) -> None:
        self._core = core
        self._steps = steps
        self._feed = steps.feed
        self._loop_state = steps.loop_state
        self.count = count
        self.holds_step = False  # whether a step has been trained, and waits to be ended
        self._batched_epoch: int | None = None  # the last epoch whose batches were asked for
        self._open_batches: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._in_step = False
        self._logged = False

    def epochs(self) -> Iterator[int]:
        """Yield the numbers of the epochs that are left, and finish the run after the last."""
        core = self._core
        count = self.count
        self._steps.by_epochs = True
        core.notes.own_batches = False
        if self._steps.recorder and count > 1:
            self._feed.epoch_batches = self._steps.recorder.epoch_batches
        self._steps.begin()
        seeder = Seeder(core.options.seed, "epoch", core.options.ranks.rank, devices=core.device_seeders)
        if core.notes.left_early is not None and count <= core.notes.left_early:
            console.say(f"The script left its loop at step {core.step}. Ask for more epochs to go on.")
        else:
            core.notes.left_early = None
            if core.resumed and core.cursor.epoch >= count:
                console.say("The run has finished already. Ask for more epochs, or name another folder for a new run.")
            while core.cursor.epoch < count:
                epoch = core.cursor.epoch
                seeder.reseed(epoch)
                try:
                    yield epoch
                except GeneratorExit:  # a `break`; the step is saved on leaving the with-block
                    self._steps.marks.mark()
                    raise
                self.close_batches()
                if self._batched_epoch != epoch:
                    raise InputError(f"Epoch {epoch} took no batch from run.batches. Use that for the DataLoader.")
                core.cursor.ends_epoch = True
                self.end_held_step(last=epoch + 1 == count)
        seeder.reseed(core.cursor.epoch)
        self._steps.finish()

    def batches(self, request: Request) -> Iterator[Any]:
        """Return the iterator for this epoch's `for` over `run.batches`."""
        batches = self._batches_as_steps(request)
        self._open_batches = weakref.ref(batches)
        return batches

    def _batches_as_steps(self, request: Request) -> Generator[Any, None, None]:
        """Yield the rest of the epoch's batches, each of which is one step."""
        core = self._core
        self._begin_epoch(request)
        trains = False
        for count, batch in enumerate(self._feed.main(request).rest_of_epoch(), 1):
            lr = self._loop_state.lr()
            if lr is not None:
                self._steps.values[keys.LR] = lr
            self._feed.see_batch(batch)
            self._in_step = True
            self._logged = False
            try:
                yield batch
            except GeneratorExit:  # a `break`. If the step got as far as an update or a log, it took place
                self.holds_step = self._logged or bool(self._loop_state.stepping)
                if not self.holds_step:
                    core.cursor.clear_step()
                    self._steps.values.pop(keys.LR, None)
                    self._steps.media.clear()
                raise
            finally:
                self._in_step = False
            trains = trains or self._logged or bool(self._loop_state.stepping)
            if core.cursor.ends_epoch:
                if count > 1 and not trains and self._feed.is_cached:
                    self._feed.warn_of_kept_batches("The loop collects the batches of run.batches before it trains.")
                self.holds_step = True
                core.options.heartbeat.patience = SLOW  # validation follows
            else:
                self._loop_state.end_step()
                self._steps.end(self._steps.take_values(), mid_update=self._loop_state.accumulating)

    def log(self, values: dict[str, Any]) -> None:
        """Collect values for the row of the step in progress, or of the one that is held back."""
        row = logged_values.by_key(values, self._in_step, self._steps.media)
        self._steps.values.update(row)
        if row or not values:
            self._logged = True

    def _begin_epoch(self, request: Request) -> None:
        core = self._core
        cursor = core.cursor
        if request.endless:
            raise InputError(f"With an endless loader, an epoch would never end. Drop endless=True. {FURTHER_LOADER}")
        if self._batched_epoch == cursor.epoch or cursor.epoch >= self.count:
            raise InputError(
                "Go through run.batches once in each of run.epochs. To validate, use a DataLoader. " + FURTHER_LOADER
            )
        is_first = self._batched_epoch is None
        self._batched_epoch = cursor.epoch
        self._feed.find_zipped_sides()
        length = self._feed.epoch_length(request)
        if is_first and length is not None:
            done = cursor.offset // request.source.batch_offset
            core.expect(core.step - done + (self.count - cursor.epoch) * length)
        if is_first and core.resumed and (cursor.offset or core.notes.epoch_begun):
            self._undo_start_of_epoch()
        elif core.step > core.origin.step and core.options.ranks.on_rank0(lambda: bool(self._steps.values)):
            self._log_start_of_epoch()
        if core.step > core.origin.step:
            core.add_media(self._steps.take_media())
        core.options.heartbeat.patience = 0
        self._steps.begin()

    def _undo_start_of_epoch(self) -> None:
        """Restore the tracked objects again, since the code above the batches has now run twice in this epoch."""
        core = self._core
        self._steps.values.clear()
        self._steps.media.clear()
        core.state.restore_all(core.state.objects)
        if core.cursor.offset and self._loop_state.accumulating:
            console.warn(
                "The run resumes with gradients half accumulated. That is exact if the loop counts its batches "
                "by run.step, and not if by enumerate, which starts again at 0."
            )

    def _log_start_of_epoch(self) -> None:
        """Add what was logged above the batches to the step before, and save that step if it is now the best."""
        core = self._core
        self._steps.add_to_last_step()  # before the save, after which a resume would not log them again
        is_best = core.options.checkpoint.keep_best and core.best.best and core.best.best["step"] == core.step
        if core.options.ranks.on_rank0(lambda: is_best):
            core.notes.epoch_begun = True
            core.save()

    def close_batches(self) -> None:
        """Count a step that was left by `break`, even if the script still holds the iterator."""
        unfinished = self._open_batches()
        if unfinished:
            unfinished.close()

    def end_held_step(self, last: bool) -> None:
        """End the step that was held back, or only the epoch if there is none."""
        if self.holds_step:
            self.holds_step = False
            self._loop_state.end_step()
            self._steps.end(self._steps.take_values(), last)
        else:
            self._steps.end_epoch(last)
