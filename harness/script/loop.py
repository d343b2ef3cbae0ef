"""`ScriptLoop` works out what a script's call means from where in its loop the call is made.

A loop has one of two shapes. `EpochLoop` ends the steps of one over `run.epochs`, and any other calls `run.end_step`
itself. Either way, `Steps` gives the step to the core.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from harness.metrics import keys
from harness.run.core import RunCore
from harness.run.stop import Stop, obey
from harness.runtime import seeding
from harness.runtime.errors import InputError
from harness.script import advice, logged_values, loop_state
from harness.script.batches import Request
from harness.script.call_site import CallSite
from harness.script.control import Directions
from harness.script.epoch_loop import EpochLoop
from harness.script.steps import Steps

MOST_BATCHES_IN_A_STEP = 4096
NO_STEP = "Batches were drawn, and no step was ended. Loop over run.epochs, or call run.end_step after each update."


class ScriptLoop:
    """A ScriptLoop assigns each log, save, pause and batch of a script to its step."""

    def __init__(self, core: RunCore, call_site: CallSite, directions: Directions) -> None:
        self._core = core
        self._call_site = call_site
        self._steps = Steps(core, call_site, directions)
        self._feed = self._steps.feed
        self.loop_state = self._steps.loop_state
        self._epoch_loop: EpochLoop | None = None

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
            self._steps.prepare()
            core.seed_next_step()
            self._steps.record(resumed=True)
            if core.step == core.options.stop_at:
                self.begin()
        return core.step + bool(self._epoch_loop and self._epoch_loop.holds_step)

    def see_update(self, optimizer: Any, *_: object) -> None:
        """Take note of a step of any optimizer in the process."""
        if self._core.prepared and not self._core.finished:
            self.loop_state.untracked.see_update(optimizer, self._core.step, self._call_site.variables)

    def begin(self, total: int | None = None) -> None:
        """Begin the attempt unless that has been done, and seed the next step."""
        self._steps.begin(total)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the numbers of the epochs that are left. From the first of them on, an EpochLoop ends the steps."""
        if self._core.begun:
            raise InputError("A run has one loop over run.epochs. Choose a phase inside it, by the epoch.")
        self._epoch_loop = EpochLoop(self._core, self._steps, count)
        yield from self._epoch_loop.epochs()

    # Logging, saving and pausing

    def log(self, values: dict[str, Any]) -> None:
        """Add values to the row of the step in progress, or else to that of the step before."""
        core = self._core
        if core.finished:
            core.amend(logged_values.by_key(values, False, self._steps.media))
            core.add_media(self._steps.take_media())
        elif self._epoch_loop is not None:
            self._epoch_loop.log(values)
        else:
            media: dict[str, Any] = {}
            row = logged_values.by_key(values, True, media)
            is_between_steps = core.prepared and core.step > 0 and not (self._steps.values or self.loop_state.stepping)
            if media:
                self._place_media(media, is_between_steps)
                if not row:
                    return
            if is_between_steps and all(map(keys.is_evaluation, row)):
                if not core.begun:
                    self._steps.take_over()
                core.amend(row)
            else:
                self._steps.values.update(row)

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
                    self._steps.take_over()
                core.add_media({key: item})
            else:
                self._steps.media[key] = item

    def _is_between_steps(self) -> bool:
        is_idle = not (self._steps.values or self.loop_state.stepping or self._batches_in_step)
        if not (self._core.begun and self._epoch_loop is None and is_idle):
            return False
        return self._call_site.follows_end_step() or self._call_site.is_outside_loops()

    def save(self) -> None:
        """Save now if the loop is between two steps, and else as soon as it is."""
        if self._is_between_steps():
            self._core.save()
        else:
            self._steps.wants_save = True

    def pause(self, stop: Stop) -> None:
        """Save and leave the loop, now if it is between two steps, and else as soon as it is."""
        if self._core.finished or self._core.overlapping:
            return
        if self._is_between_steps():
            obey(self._core.stop(stop, with_overlap=False))
        self._steps.wanted_pause = stop
        if self._core.begun and self._epoch_loop is not None and self._call_site.is_outside_loops():
            self.leave()  # the loop has been left by `break`, so no further boundary will come

    # Batches

    def iterate(self, request: Request) -> Iterator[Any]:
        """Return the iterator for one `for` over `run.batches`."""
        if request.name is not None:
            in_epoch = self._epoch_loop is not None and self._core.begun
            self._feed.side(request.name).start(self._core.cursor.epoch if in_epoch else None, request.endless)
        elif self._epoch_loop is not None:
            return self._epoch_loop.batches(request)
        return self._free_batches(request)

    def _is_only_looking(self) -> bool:
        if self._core.begun or self._epoch_loop is not None:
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
        if self._epoch_loop is not None and request.name is None:
            yield from self.iterate(request)
            return
        if not core.prepared:
            self.begin()
        elif not core.begun:
            self._steps.take_over()
        if request.name is not None:
            batches = self._feed.side_batches(request, request.name)
        else:
            if self._steps.recorder and (request.endless or self._call_site.is_in_for_header()):
                self._feed.epoch_batches = self._steps.recorder.epoch_batches  # a bare `next` might not expect the end
            source = self._feed.main(request)
            batches = iter(source) if request.endless else source.rest_of_epoch()
        # A new run goes on after what this same iterator has shown, as it would with a plain loader.
        for batch in itertools.islice(batches, 0 if core.resumed else looked_at, None):
            if self._epoch_loop is None:
                self._batches_in_step += 1
                if self._batches_in_step > MOST_BATCHES_IN_A_STEP:
                    raise InputError(NO_STEP)
                self._feed.see_batch(batch)
            seeding.drop_cached_normal()  # so that it does not matter whether a worker made the batch
            yield batch

    # Ending a step, and the loop

    def end_step(self, values: dict[str, Any]) -> None:
        """End a step of a loop that counts its own."""
        core = self._core
        if self._epoch_loop is not None:
            raise InputError("Each batch of run.batches is a step already. Use run.log here, not run.end_step.")
        if not core.prepared:
            advice.require_new(core.resumed)
            self._steps.wants_save = True  # the state before this step could not be saved
        if not core.begun:
            self._steps.take_over()
        if self._feed.has_drawn and not self._batches_in_step:
            self._feed.warn_of_kept_batches(
                f"Step {core.step + 1} drew no batch from run.batches, as earlier steps did."
            )
        self._batches_in_step = 0
        if self._last_step is None or 0 < self._last_step <= core.step:
            self._last_step = self._call_site.last_step() or 0
        # The last step is saved before the code after the loop can change anything.
        is_last = core.step + 1 == self._last_step
        self._steps.wants_save |= is_last
        row = {
            **self.loop_state.end_step(),
            **self._steps.take_values(),
            **logged_values.by_key(values, True, self._steps.media),
        }
        self._steps.end(row, last=is_last and core.overlapping)
        self._steps.marks.mark()

    def leave(self) -> None:
        """Finish a run whose with-block is being left without an error, or pause it if that has been asked for."""
        core = self._core
        if core.finished or not (core.begun or self._loop_has_read_step):
            return
        if not core.begun:
            self._steps.take_over()
        if self._batches_in_step > 1 and self.loop_state.stepping:
            raise InputError(NO_STEP)
        if self._batches_in_step:  # a batch was drawn and not trained on, so the next one is not that which follows it
            core.cursor.peek = lambda: None
        if self._epoch_loop is not None:
            self._epoch_loop.close_batches()
        if core.saved_step != self.step() and self._steps.marks.tensors_changed():
            core.notes.changed_after_loop = True
            advice.warn_of_changed_model(self.step())
        modes = self._steps.marks.put_back_modes()
        pause = None if core.overlapping else self._steps.wanted_pause
        try:
            if self._epoch_loop is not None:
                core.notes.left_early = None if pause else self._epoch_loop.count
                self._epoch_loop.end_held_step(last=True)
            if pause:
                obey(core.stop(pause, with_overlap=False))
            self._steps.finish()
        finally:
            self._steps.marks.set_modes(modes)
