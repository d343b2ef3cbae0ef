"""`run.epochs` and `run.batches`: nested loops as people write them, over `Run.end_step`."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from harness.data.batches import BatchSource
from harness.metrics import keys
from harness.run import script
from harness.run.loop_state import LoopState
from harness.run.script_batches import Batches
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import SLOW
from harness.runtime.seeding import Seeder

if TYPE_CHECKING:
    from harness.run.run import Run

_ONCE = "Go through run.batches once in each of run.epochs. To validate, use a DataLoader."


class EpochLoop:
    """A step ends when the loop asks for the next batch. An epoch's last ends after the code that closes the epoch."""

    def __init__(self, run: "Run", loop_state: LoopState, count: int) -> None:
        self.run, self._loop_state, self._count = run, loop_state, count
        self.holds_step = False  # it is complete, and waits for the epoch's end
        self._in_step = self._logged = self._ending = False
        self._values: dict[str, Any] = {}
        self._batched: int | None = None  # the last epoch whose batches were asked for
        self._iterator: Callable[[], Generator[Any, None, None] | None] = lambda: None

    def __iter__(self) -> Iterator[int]:
        run = self.run
        run.begin()
        seeder = Seeder(run.options.seed, "epoch", run.options.ranks.rank, devices=run.seed_devices)
        if run.notes.left_early is not None and self._count <= run.notes.left_early:
            console.say(f"The script left its loop at step {run.step}. Ask for more epochs to go on.")
        else:
            run.notes.left_early = None
            while (epoch := run.epoch) < self._count:
                seeder.reseed(epoch)
                yield epoch
                self._close_batches()
                if self._batched != epoch:
                    raise InputError(f"Epoch {epoch} took no batch from run.batches. Use that for the DataLoader.")
                run.cursor.ends_epoch = True
                self._end_held_step(last=epoch + 1 == self._count)
        seeder.reseed(run.epoch)
        run.finish()

    def leave_early(self) -> None:
        self._close_batches()
        self.run.notes.left_early = self._count
        self._end_held_step(last=True)

    def _close_batches(self) -> None:
        """Count a step that was left by `break`, even if the script still holds the iterator."""
        if unfinished := self._iterator():
            unfinished.close()

    def _end_held_step(self, last: bool) -> None:
        run = self.run
        run.total = run.step if last else None
        if self.holds_step:
            self._end_step()
        else:
            run.amend(self._take_values())
            run.between_steps()

    def _end_step(self) -> None:
        self.holds_step, self._ending = False, True
        self.run.end_step()

    def row_of_step(self) -> dict[str, Any]:
        if not self._ending:
            raise InputError("Each batch of run.batches is a step already. Use run.log here, not run.end_step.")
        self._ending = False
        self._loop_state.end_step()
        return self._take_values()

    def _take_values(self) -> dict[str, Any]:
        values, self._values = self._values, {}
        return values

    def log(self, values: dict[str, Any]) -> None:
        self._values.update(script.named(values, self._in_step))
        self._logged = True

    def steps(self, source: BatchSource, batches: Batches) -> Iterator[Any]:
        iterator = self._steps(source, batches)
        self._iterator = weakref.ref(iterator)
        return iterator

    def _steps(self, source: BatchSource, batches: Batches) -> Generator[Any, None, None]:
        self._begin_epoch(batches)
        cursor = self.run.cursor
        for batch in source.rest_of_epoch():
            if (lr := self._loop_state.lr()) is not None:
                self._values[keys.LR] = lr
            self._in_step, self._logged = True, False
            try:
                yield batch
            except GeneratorExit:  # a break. If the step got as far as an update or a log, it took place
                self.holds_step = self._logged or bool(self._loop_state.stepping)
                if not self.holds_step:
                    cursor.put_back()
                    self._values.pop(keys.LR, None)
                raise
            finally:
                self._in_step = False
            if cursor.ends_epoch:
                self.holds_step = True
                self.run.options.heartbeat.patience = SLOW  # validation follows
            else:
                self._end_step()

    def _begin_epoch(self, batches: Batches) -> None:
        run, first = self.run, self._batched is None
        if self._batched == run.epoch or run.epoch >= self._count:
            raise InputError(_ONCE)
        self._batched = run.epoch
        if first and (left := batches.steps_left(run.cursor.offset)) is not None:
            run.expect(run.step + left + (self._count - run.epoch - 1) * len(batches))
        if first and run.resumed and (run.cursor.offset or run.notes.epoch_begun):
            self._undo_start_of_epoch()
        elif run.step > run.origin.step and run.options.ranks.on_rank0(lambda: bool(self._values)):
            self._log_start_of_epoch()
        run.options.heartbeat.patience = 0
        run.begin()

    def _undo_start_of_epoch(self) -> None:
        """The code above the batches has now run twice in this epoch, and must count once."""
        self._values.clear()
        if any(self.run.options.ranks.gather(self.run.state.verify())):
            self.run.state.restore_all(self.run.state.objects)
        if self.run.cursor.offset and self._loop_state.accumulating:
            console.warn(
                "The run resumes with gradients half accumulated. That is exact if the loop counts its batches "
                "by run.step, and not if by enumerate, which starts again at 0."
            )

    def _log_start_of_epoch(self) -> None:
        run = self.run
        run.amend(self._take_values())
        is_best = run.options.checkpoint.keep_best and run.best.best and run.best.best["step"] == run.step
        if run.options.ranks.on_rank0(lambda: is_best):
            run.notes.epoch_begun = True
            run.save()
