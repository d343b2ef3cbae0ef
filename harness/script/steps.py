"""`Steps` begins a script's attempt and ends each of its steps, whichever shape its loop has."""

from typing import Any

from harness.run.core import RunCore
from harness.run.seam import MODEL_DIGEST
from harness.run.stop import Stop, obey
from harness.runtime.errors import InputError
from harness.script import advice, loop_state
from harness.script.call_site import CallSite
from harness.script.control import Directions
from harness.script.feed import Feed
from harness.script.loop_state import LoopState
from harness.script.state_recorder import StateRecorder
from harness.script.step_marks import StepMarks


class Steps:
    """Steps holds what the step in progress has logged and asked for, and gives it to the core when the step ends."""

    def __init__(self, core: RunCore, call_site: CallSite, directions: Directions) -> None:
        self._core = core
        self._call_site = call_site
        self._ends_script = directions.ends_script
        self.recorder = None if directions.watch is None else StateRecorder(**directions.watch)
        self.loop_state = LoopState(core.state)
        self.feed = Feed(core, self.loop_state)
        self.by_epochs = False  # whether the loop is over run.epochs
        self.values: dict[str, Any] = {}  # what the step in progress has logged
        self.media: dict[str, Any] = {}  # its pictures, texts and histograms, which never decide where a step ends
        self.wants_save = False
        self.wanted_pause: Stop | None = None

    def prepare(self) -> None:
        """Restore the loop's own state, and have the core verify all of it."""
        core = self._core
        if not core.state.objects:
            raise InputError("Nothing is tracked. Call run.track(model=model, optimizer=optimizer) first.")
        self.loop_state.look_over(self._call_site.variables())
        core.track(**{loop_state.NAME: self.loop_state})
        core.notes.own_batches = not self.by_epochs
        core.prepare()
        at_epoch_start = self.by_epochs and not core.cursor.offset
        core.faults += self.loop_state.untracked.lost(self.loop_state.saved_untracked or {}, at_epoch_start)
        self.marks = StepMarks(list(self.loop_state.modules().values()))

    def take_over(self) -> None:
        """Begin the attempt for a loop that is under way already, so without seeding anything."""
        if not self._core.prepared:
            self.prepare()
        advice.announce(self._core)
        self._core.take_over()

    def begin(self, total: int | None = None) -> None:
        """Begin the attempt unless that has been done, and seed the next step."""
        core = self._core
        if not core.prepared:
            self.prepare()
        if not core.begun:
            advice.announce(core)
        stop = core.begin(total)
        if core.resumed and core.step == core.resumed.step:
            self.record(resumed=True)
        obey(stop)

    def take_media(self) -> dict[str, Any]:
        """Return the media that have been logged, and forget them."""
        media = self.media
        self.media = {}
        return media

    def take_values(self) -> dict[str, Any]:
        """Return the values that have been logged, and forget them."""
        values = self.values
        self.values = {}
        return values

    def add_to_last_step(self) -> None:
        """Give what has been logged since the last step ended to that step."""
        self._core.amend(self.take_values())
        self._core.add_media(self.take_media())

    def end(self, row: dict[str, Any], last: bool = False, mid_update: bool = False) -> None:
        """End the step in progress with this row, and raise the stop if the core returns one."""
        core = self._core
        self.feed.note_positions(core.cursor.ends_epoch and self.by_epochs)
        if core.resumed and core.resumed.notes.changed_after_loop and core.step == core.resumed.step:
            core.mark_seam_broken("the code after the loop had changed the model before its last step was saved")
            core.notes.changed_after_loop = False
        if core.saved_step == core.step and core.options.ranks.leads:  # so this step is the first that a resume repeats
            digest = self.marks.model_digest()
            row = row if digest is None else {**row, MODEL_DIGEST: digest}
        media = self.take_media() if self.media else None
        stop = core.end_step(row, media=media, last=last, mid_update=mid_update, save=self.wants_save)
        self._after_boundary(stop, last)

    def end_epoch(self, last: bool) -> None:
        """End an epoch whose last step has been ended already."""
        self.add_to_last_step()
        self.feed.note_positions(ends_epoch=True)
        self._after_boundary(self._core.between_steps(last=last, save=self.wants_save), last)

    def _after_boundary(self, stop: Stop | None, last: bool) -> None:
        """Do what had to wait for a moment at which the state is whole."""
        if stop:
            self.record()
            obey(stop)
        pause = self.wanted_pause
        self.wants_save = False
        self.wanted_pause = None
        if pause and not last:
            obey(self._core.stop(pause))
            self._core.seed_next_step()
        self.record()

    def record(self, resumed: bool = False) -> None:
        """Show the state to the drill's recorder, if this run is being drilled."""
        if self.recorder and not self._core.overlapping:
            self.recorder.of_script(self._core, self._call_site, self.loop_state.untracked.replaced(), resumed)

    def finish(self) -> None:
        """Save the last step. Raise if a signal came meanwhile, or if this run is only a rerun."""
        core = self._core
        if core.finished or not core.begun:
            return
        stop = core.finish()
        if core.finished:
            self.add_to_last_step()
        obey(stop)
        if self._ends_script:  # the code after the loop must not take a scratch model for the trained one
            obey(Stop(cause="the end"))
