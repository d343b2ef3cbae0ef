"""One attempt at a run: restore, begin, and between any two steps record, save or stop."""

import contextlib
import dataclasses
import platform
from collections.abc import Callable
from typing import Any

import torch

from harness import __version__
from harness.checkpoint import store
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.checkpoint.state import State
from harness.checkpoint.writer import NonFinite
from harness.config import yaml_files
from harness.data.order import Position
from harness.metrics import rows as metrics
from harness.metrics.best import BestTracker
from harness.run import history, provenance, seam
from harness.run.ending import Paused, ending_of
from harness.run.options import RunOptions
from harness.run.recorder import Recorder
from harness.run.saver import Saver
from harness.runtime import console, devices, signals
from harness.runtime.errors import InputError, RunError


class Attempt:
    """Only rank 0 has a recorder, and decides. The other ranks follow it."""

    def __init__(self, options: RunOptions) -> None:
        self.options, self.state = options, State()
        self.stop_at: int | None = None
        self.after_step: Callable[[], object] | None = None
        self.restored = options.ranks.on_rank0(self._newest_checkpoint)
        self.notes: dict[str, Any] = dict(self.restored.notes) if self.restored else {}
        self.origin = Position(**self.restored.origin) if self.restored else Position()
        at = self.restored or self.origin
        self.step, self.epoch, self.offset = at.step, at.epoch, at.offset
        self.scores: dict[str, float] = {}  # those of the current step
        self.ranking = BestTracker(options.monitor, options.mode, self.notes.get("best"))
        self.recorder: Recorder | None = None
        self._saver: Saver | None = None
        self._seam: seam.SeamWatch | None = None
        self._signals = signals.StopSignals()
        self._half_way: int | None = None
        self._number = 0
        self._failure: RunError | None = None

    @property
    def begun(self) -> bool:
        return self._saver is not None

    def _newest_checkpoint(self) -> Manifest | None:
        folder = self.options.folder
        found = store.newest_good(folder.checkpoints, folder.set_aside)
        if found is None and (attempts := folder.history()):
            first = attempts[0].start_step
            if any(one.start_step > first or one.state in ("finished", "stopped") for one in attempts):
                raise RunError(f"The checkpoints of {folder} are gone. Put them back, or start a new run.")
            console.warn(f"{folder} has no checkpoint, so it starts again from step {first}.")
        return found

    def start_from(self, origin: Position) -> None:
        self.origin = origin
        self.step, self.epoch, self.offset = origin.step, origin.epoch, origin.offset

    def track(self, **objects: Any) -> None:
        """Make objects part of the state, and restore them if there is a checkpoint."""
        if self.begun:
            raise InputError(f"{', '.join(objects)} is tracked too late. Track everything before the loop.")
        self.restore(self.state.add(objects))

    def restore(self, names: list[str]) -> None:
        if self.restored:
            source = CheckpointReader.at(
                store.path_of(self.options.folder.checkpoints, self.restored.step), self.restored
            )
            for name in names:
                self.state.restore(name, source)

    def begin(self, device: torch.device, total: int | None = None) -> None:
        """Verify the restored state and take the run over. Until now, the curve was left as it was."""
        options, differing = self.options, []
        if self.restored:
            kinds = self.restored.kinds
            if lost := [name for name in kinds if name not in self.state.kinds and kinds[name] != "scaler"]:
                raise InputError(f"The checkpoint holds {console.some(lost)} too. Track the same as before.")
            differing = self.state.differences(self.restored)
        else:
            self.state.capture()  # what cannot be saved is better found now
        self._signals.__enter__()
        options.heartbeat.step, options.heartbeat.begun = self.step, True
        self._saver = Saver(options, self.ranking, self.restored, self.state.buffers())
        try:
            options.ranks.on_rank0(lambda: self._take_over(device, total, differing))
        except OSError as problem:
            raise RunError(f"Cannot write to {options.folder}: {problem}. Make room, and run it again.") from None
        if not self.restored:
            self._save(wait=True)

    def _take_over(self, device: torch.device, total: int | None, differing: list[str]) -> None:
        options, folder = self.options, self.options.folder
        attempts = seam.close_abandoned(folder)
        self._number = number = max([one.number for one in attempts] + [0]) + 1
        numerics = {**provenance.numerics(device), **options.numerics}
        if changed := provenance.changes(attempts[-1].numerics, numerics) if attempts else []:
            console.say(f"Numerics changed, so the bits may differ from here on: {'; '.join(changed)}")
        self._half_way = seam.half_way(attempts, self.step)
        self._seam = seam.SeamWatch(folder, attempts, number, self.step, str(device), numerics, differing)
        at = Position(self.step, self.epoch, self.offset)
        self.recorder = Recorder(options, number, at, total, self.notes.get("epoch"), device, self._seam.see)
        details = {"device": str(device), "numerics": numerics, "changed": changed, "total_steps": total}
        details.update(tensorboard=options.log.tensorboard, hardware=devices.hardware(device), harness=__version__)
        details.update(python=platform.python_version(), git=provenance.git_commit())
        history.append(folder.attempts, history.event("start", number, self.step, **details), *self._seam.events())
        # Only now: with a greater length and no new attempt, a finished run would pass for finished at that.
        try:
            yaml_files.write(folder.config, options.settings)
        except OSError as problem:
            console.warn(f"Could not update {folder.config}: {problem}")
        if self.recorder.dashboard:
            self._seam.on_verdict = self.recorder.dashboard.show_seams
        self._seam.start()

    def expect(self, total: int) -> None:
        """Give the run's length, if `begin` did not know it."""
        if self.recorder:
            plan = history.event("plan", self._number, self.step, total_steps=total)
            history.append(self.options.folder.attempts, plan)
            if self.recorder.progress:
                self.recorder.progress.total = total

    def record(self, values: dict[str, Any], samples: int, last: bool) -> None:
        """Log the step that has just been counted."""
        if self.scores:
            self.ranking.see(self.step, self.scores)
        if self.recorder:
            try:
                self.recorder.add(self.step, self.epoch, values, samples, self.scores, last)
            except RunError as problem:
                self._fail(problem)

    def end_epoch(self) -> None:
        if recorder := self.recorder:
            self._guarded(lambda: recorder.end_epoch(self.epoch))
        self.epoch, self.offset = self.epoch + 1, 0

    def between_steps(self) -> None:
        """The one place where the state is whole, and so where a run is saved or stopped."""
        options, heartbeat, saver = self.options, self.options.heartbeat, self._saver
        assert saver
        heartbeat.step = self.step
        heartbeat.beats += 1
        due, stop = False, self._signals.received or heartbeat.stop
        if self.recorder:
            try:
                due = saver.is_due(self.step, self.scores) or self.step == self._half_way
            except RunError as problem:
                self._fail(problem)
            if saver.cost:
                self.recorder.extra.update(saver.cost)
                saver.cost = {}
        if options.ranks.size > 1:
            due, stop, failed = options.ranks.all_reduce_max(due, stop, self._failure is not None)  # type: ignore[assignment]
            if failed:
                options.ranks.on_rank0(self._raise_failure)
        if due:
            with heartbeat.patient():
                self._save(wait=self.step == self._half_way and options.ranks.size == 1)
        if self.after_step:
            self.after_step()
        if stop or self.step == self.stop_at:
            self._wind_up()
            how = f"Stopped by {signals.name_of(stop)}" if stop else "Paused"
            console.say(f"{how} at step {self.step}, and saved. To continue: {options.how_to_continue}")
            raise signals.Stopped(stop) if stop else Paused
        self.scores = {}

    def _fail(self, problem: RunError) -> None:
        """Fail now, or with other ranks when they next meet."""
        self._failure = self._failure or problem
        if self.options.ranks.size == 1:
            self._raise_failure()

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except RunError as problem:
            self._fail(problem)

    def _raise_failure(self) -> None:
        if isinstance(self._failure, NonFinite) and self._saver:
            with contextlib.suppress(NonFinite):
                self._saver.wait()
            raise RunError(
                f"{self._failure} Nothing more is saved. {self._saver.fallback()}\n"
                "Fork from a checkpoint with a lower rate, or with gradient clipping."
            ) from None
        if self._failure:
            raise self._failure

    def _save(self, wait: bool) -> None:
        saver, recorder = self._saver, self.recorder
        assert saver
        self._guarded(saver.wait)
        if recorder:
            self._guarded(recorder.flush)
        self.options.ranks.on_rank0(self._raise_failure)
        if (recorder or self.options.sharded) and saver.committed != self.step:
            saver.save(self._capture, recorder.durability() if recorder else lambda: None)
        if wait:
            self._guarded(saver.wait)
            self.options.ranks.on_rank0(self._raise_failure)

    def _capture(self) -> tuple[Manifest, dict[str, torch.Tensor]]:
        state, tensors = self.state.capture()
        notes = {**self.notes, "scores": self.scores, "best": self.ranking.best}
        if self.recorder:
            notes.update(epoch=dict(self.recorder.epochs.totals), loss=self.recorder.last.get(metrics.LOSS))
        where = self.step, self.epoch, self.offset, dataclasses.asdict(self.origin), self._number
        return Manifest(*where, notes, dict(self.state.kinds), state, on_host=self.state.on_host(tensors)), tensors

    def settle(self) -> None:
        """Wait until the rows, and a checkpoint that is being written, are in their files."""
        assert self._saver and self.recorder
        self._saver.wait()
        self.recorder.flush()

    def _wind_up(self) -> None:
        """Commit the current step, or fail, and end what is shown of the training."""
        saver = self._saver
        assert saver
        with self.options.heartbeat.patient():
            self._save(wait=True)
            if self.options.ranks.on_rank0(lambda: saver.committed != self.step):
                self._save(wait=True)
            self.options.ranks.on_rank0(lambda: saver.require(self.step))
        if self._seam and self.recorder:
            self._seam.conclude()
            if self.recorder.progress:
                self.recorder.progress.close()

    def finish(self) -> int:
        """Save the last step, and give the signals back. Returns one that came too late to stop the loop."""
        self._wind_up()
        if self.recorder and self.offset:
            self.recorder.end_epoch(self.epoch)
        self._signals.__exit__()
        return self._signals.received

    def close(self, error: BaseException | None) -> None:
        ending = ending_of(error)
        try:
            if self._saver:
                self._saver.close()
            if self.recorder and self._seam:
                if not ending.fault:  # a lost device cannot be asked for its last losses
                    with contextlib.suppress(RunError, RuntimeError):
                        self.recorder.flush()
                self._seam.conclude()
                details = {"state": ending.state, "cause": ending.cause, "best": self.ranking.best}
                history.append(self.options.folder.attempts, history.event("end", self._number, self.step, **details))
                if self.recorder.dashboard:
                    self.recorder.dashboard.show_seams()
                self.recorder.close(error is None)
        finally:
            self._signals.__exit__()
