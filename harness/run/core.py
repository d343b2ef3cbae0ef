"""`RunCore` is the part of a run that every loop shares. A host drives it through these calls, in this order:

    with RunCore(options) as core:      # find the checkpoint to go on from
        core.track(model=model)         # restore each object
        core.begin(total)               # verify the state, and take the run over
        for batch in batches:
            stop = core.end_step(row)   # log, save if that is due, and seed the next step
            if stop:
                raise stop.exception()
                                        # leaving the block saves the last step

The *host* is the loop that drives the core. The core never calls it: what the host has to act on is a return value.

An *attempt* is one process's work on a run, and a *seam* is the place where an attempt resumes. The *curve* is the rows
of metrics.jsonl. The *overlap* is the extra step after a clean stop, which the resume repeats and compares.
"""

import contextlib
import dataclasses
import functools
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.checkpoint import manifest, store, tree
from harness.checkpoint.checkpointer import with_remedy
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics import keys
from harness.metrics.best import BestTracker
from harness.record import recipe
from harness.record.ending import Ending, ending_of
from harness.run import hosts, overlap, takeover
from harness.run.attempt import Attempt
from harness.run.nan_probe import NanProbe
from harness.run.options import RunOptions
from harness.run.overlap import Outcome, Overlap
from harness.run.resuming import Resuming
from harness.run.saving import Saving
from harness.run.stop import Stop, obey
from harness.runtime import console, signals
from harness.runtime.errors import InputError, RunError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import FOREVER
from harness.runtime.seeding import Seeder

if TYPE_CHECKING:
    from harness.metrics.media import Media


class RunCore:
    """A RunCore counts a run's steps, and saves, restores, logs and stops it between them."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.step = 0  # the number of steps that are complete
        self.faults: list[str] = []  # what is known to be wrong with the restore; any of it breaks the seam
        self.prepared = False
        self.begun = False
        self.finished = False
        self.ending: Ending | None = None  # how the attempt ended, once the with-block is left
        self.total: int | None = None
        self._attempt: Attempt | None = None  # only rank 0 has one
        self._probe: NanProbe | None = None
        self._overlap: Overlap | None = None
        self._step_to_compare: int | None = None  # the last step of the overlap that this attempt repeats
        self._cleanup = contextlib.ExitStack()
        self._overlap_cleanup = contextlib.ExitStack()

    # Opening

    def __enter__(self) -> "RunCore":
        """Find the newest good checkpoint, and take the position and the notes from it."""
        options = self.options
        with contextlib.ExitStack() as cleanup:
            numerics = options.numerics
            cleanup.enter_context(devices.numerics(numerics.deterministic, numerics.threads, numerics.device))
            self._resuming = Resuming(options.folder, options.ranks)
            cleanup.callback(self._resuming.close)
            with options.heartbeat.extend_deadline():
                resumed = self._resuming.newest_checkpoint()
            if resumed:
                recipe.check(options.folder, options.settings, checkpoint=resumed)
            self._cleanup = cleanup.pop_all()
        self.resumed = resumed
        self.state = State(options.folder.checkpoints, resumed, options.ranks, self._resuming.obtain)
        if resumed:
            self.notes = dataclasses.replace(resumed.notes, scores={})
        else:
            self.notes = Notes(data_version=options.settings.get("run", {}).get("data_version", 2))
        self.notes.recipe = recipe.of(options.settings)
        self.best = BestTracker(options.monitor.metric, options.monitor.mode, self.notes.best, self.notes.since_best)
        self.start_from(Position(**resumed.origin) if resumed else Position())
        if resumed:
            self._move_to(Position(resumed.step, resumed.epoch, resumed.offset))
            rank = options.ranks.rank if options.host.is_users else 0
            next_batch = dict(enumerate(resumed.notes.next_batches)).get(rank)
            self.cursor.expected = tree.from_json(next_batch) if next_batch else None
        return self

    def start_from(self, origin: Position) -> None:
        """Let a new run begin at another position than step 0, as a fork does."""
        self.origin = origin
        self.cursor = Cursor(extend_deadline=functools.partial(self.options.heartbeat.extend_deadline, FOREVER))
        self._move_to(origin)

    def _move_to(self, position: Position) -> None:
        self.step = position.step
        self.cursor.epoch = position.epoch
        self.cursor.offset = position.offset

    @property
    def position(self) -> Position:
        """Return the step, and the place in the data."""
        return Position(self.step, self.cursor.epoch, self.cursor.offset)

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        self.state.restore_all(self.add(objects))

    def add(self, objects: dict[str, Any]) -> list[str]:
        """Track objects without restoring them yet. Return their names, in the order in which to restore them."""
        if self.prepared:
            raise InputError(f"{', '.join(objects)} is tracked too late. Track everything before the loop.")
        return self.state.add(objects)

    # Beginning

    def prepare(self) -> None:
        """Verify the restored state, and get ready for a step. No file is changed; `begin` calls this if need be."""
        options = self.options
        differing = [path for paths in options.ranks.gather(self.state.verify()) for path in paths]
        if differing:
            self.faults.append(f"the restored state differs at {console.some(dict.fromkeys(differing), 3)}")
        if options.ranks.shard_mirror and self.state.is_sharded():
            hosts.require_one_mirror(options.ranks)
        self.device = options.numerics.device or self.state.device()
        used = {self.device, *(parameter.device for _, parameter in self.state.named_parameters())}
        self.device_seeders = devices.seeders(used)
        self._seeder = Seeder(options.seed, "step", options.ranks.rank, devices=self.device_seeders)
        self._signals = self._cleanup.enter_context(signals.StopSignals())
        suspect = options.ranks.on_rank0(lambda: takeover.step_of_last_nan(options.folder, after=self.step))
        if suspect:
            compiled = bool(options.numerics.recorded.get("trainer.compile"))
            self._probe = NanProbe(self.state, options.ranks, suspect, compiled)
            self._cleanup.callback(self._probe.close)
        options.heartbeat.step = self.step
        options.heartbeat.begun = True
        self.prepared = True

    def take_over(self) -> None:
        """Roll the curve back to the checkpoint, and record the start of this attempt."""
        options = self.options
        if not self.prepared:
            self.prepare()

        def start_attempt() -> int | None:
            options.folder.require_ours()
            self._attempt = Attempt(options, self.device, self.position, self.total, self.resumed, self.faults)
            return self._attempt.step_to_compare

        try:
            self._step_to_compare = options.ranks.on_rank0(start_attempt)
        except OSError as problem:
            raise RunError(f"Cannot write to {options.folder}: {with_remedy(problem)}") from None
        self._saving = Saving(
            options, self.state, self.cursor, self.notes, self.best, self.origin, self.resumed, self._attempt
        )
        self.begun = True

    def begin(self, total: int | None = None) -> Stop | None:
        """Take the run over, save a new run's first state, and seed the first step. `total` is the run's length."""
        if self.begun:
            self.expect(total)
        else:
            self.total = total
            self.take_over()
            if not self.resumed:
                self.save()
        stop = None
        if self.step == self.options.stop_at and self.step != self.total and not self._overlap:
            # An attempt that resumes at the very step has the overlap of the one before it.
            stop = self.stop(Stop(), with_overlap=not self.resumed)
        self.seed_next_step()
        return stop

    def expect(self, total: int | None) -> None:
        """Record the run's length, for the progress bar and `status`, if `begin` did not know it."""
        if total and self._attempt and not self._overlap:
            self._attempt.expect(total)

    def seed_next_step(self) -> None:
        """Seed the global generators for the step that comes next."""
        self._seeder.reseed(self.step + 1)

    # Stepping

    def end_step(
        self,
        values: dict[str, Any],
        *,
        media: Mapping[str, "Media"] | None = None,
        last: bool = False,
        mid_update: bool = False,
        save: bool = False,
    ) -> Stop | None:
        """Count a step and log its values and media, then go on as `between_steps` does."""
        if self._probe and not self._overlap:
            self._probe.after_step(self.step + 1, values, self.cursor)
        self.step += 1
        self.cursor.offset += self.cursor.used
        last = last or self.step == self.total
        row = {"step": self.step, "epoch": self.cursor.epoch, "attempt": self._saving.attempt_number, **values}
        if self._overlap:
            self._overlap.add(row)
            if last or len(self._overlap.rows) >= self.options.checkpoint.overlap:
                return self.end_overlap()
            return self.between_steps()

        evaluation = {key: value for key, value in values.items() if keys.is_evaluation(key)}
        self.notes.scores = evaluation
        if evaluation:
            self.best.see(self.step, evaluation)
        while self.cursor.faults:
            self.mark_seam_broken(self.cursor.faults.pop())
        repeats_overlap = self.step == self._step_to_compare
        outcome = Outcome.of_step(self.state, self.cursor, self.options, self.resumed) if repeats_overlap else None
        if self._attempt:
            row.update(self._saving.checkpointer.take_timings())
            self._saving.guarded(self._attempt.add_row, row, self.cursor, evaluation, last, outcome)
        if media:
            self.add_media(media)
        stop = self.between_steps(last=last, mid_update=mid_update, save=save)
        if self._probe and self._probe.step == self.step and not (stop or self._overlap):
            self._acquit(self._probe)
        return stop

    def between_steps(self, *, last: bool = False, mid_update: bool = False, save: bool = False) -> Stop | None:
        """End the epoch if it is over, save if that is due, stop if asked, and seed the next step.

        This is the one place where the state is whole. `mid_update` says that gradients are half accumulated, so
        that a save or a stop had better wait a little. `save` asks for a checkpoint in any case.
        """
        cursor = self.cursor
        heartbeat = self.options.heartbeat
        if cursor.ends_epoch:
            if self._attempt and not self._overlap:
                self._saving.guarded(self._attempt.end_epoch, cursor.epoch)
            cursor.start_next_epoch()
        cursor.clear_step()
        self.notes.epoch_begun = False
        heartbeat.beats += 1
        stop = None
        if not self._overlap:
            heartbeat.step = self.step
            if last:  # a signal is too late to stop this run
                self.save()
            else:
                stop = self._save_or_stop(mid_update, save)
        self.seed_next_step()
        return stop

    def _save_or_stop(self, mid_update: bool, save: bool) -> Stop | None:
        due, stop_signal = self._saving.decide(self.step, self._stop_signal(), mid_update)
        if due or save:
            self.save()
        if stop_signal or self.step == self.options.stop_at:
            return self.stop(Stop(stop_signal))
        return None

    def _stop_signal(self) -> int:
        """Return the stop signal that this process or its supervisor has received, or 0."""
        return self._signals.received or self.options.heartbeat.stopping.requested

    def amend(self, values: dict[str, Any]) -> None:
        """Add values to the row of the step that has ended.

        Until the run is finished, an evaluation among them also counts for the best score and the kept checkpoints.
        During the overlap they are only held back.
        """
        if self._overlap:
            self._overlap.late_values.update(values)
            return
        evaluation = {key: value for key, value in values.items() if keys.is_evaluation(key)}
        if evaluation and not self.finished:
            self.notes.scores = {**self.notes.scores, **evaluation}
            self.best.see(self.step, self.notes.scores)
            self._saving.add_late_scores(self.step)
        if values and self._attempt:
            self._saving.guarded(self._attempt.amend, self.step, values)

    def add_media(self, media: Mapping[str, "Media"]) -> None:
        """Log pictures, texts and histograms for the step that has ended, unless that is an overlap's extra step."""
        is_past_the_curve = self._overlap and self._overlap.rows
        if media and self._attempt and not is_past_the_curve:
            self._saving.guarded(self._attempt.add_media, self.step, media)

    def mark_seam_broken(self, fault: str) -> None:
        """Break this attempt's seam, for a fault that has come to light since the restore."""
        if not self.begun:
            self.faults.append(fault)
        elif self._attempt:
            self._attempt.mark_seam_broken(fault)
        else:
            console.error(f"On rank {self.options.ranks.rank}, {fault}.")

    @property
    def probing(self) -> bool:
        """Return whether the steps that led to a NaN are running again, with hooks that look for its source."""
        return self._probe is not None

    def _acquit(self, probe: NanProbe) -> None:
        """Go on after a NaN that has not come back. The save checks the buffers and the optimizer's state too."""
        self.save()
        self.flush()
        probe.close()
        self._probe = None
        if self._attempt:
            self._attempt.note_passing_fault(probe.step)

    # Saving and stopping

    @property
    def overlapping(self) -> bool:
        """Return whether the run has been stopped, and the steps that are running are only its overlap."""
        return self._overlap is not None

    @property
    def saved_step(self) -> int | None:
        """Return the step that this attempt last began to save, or else the one that it resumed from."""
        return self._saving.latest_step

    @property
    def save_seconds(self) -> float:
        """Return the longest time that a save has taken in this attempt."""
        return self._saving.checkpointer.longest

    def save(self) -> None:
        """Copy the state of the step that has ended, and write it in the background. Call it only between steps.

        This does nothing if the step is saved already, or during the overlap.
        """
        if not self._overlap:
            self._saving.save(self.step)
            self._resuming.clear_if_replaced()

    def flush(self) -> None:
        """Wait until the rows, and any checkpoint that is being written, are in their files."""
        self._saving.flush()

    def stop(self, stop: Stop, with_overlap: bool = True) -> Stop | None:
        """Save the step that has ended. Then return the stop, or start the overlap and return None.

        After None the host goes on, and a later `end_step` returns the stop. Call this only between steps.
        """
        if self._overlap:
            return None
        self._commit()
        steps = self.options.checkpoint.overlap
        if not (with_overlap and steps) or (stop.signal == signal.SIGINT and signals.in_notebook()):
            console.say(stop.message(self.step, self.options.host.how_to_continue))
            return stop
        if self.options.host.is_users:  # its objects go back to this checkpoint afterwards
            self._resuming.share(self.step)
        # The end goes on record first, so that whatever happens to the extra steps costs only the proof.
        if self._attempt:
            self._attempt.record_end(ending_of(stop.exception()), self.step, self.best.best)
        console.say(f"Saved. Running {console.count(steps, 'extra step')}, for the resume to repeat and compare.")
        self._overlap = Overlap(stop, self.position)
        self.options.heartbeat.stopping.obeyed = stop.signal
        self.options.heartbeat.stopping.overlapping = True
        self._overlap_cleanup.enter_context(self._overlap.interruptible())
        return None

    def pause(self, cause: str = "trainer.stop_at") -> None:
        """Save the step that has ended, and leave the loop at once by an exception, with no overlap."""
        obey(self.stop(Stop(cause=cause), with_overlap=False))

    def end_overlap(self, error: BaseException | None = None) -> Stop:
        """Record what the extra steps gave, unless `error` broke them off, and go back to the saved step."""
        assert self._overlap
        options = self.options
        extra = self._overlap
        if error is None:
            outcome = Outcome.of_step(self.state, self.cursor, options)
            self._overlap_cleanup.close()
            if self._attempt:
                self._attempt.record_overlap(extra, outcome)
        else:
            self._overlap_cleanup.close()
            overlap.warn_of_lost_proof(error)
        self._overlap = None
        self._move_to(extra.saved)
        if options.host.is_users and not ending_of(error).fault:
            self.state.roll_back_to(manifest.read(store.path_of(options.folder.checkpoints, self.step)))
        console.say(extra.stop.message(self.step, options.host.how_to_continue))
        later_signal = error.number if isinstance(error, signals.Stopped) else self._stop_signal()
        return dataclasses.replace(extra.stop, signal=extra.stop.signal or later_signal)

    def _commit(self) -> None:
        self._saving.commit(self.step)
        self._resuming.clear_if_replaced()
        if self._attempt:
            self._attempt.wind_up()

    def finish(self) -> Stop | None:
        """Save the last step, and give the signals back. Return a stop if a signal came too late to be obeyed."""
        if self.finished or not self.begun:
            return None
        if self._overlap and self._overlap.rows:  # the state is past the saved step, so the stop stands
            return self.end_overlap(RunError("the loop ended before the last of them"))
        if self._overlap:  # the step that was saved has turned out to be the last
            late_values = self._overlap.late_values
            self._overlap_cleanup.close()
            self._overlap = None
            self.options.heartbeat.stopping.overlapping = False
            self.amend(late_values)
        self._commit()
        self._saving.write_late_scores(self.step)
        if self._attempt and self.cursor.offset:
            self._attempt.end_epoch(self.cursor.epoch)
        self._signals.__exit__()
        self.finished = True
        return Stop(self._signals.received) if self._signals.received else None

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Finish the run, or record why the attempt ended. An error in the overlap gives way to the stop."""
        with self._cleanup:
            try:
                if self._overlap and error is not None:
                    raise self.end_overlap(error).exception() from None
                if error is None:
                    self.finish()
            except BaseException as problem:
                error = problem
                raise
            finally:
                if self.begun:
                    self._saving.close(error, self._probe.step if self._probe else None)
                self.ending = ending_of(None if self.finished else error)
                if self._attempt:
                    self._attempt.close(self.ending, self.step, self.best.best)
