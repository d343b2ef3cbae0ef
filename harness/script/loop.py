"""`ScriptLoop` follows a user's loop, and tells the core where each of its steps begins and ends.

A loop has one of two shapes. Over `run.epochs` and `run.batches`, a step ends when the next batch is asked for, and an
epoch's last step is held back until the code after the batches has run. Any other loop calls `run.end_step` itself.
"""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from harness.metrics import keys
from harness.run.core import RunCore
from harness.run.seam import MODEL_DIGEST
from harness.run.stop import Stop, obey
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import SLOW
from harness.runtime.seeding import Seeder
from harness.script import advice, logged_values, loop_state
from harness.script.batches import Request
from harness.script.call_site import CallSite
from harness.script.control import Directions
from harness.script.feed import FURTHER_LOADER, Feed
from harness.script.loop_state import LoopState
from harness.script.state_recorder import StateRecorder
from harness.script.step_marks import StepMarks

MOST_BATCHES_IN_A_STEP = 4096
NO_STEP = "Batches were drawn, and no step was ended. Loop over run.epochs, or call run.end_step after each update."


class ScriptLoop:
    """A ScriptLoop collects what a step logs, hands out its batches, and raises the core's stops as exceptions."""

    def __init__(self, core: RunCore, call_site: CallSite, directions: Directions) -> None:
        self._core = core
        self._call_site = call_site
        self._ends_script = directions.ends_script
        self._recorder = None if directions.watch is None else StateRecorder(**directions.watch)
        self.loop_state = LoopState(core.state)
        self._feed = Feed(core, self.loop_state)
        self._values: dict[str, Any] = {}  # what the step in progress has logged
        self._media: dict[str, Any] = {}  # its pictures, texts and histograms, which never decide where a step ends
        self._wants_save = False
        self._wanted_pause: Stop | None = None

        # These are for a loop over run.epochs.
        self._epoch_count: int | None = None
        self._batched_epoch: int | None = None  # the last epoch whose batches were asked for
        self._open_batches: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._in_step = False
        self._logged = False
        self._holds_step = False

        # These are for a loop that calls end_step.
        self._batches_in_step = 0
        self._last_step: int | None = None  # where its source says that it ends
        self._loop_has_read_step = False

    # Beginning

    def step(self) -> int:
        """Return the number of finished steps.

        In `while run.step < n`, this read is all that comes before a resumed loop's first step. So that first read also
        verifies the restored state and seeds the step. It changes no file, unless a rerun is to stop at this very step.
        """
        core = self._core
        is_ready = not core.prepared and core.notes.own_batches and core.state.not_yet_tracked() == [loop_state.NAME]
        if is_ready and not self._call_site.only_shows_step():
            self._loop_has_read_step = self._call_site.has_loop_nearby()
            self._prepare()
            core.seed_next_step()
            self._record(resumed=True)
            if core.step == core.options.stop_at:
                self.begin()
        return core.step + self._holds_step

    def _prepare(self) -> None:
        """Restore the loop's own state, and have the core verify all of it."""
        core = self._core
        if not core.state.objects:
            raise InputError("Nothing is tracked. Call run.track(model=model, optimizer=optimizer) first.")
        self.loop_state.look_over(self._call_site.variables())
        core.track(**{loop_state.NAME: self.loop_state})
        core.notes.own_batches = self._epoch_count is None
        core.prepare()
        at_epoch_start = self._epoch_count is not None and not core.cursor.offset
        core.faults += self.loop_state.untracked.lost(self.loop_state.saved_untracked or {}, at_epoch_start)
        self._marks = StepMarks(list(self.loop_state.modules().values()))

    def _take_over(self) -> None:
        """Begin the attempt for a loop that is under way already, so without seeding anything."""
        if not self._core.prepared:
            self._prepare()
        advice.announce(self._core)
        self._core.take_over()

    def begin(self, total: int | None = None) -> None:
        """Begin the attempt unless that has been done, and seed the next step."""
        core = self._core
        if not core.prepared:
            self._prepare()
        if not core.begun:
            advice.announce(core)
        stop = core.begin(total)
        if core.resumed and core.step == core.resumed.step:
            self._record(resumed=True)
        obey(stop)

    def see_update(self, optimizer: Any, *_: object) -> None:
        """Take note of a step of any optimizer in the process."""
        if self._core.prepared and not self._core.finished:
            self.loop_state.untracked.see_update(optimizer, self._core.step, self._call_site.variables)

    # Ending a step, in either shape of loop

    def log(self, values: dict[str, Any]) -> None:
        """Add values to the row of the step in progress, or else to that of the step before."""
        core = self._core
        if core.finished:
            core.amend(logged_values.by_key(values, False, self._media))
            core.add_media(self._take_media())
        elif self._epoch_count is not None:
            row = logged_values.by_key(values, self._in_step, self._media)
            self._values.update(row)
            if row or not values:
                self._logged = True
        else:
            media: dict[str, Any] = {}
            row = logged_values.by_key(values, True, media)
            is_between_steps = core.prepared and core.step > 0 and not (self._values or self.loop_state.stepping)
            if media:
                self._place_media(media, is_between_steps)
                if not row:
                    return
            if is_between_steps and all(map(keys.is_evaluation, row)):
                if not core.begun:
                    self._take_over()
                core.amend(row)
            else:
                self._values.update(row)

    def _place_media(self, media: dict[str, Any], is_between_steps: bool) -> None:
        """Give media to the step in progress, or to the one before, in a loop that calls `end_step`.

        The one before gets an evaluation's, as it gets its numbers. It also gets all that is logged below `end_step`,
        since a resume does not come back there.
        """
        core = self._core
        is_below_end_step = self._is_between_steps()
        for key, item in media.items():
            if is_below_end_step or (is_between_steps and keys.is_evaluation(key)):
                if not core.begun:
                    self._take_over()
                core.add_media({key: item})
            else:
                self._media[key] = item

    def _take_media(self) -> dict[str, Any]:
        media = self._media
        self._media = {}
        return media

    def _take_values(self) -> dict[str, Any]:
        values = self._values
        self._values = {}
        return values

    def _end_step(self, row: dict[str, Any], last: bool = False, mid_update: bool = False) -> None:
        core = self._core
        self._feed.note_positions(core.cursor.ends_epoch and self._epoch_count is not None)
        if core.resumed and core.resumed.notes.changed_after_loop and core.step == core.resumed.step:
            core.mark_seam_broken("the code after the loop had changed the model before its last step was saved")
            core.notes.changed_after_loop = False
        if core.saved_step == core.step and core.options.ranks.leads:  # so this step is the first that a resume repeats
            digest = self._marks.model_digest()
            row = row if digest is None else {**row, MODEL_DIGEST: digest}
        media = self._take_media() if self._media else None
        stop = core.end_step(row, media=media, last=last, mid_update=mid_update, save=self._wants_save)
        self._after_boundary(stop, last)

    def _after_boundary(self, stop: Stop | None, last: bool) -> None:
        """Do what had to wait for a moment at which the state is whole."""
        if stop:
            self._record()
            obey(stop)
        pause = self._wanted_pause
        self._wants_save = False
        self._wanted_pause = None
        if pause and not last:
            obey(self._core.stop(pause))
            self._core.seed_next_step()
        self._record()

    def _record(self, resumed: bool = False) -> None:
        """Show the state to the drill's recorder, if this run is being drilled."""
        if self._recorder and not self._core.overlapping:
            self._recorder.of_script(self._core, self._call_site, self.loop_state.untracked.replaced(), resumed)

    def _is_between_steps(self) -> bool:
        is_idle = not (self._values or self.loop_state.stepping or self._batches_in_step)
        if not (self._core.begun and self._epoch_count is None and is_idle):
            return False
        return self._call_site.follows_end_step() or self._call_site.is_outside_loops()

    def save(self) -> None:
        """Save now if the loop is between two steps, and else as soon as it is."""
        if self._is_between_steps():
            self._core.save()
        else:
            self._wants_save = True

    def pause(self, stop: Stop) -> None:
        """Save and leave the loop, now if it is between two steps, and else as soon as it is."""
        if self._core.finished or self._core.overlapping:
            return
        if self._is_between_steps():
            obey(self._core.stop(stop, with_overlap=False))
        self._wanted_pause = stop
        if self._core.begun and self._epoch_count is not None and self._call_site.is_outside_loops():
            self.leave()  # the loop has been left by `break`, so no further boundary will come

    # Batches

    def iterate(self, request: Request) -> Iterator[Any]:
        """Return the iterator for one `for` over `run.batches`."""
        if request.name is not None:
            in_epoch = self._epoch_count is not None and self._core.begun
            self._feed.side(request.name).start(self._core.cursor.epoch if in_epoch else None, request.endless)
        elif self._epoch_count is not None:
            steps = self._steps(request)
            self._open_batches = weakref.ref(steps)
            return steps
        return self._free_batches(request)

    def _is_only_looking(self) -> bool:
        if self._core.begun or self._epoch_count is not None:
            return False
        return self._call_site.is_outside_loops()

    def _free_batches(self, request: Request) -> Iterator[Any]:
        """Yield batches that end no step. Above the loop they are only a look at the data, and count for nothing."""
        core = self._core
        looked_at = 0
        if self._is_only_looking():
            for batch in self._feed.first_epoch(request):
                yield batch
                looked_at += 1
                if not self._is_only_looking():
                    break
            else:
                return
        if self._epoch_count is not None and request.name is None:
            yield from self.iterate(request)
            return
        if not core.prepared:
            self.begin()
        elif not core.begun:
            self._take_over()
        if request.name is not None:
            batches = self._feed.side_batches(request, request.name)
        else:
            if self._recorder and (request.endless or self._call_site.is_in_for_header()):
                self._feed.epoch_batches = self._recorder.epoch_batches  # a bare `next` might not expect the end
            source = self._feed.main(request)
            batches = iter(source) if request.endless else source.rest_of_epoch()
        # A new run goes on after what this same iterator has shown, as it would with a plain loader.
        for batch in itertools.islice(batches, 0 if core.resumed else looked_at, None):
            if self._epoch_count is None:
                self._batches_in_step += 1
                if self._batches_in_step > MOST_BATCHES_IN_A_STEP:
                    raise InputError(NO_STEP)
                self._feed.see_batch(batch)
            seeding.drop_cached_normal()  # so that it does not matter whether a worker made the batch
            yield batch

    # A loop that calls end_step

    def end_step(self, values: dict[str, Any]) -> None:
        """End a step of a loop that counts its own."""
        core = self._core
        if self._epoch_count is not None:
            raise InputError("Each batch of run.batches is a step already. Use run.log here, not run.end_step.")
        if not core.prepared:
            advice.require_new(core.resumed)
            self._wants_save = True  # the state before this step could not be saved
        if not core.begun:
            self._take_over()
        if self._feed.has_drawn and not self._batches_in_step:
            self._feed.warn_of_kept_batches(
                f"Step {core.step + 1} drew no batch from run.batches, as earlier steps did."
            )
        self._batches_in_step = 0
        if self._last_step is None or 0 < self._last_step <= core.step:
            self._last_step = self._call_site.last_step() or 0
        # The last step is saved before the code after the loop can change anything.
        is_last = core.step + 1 == self._last_step
        self._wants_save |= is_last
        row = {**self.loop_state.end_step(), **self._take_values(), **logged_values.by_key(values, True, self._media)}
        self._end_step(row, last=is_last and core.overlapping)
        self._marks.mark()

    # A loop over run.epochs

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the numbers of the epochs that are left, and finish the run after the last."""
        core = self._core
        if core.begun:
            raise InputError("A run has one loop over run.epochs. Choose a phase inside it, by the epoch.")
        self._epoch_count = count
        core.notes.own_batches = False
        if self._recorder and count > 1:
            self._feed.epoch_batches = self._recorder.epoch_batches
        self.begin()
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
                    self._marks.mark()
                    raise
                self._close_batches()
                if self._batched_epoch != epoch:
                    raise InputError(f"Epoch {epoch} took no batch from run.batches. Use that for the DataLoader.")
                core.cursor.ends_epoch = True
                self._end_held_step(last=epoch + 1 == count)
        seeder.reseed(core.cursor.epoch)
        self.finish()

    def _steps(self, request: Request) -> Generator[Any, None, None]:
        """Yield the rest of the epoch's batches, each of which is one step."""
        core = self._core
        self._begin_epoch(request)
        trains = False
        for count, batch in enumerate(self._feed.main(request).rest_of_epoch(), 1):
            lr = self.loop_state.lr()
            if lr is not None:
                self._values[keys.LR] = lr
            self._feed.see_batch(batch)
            self._in_step = True
            self._logged = False
            try:
                yield batch
            except GeneratorExit:  # a `break`. If the step got as far as an update or a log, it took place
                self._holds_step = self._logged or bool(self.loop_state.stepping)
                if not self._holds_step:
                    core.cursor.clear_step()
                    self._values.pop(keys.LR, None)
                    self._media.clear()
                raise
            finally:
                self._in_step = False
            trains = trains or self._logged or bool(self.loop_state.stepping)
            if core.cursor.ends_epoch:
                if count > 1 and not trains and self._feed.is_cached:
                    self._feed.warn_of_kept_batches("The loop collects the batches of run.batches before it trains.")
                self._holds_step = True
                core.options.heartbeat.patience = SLOW  # validation follows
            else:
                self.loop_state.end_step()
                self._end_step(self._take_values(), mid_update=self.loop_state.accumulating)

    def _begin_epoch(self, request: Request) -> None:
        core = self._core
        cursor = core.cursor
        assert self._epoch_count is not None
        if request.endless:
            raise InputError(f"With an endless loader, an epoch would never end. Drop endless=True. {FURTHER_LOADER}")
        if self._batched_epoch == cursor.epoch or cursor.epoch >= self._epoch_count:
            raise InputError(
                "Go through run.batches once in each of run.epochs. To validate, use a DataLoader. " + FURTHER_LOADER
            )
        is_first = self._batched_epoch is None
        self._batched_epoch = cursor.epoch
        self._feed.find_zipped_sides()
        length = self._feed.epoch_length(request)
        if is_first and length is not None:
            done = cursor.offset // request.source.batch_offset
            core.expect(core.step - done + (self._epoch_count - cursor.epoch) * length)
        if is_first and core.resumed and (cursor.offset or core.notes.epoch_begun):
            self._undo_start_of_epoch()
        elif core.step > core.origin.step and core.options.ranks.on_rank0(lambda: bool(self._values)):
            self._log_start_of_epoch()
        if core.step > core.origin.step:
            core.add_media(self._take_media())
        core.options.heartbeat.patience = 0
        self.begin()

    def _undo_start_of_epoch(self) -> None:
        """Restore the tracked objects again, since the code above the batches has now run twice in this epoch."""
        core = self._core
        self._values.clear()
        self._media.clear()
        core.state.restore_all(core.state.objects)
        if core.cursor.offset and self.loop_state.accumulating:
            console.warn(
                "The run resumes with gradients half accumulated. That is exact if the loop counts its batches "
                "by run.step, and not if by enumerate, which starts again at 0."
            )

    def _log_start_of_epoch(self) -> None:
        """Add what was logged above the batches to the step before, and save that step if it is now the best."""
        core = self._core
        core.amend(self._take_values())
        core.add_media(self._take_media())  # before the save, after which a resume would not log them again
        is_best = core.options.checkpoint.keep_best and core.best.best and core.best.best["step"] == core.step
        if core.options.ranks.on_rank0(lambda: is_best):
            core.notes.epoch_begun = True
            core.save()

    def _close_batches(self) -> None:
        """Count a step that was left by `break`, even if the script still holds the iterator."""
        unfinished = self._open_batches()
        if unfinished:
            unfinished.close()

    def _end_held_step(self, last: bool) -> None:
        if self._holds_step:
            self._holds_step = False
            self.loop_state.end_step()
            self._end_step(self._take_values(), last)
        else:
            self._core.amend(self._take_values())
            self._core.add_media(self._take_media())
            self._feed.note_positions(ends_epoch=True)
            self._after_boundary(self._core.between_steps(last=last, save=self._wants_save), last)

    # The end

    def leave(self) -> None:
        """Finish a run whose with-block is being left without an error, or pause it if that has been asked for."""
        core = self._core
        if core.finished or not (core.begun or self._loop_has_read_step):
            return
        if not core.begun:
            self._take_over()
        if self._batches_in_step > 1 and self.loop_state.stepping:
            raise InputError(NO_STEP)
        if self._batches_in_step:  # a batch was drawn and not trained on, so the next one is not that which follows it
            core.cursor.peek = lambda: None
        self._close_batches()
        if core.saved_step != self.step() and self._marks.tensors_changed():
            core.notes.changed_after_loop = True
            advice.warn_of_changed_model(self.step())
        modes = self._marks.put_back_modes()
        pause = None if core.overlapping else self._wanted_pause
        try:
            if self._epoch_count is not None:
                core.notes.left_early = None if pause else self._epoch_count
                self._end_held_step(last=True)
            if pause:
                obey(core.stop(pause, with_overlap=False))
            self.finish()
        finally:
            self._marks.set_modes(modes)

    def finish(self) -> None:
        """Save the last step. Raise if a signal came meanwhile, or if this run is only a rerun."""
        core = self._core
        if core.finished or not core.begun:
            return
        stop = core.finish()
        if core.finished:
            core.amend(self._take_values())
            core.add_media(self._take_media())
        obey(stop)
        if self._ends_script:  # the code after the loop must not take a scratch model for the trained one
            obey(Stop(cause="the end"))
