"""`Run`: the one door to a run, for the trainer's loop and for a user's."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.checkpoint import tree
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics import keys
from harness.metrics.best import BestTracker
from harness.record import recipe
from harness.record.ending import Paused, ending_of
from harness.run import loop_state, script
from harness.run.attempt import Attempt
from harness.run.epochs import EpochLoop
from harness.run.nan_probe import NanProbe
from harness.run.options import RunOptions
from harness.run.saving import Saving
from harness.run.script_batches import Batches
from harness.run.script_loop import ScriptLoop
from harness.runtime import console, signals
from harness.runtime.errors import InputError, RunError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import FOREVER
from harness.runtime.seeding import Seeder


class Run:
    """A run in the folder `path`. It starts if the folder is new, and continues if not.

    `recipe` holds what must stay the same throughout, such as the learning rate. The other options are the
    trainer's `checkpoint.*`, `eval.*`, `log.*`, `run.mirror` and `trainer.deterministic`.
    """

    _entered = begun = finished = False
    name_samples: Callable[[], str] | None = None  # of the step in progress, if the loop knows them

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        seed: int = 0,
        recipe: Mapping[str, Any] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = 120,
        keep_last: int = 3,
        keep_every: int | None = None,
        keep_best: int = 1,
        monitor: str | None = None,
        mode: str | None = None,
        progress: bool = True,
        tensorboard: bool = True,
        deterministic: bool = True,
        mirror: str | None = None,
        mlflow: str | None = None,
        wandb: str | None = None,
    ) -> None:
        saving = {"every_steps": every_steps, "every_seconds": every_seconds}
        saving.update(keep_last=keep_last, keep_every=keep_every, keep_best=keep_best)
        best = {"monitor": monitor, "mode": mode}
        log = {"progress": progress, "tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb}
        self.options = script.options(path, seed, recipe, saving, best, log, deterministic, mirror)

    @classmethod
    def of(cls, options: RunOptions) -> "Run":
        """For the trainer, whose launcher has made the folder and holds its lock."""
        run = cls.__new__(cls)
        run.options = options
        return run

    # Starting

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            if self.options.script:
                self.options = stack.enter_context(script.opened(self.options))
            options = self.options
            stack.enter_context(devices.numerics(options.deterministic, options.threads))
            with options.heartbeat.patient():
                self.resumed = resumed = options.ranks.on_rank0(options.folder.newest_checkpoint)
            recipe.require_same(options.folder, resumed, options.settings)
            self._stack = stack.pop_all()
        self.state = State(options.folder.checkpoints, resumed, options.ranks.rank)
        self.notes = (
            dataclasses.replace(resumed.notes, scores={}) if resumed else Notes(data_version=options.data_version)
        )
        self.notes.recipe = recipe.of(options.settings)
        self.best = BestTracker(options.monitor, options.mode, self.notes.best, self.notes.since_best)
        self.faults: list[str] = []  # of the restore, which break the seam
        self.total: int | None = None
        self.start_from(Position(**resumed.origin) if resumed else Position())
        if resumed:
            self._step, self.cursor.epoch, self.cursor.offset = resumed.step, resumed.epoch, resumed.offset
            upcoming = resumed.notes.next_batches[options.ranks.rank if options.script else 0 :][:1]
            self.cursor.expected = tree.from_json(upcoming[0]) if any(upcoming) else None
        self._script = ScriptLoop(self) if options.script else None
        self._attempt: Attempt | None = None  # rank 0's alone
        self._probe: NanProbe | None = None
        self._entered, self.begun, self.finished = True, False, False
        if options.script:
            Seeder(options.seed, "setup", devices=devices.seeders([devices.resolve("auto")])).reseed()
        return self

    def _require_entered(self) -> None:
        if not self._entered:
            raise InputError("A Run works inside its with-block: with Run(path) as run: ...")

    def start_from(self, origin: Position) -> None:
        """Begin a new run where its parent stood."""
        patient = functools.partial(self.options.heartbeat.patient, FOREVER)
        self.origin, self._step = origin, origin.step
        self.cursor = Cursor(origin.epoch, origin.offset, doubt=self._doubt, patient=patient)

    def _doubt(self, fault: str) -> None:
        if self._attempt:
            self._attempt.doubt(fault)
        else:
            console.error(f"On rank {self.options.ranks.rank}, {fault}.")

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        self._require_entered()
        if self.begun:
            raise InputError(f"{', '.join(objects)} is tracked too late. Track everything before the loop.")
        names = self.state.add(objects)
        if self._script:
            script.note_constructors(self.notes, self.state, names)
            self._script.state.watch(names, self._stack)
        self.state.restore_all(names)

    def begin(self, total: int | None = None) -> None:
        """Verify the restored state, take the run over, and seed the next step. Until now nothing was changed."""
        if not self.begun:
            self._take_over(total)
            if not self.resumed:
                self.save()
        elif total:
            self.expect(total)
        if self.resumed and self._step == self.resumed.step and self.options.witness:
            self.options.witness(self, resumed=True)
        self._seeder.reseed(self._step + 1)
        if self._step == self.options.stop_at:
            self.pause()

    def _take_over(self, total: int | None) -> None:
        self._require_entered()
        options, state = self.options, self.state
        if not state.objects:
            raise InputError("Nothing is tracked. Call run.track(model=model, optimizer=optimizer) first.")
        used = [options.device] if options.device else [one.device for _, one in state.named_parameters()]
        device = used[0] if used else devices.CPU
        if self._script:
            script.announce(options, device, self._step)
            state.restore_all(state.add({loop_state.NAME: self._script.state}))
            self.notes.own_batches = self._script.epochs is None
        if differing := [path for paths in options.ranks.gather(state.verify()) for path in paths]:
            self.faults.append(f"the restored state differs at {console.some(dict.fromkeys(differing), 3)}")
        self.total, self.seed_devices = total, devices.seeders(used)
        self._seeder = Seeder(options.seed, "step", options.ranks.rank, devices=self.seed_devices)
        self._signals = self._stack.enter_context(signals.StopSignals())
        options.heartbeat.step, options.heartbeat.begun = self._step, True

        def start() -> None:
            options.folder.require_ours()
            at = Position(self._step, self.cursor.epoch, self.cursor.offset)
            self._attempt = Attempt(options, device, at, total, self.resumed, self.faults)

        try:
            options.ranks.on_rank0(start)
        except OSError as problem:
            raise RunError(f"Cannot write to {options.folder}: {problem}. Make room, and run it again.") from None
        self._saving, self.begun = Saving(self, self._attempt), True
        if suspect := options.ranks.on_rank0(lambda: self._attempt and self._attempt.suspect):
            self._probe = self._stack.enter_context(contextlib.closing(NanProbe(self, suspect)))

    def expect(self, total: int) -> None:
        """Give the run's length, if `begin` did not know it."""
        if self._attempt:
            self._attempt.expect(total)

    # Stepping

    @property
    def step(self) -> int:
        """The number of steps that are complete."""
        if not self.begun:
            self._require_entered()
            if self.notes.own_batches and self.state.untracked() == [loop_state.NAME]:
                self.begin()  # in `while run.step < n`, nothing else comes before a resumed loop's first step
        return self._step + (self._script.epochs.holds_step if self._script and self._script.epochs else 0)

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        self._require_entered()
        return self.cursor.epoch

    def _loop(self) -> ScriptLoop:
        self._require_entered()
        assert self._script, "the trainer has a loop of its own"
        return self._script

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, of `count` in all."""
        if (loop := self._loop()) and self.begun:
            raise InputError("A run has one loop over run.epochs. Choose a phase inside it, by the epoch.")
        loop.epochs = EpochLoop(self, loop.state, count)
        yield from loop.epochs

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle_window: int | None = None,
    ) -> Batches:
        """The batches that are left in the epoch, of a DataLoader, a dataset or a stream."""
        options = {"shuffle": shuffle, "drop_last": drop_last, "num_workers": num_workers, "collate_fn": collate_fn}
        return Batches(
            lambda one: self._loop().iterate(one), dataset, batch_size, **options, shuffle_window=shuffle_window
        )

    def log(self, /, **values: Any) -> None:
        """Add numbers to the current step's row. Outside a step, that is the row of the one before."""
        self._loop().log(values)

    def end_step(self, /, **values: Any) -> None:
        """Count a step and log it. Here the state is whole, so here the run is saved if due, and stopped if asked."""
        if first := not self.begun:
            self._require_entered()
            script.require_new(self.resumed)
            self._take_over(None)
        if self._script:
            values = self._script.row_of_step(values)
        if self._probe:
            self._probe.after_step(self._step + 1, values)
        self._step += 1
        self.cursor.offset += self.cursor.used
        evaluation = self.notes.scores = {key: value for key, value in values.items() if keys.is_evaluation(key)}
        if evaluation:
            self.best.see(self._step, evaluation)
        if attempt := self._attempt:
            row = {"step": self._step, "epoch": self.cursor.epoch, "attempt": attempt.number, **values}
            row.update(self._saving.checkpointer.take_timings())
            self._saving.guarded(attempt.log.add, row, self.cursor.samples, evaluation, self._step == self.total)
        self.between_steps(must_save=first)
        if self._probe and self._probe.step == self._step:
            self._probe.acquit(self._attempt)
            self._probe = None

    def describe_batch(self) -> str:
        """That of the step in progress."""
        cursor = self.cursor
        place = f"the one from position {cursor.offset} of epoch {cursor.epoch}" if cursor.used else "the loop's own"
        return f"{place}, with {self.name_samples()}" if self.name_samples else place

    def between_steps(self, must_save: bool = False) -> None:
        """End the epoch if it is over, save if due, stop if asked, and seed the next step."""
        options, cursor, step = self.options, self.cursor, self._step
        if cursor.ends_epoch:
            if self._attempt:
                self._saving.guarded(self._attempt.end_epoch, cursor.epoch)
            cursor.epoch, cursor.offset, cursor.expected = cursor.epoch + 1, 0, None
        cursor.put_back()
        self.notes.epoch_begun = False
        options.heartbeat.step = step
        options.heartbeat.beats += 1
        if step != self.total:  # the last is saved on leaving, and a signal is too late to stop it
            due, stop = self._saving.decide(step, self._signals.received or options.heartbeat.stop, self._accumulating)
            if due or must_save:
                self.save()
            if stop or step == options.stop_at:
                self.pause(stop)
        if options.witness:
            options.witness(self)
        self._seeder.reseed(step + 1)

    def _accumulating(self) -> bool:
        return bool(self._script and self._script.epochs and self.cursor.offset and self._script.state.accumulating)

    def amend(self, values: dict[str, Any]) -> None:
        """Add to the row of the step that has ended."""
        if not self.finished and (late := {key: value for key, value in values.items() if keys.is_evaluation(key)}):
            self.notes.scores = {**self.notes.scores, **late}
            self.best.see(self._step, self.notes.scores)
            self._saving.checkpointer.rank(self._step, self.notes.scores)
        if values and self._attempt:
            self._saving.guarded(self._attempt.amend, self._step, values)

    # Saving and ending

    def save(self) -> None:
        """Start to write a checkpoint of the step that has ended, unless it has one."""
        self._saving.save(self._step)

    def flush(self) -> None:
        """Wait until the rows, and a checkpoint that is being written, are in their files."""
        self._saving.flush()

    @property
    def save_seconds(self) -> float:
        """The longest that a save has taken."""
        return self._saving.checkpointer.longest

    def _commit(self) -> None:
        self._saving.commit(self._step)
        if self._attempt:
            self._attempt.wind_up()

    def pause(self, signal: int = 0, cause: str = "trainer.stop_at") -> None:
        """Save, and leave the loop by an exception, so that no code after it takes the model for finished."""
        if self._step != self.total:
            self._commit()
            how = f"Stopped by {signals.name_of(signal)}" if signal else "Paused"
            console.say(f"{how} at step {self._step}, and saved. To continue: {self.options.how_to_continue}")
            raise signals.stop_for(signal) if signal else Paused(cause)

    def finish(self) -> None:
        """Save the last step, and give the signals back. Leaving the with-block does so too."""
        if self.finished or not self.begun:
            return
        self._commit()
        if self._attempt and self.cursor.offset:
            self._attempt.end_epoch(self.cursor.epoch)
        self._signals.__exit__()
        self.finished = True
        if self._script:
            self.amend(self._script.values)
            if self._signals.received or self.options.scratch:  # a scratch model must not take the real one's place
                raise signals.stop_for(self._signals.received) if self._signals.received else Paused("the end")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            try:
                if error is None or (type(error) is SystemExit and not error.code):
                    error = None
                    if self._script and not self.finished:
                        self._script.leave()
                    self.finish()
            except BaseException as problem:
                error = problem
                raise
            finally:
                if self.begun:
                    self._saving.close(error, self._probe.step if self._probe else None)
                ending = ending_of(None if self.finished else error)
                if self._attempt:
                    self._attempt.end(ending, self.step if self.begun else self._step, self.best.best)
                self.options.on_end(ending)
