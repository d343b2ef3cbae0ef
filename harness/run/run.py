"""`Run`: the one door to a run, for the trainer's loop and for a user's."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.checkpoint.checkpointer import Checkpointer, Snapshot
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics import keys
from harness.metrics.best import BestTracker
from harness.run import loop_state, recipe, script
from harness.run.attempt import Attempt
from harness.run.ending import Paused, ending_of
from harness.run.epochs import Batches, EpochLoop
from harness.run.loop_state import LoopState
from harness.run.options import RunOptions
from harness.runtime import console, devices, signals
from harness.runtime.errors import InputError, NonFinite, RunError
from harness.runtime.seeding import Seeder

ACCUMULATION_SECONDS = 10.0  # for which a save or a stop waits for the optimizer's next step


class Run:
    """A run in the folder `path`. It starts if the folder is new, and continues if not.

    `recipe` holds what must stay the same throughout, such as the learning rate. The other options are the
    trainer's `checkpoint.*`, `eval.*`, `log.*` and `trainer.deterministic`.
    """

    _entered = _begun = _finished = False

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
    ) -> None:
        saving = {"every_steps": every_steps, "every_seconds": every_seconds}
        saving.update(keep_last=keep_last, keep_every=keep_every, keep_best=keep_best)
        best, log = {"monitor": monitor, "mode": mode}, {"progress": progress, "tensorboard": tensorboard}
        self.options = script.options(path, seed, recipe, saving, best, log, deterministic)

    @classmethod
    def of(cls, options: RunOptions) -> "Run":
        """For the trainer, whose launcher has made the folder and holds its lock."""
        run = cls.__new__(cls)
        run.options = options
        return run

    # Starting

    def __enter__(self) -> "Run":
        options = self.options
        with contextlib.ExitStack() as stack:
            if options.script:
                stack.enter_context(script.opened(options))
            stack.enter_context(devices.numerics(options.deterministic, options.threads))
            with options.heartbeat.patient():
                self.resumed = options.ranks.on_rank0(options.folder.newest_checkpoint)
            recipe.require_same(options.folder, self.resumed, options.settings)
            self._stack = stack.pop_all()
        self.state = State(options.folder.checkpoints, self.resumed)
        self.notes = (
            dataclasses.replace(self.resumed.notes, scores={})
            if self.resumed
            else Notes(data_version=options.data_version)
        )
        self.notes.recipe = recipe.of(options.settings)
        self.faults: list[str] = []  # of the restore, which break the seam
        self.origin = Position(**self.resumed.origin) if self.resumed else Position()
        at = self.resumed or self.origin
        self._step, self.cursor = at.step, Cursor(at.epoch, at.offset)
        self.best = BestTracker(options.monitor, options.mode, self.notes.best, self.notes.since_best)
        self.total: int | None = None
        self._values: dict[str, Any] = {}  # of the row that is being made
        self._loop_state = LoopState(self.state) if options.script else None
        self._epochs: EpochLoop | None = None
        self._attempt: Attempt | None = None  # rank 0's alone, which decides for the others
        self._failure: RunError | None = None
        self._owed_since: float | None = None  # a save or a stop that waits for the optimizer's next step
        self._entered, self._begun, self._finished = True, False, False
        if options.script:
            Seeder(options.seed, "setup", devices=devices.seeders([devices.resolve("auto")])).reseed()
        return self

    def _require_entered(self) -> None:
        if not self._entered:
            raise InputError("A Run works inside its with-block: with Run(path) as run: ...")

    def start_from(self, origin: Position) -> None:
        """Begin a new run where its parent stood."""
        self.origin, self._step, self.cursor = origin, origin.step, Cursor(origin.epoch, origin.offset)

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        self._require_entered()
        if self._begun:
            raise InputError(f"{', '.join(objects)} is tracked too late. Track everything before the loop.")
        names = self.state.add(objects)
        if self._loop_state:
            script.note_constructors(self.notes, self.state, names)
            self._loop_state.watch(names, self._stack)
        self.state.restore_all(names)

    def begin(self, total: int | None = None) -> None:
        """Verify the restored state, take the run over, and seed the next step. Until now nothing was changed."""
        if not self._begun:
            self._take_over(total)
            if not self.resumed:
                self.save()
        elif total:
            self.expect(total)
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
        if self._loop_state:
            console.say(f"Run {options.folder} on {device}, from step {self._step}")
            state.restore_all(state.add({loop_state.NAME: self._loop_state}))
            self.notes.own_batches = self._epochs is None
        if differing := state.verify():
            self.faults.append(f"the restored state differs at {console.some(differing, 3)}")
        self.total, self.seed_devices = total, devices.seeders(used)
        self._seeder = Seeder(options.seed, "step", options.ranks.rank, devices=self.seed_devices)
        self._signals = self._stack.enter_context(signals.StopSignals())
        self._checkpointer = Checkpointer(
            options.folder.checkpoints,
            options.checkpoint,
            self.best.cost,
            self.resumed,
            state,
            options.ranks.new_host_group() if options.sharded else None,
            options.clock,
        )
        options.heartbeat.step, options.heartbeat.begun, self._begun = self._step, True, True

        def start() -> None:
            options.folder.require_ours()
            at = Position(self._step, self.cursor.epoch, self.cursor.offset)
            self._attempt = Attempt(options, device, at, total, self.resumed, self.faults)

        try:
            options.ranks.on_rank0(start)
        except OSError as problem:
            raise RunError(f"Cannot write to {options.folder}: {problem}. Make room, and run it again.") from None

    def expect(self, total: int) -> None:
        """Give the run's length, if `begin` did not know it."""
        if self._attempt:
            self._attempt.expect(total)

    # Stepping

    @property
    def step(self) -> int:
        """The number of steps that are complete."""
        if not self._begun:
            self._require_entered()
            if self.notes.own_batches and self.state.untracked() == [loop_state.NAME]:
                self.begin()  # in `while run.step < n`, nothing else comes before a resumed loop's first step
        return self._step + (self._epochs.holds_step if self._epochs else 0)

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        self._require_entered()
        return self.cursor.epoch

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, of `count` in all."""
        self._require_entered()
        if self._begun or not self._loop_state:
            raise InputError("A run has one loop over run.epochs. Choose a phase inside it, by the epoch.")
        self._epochs = EpochLoop(self, self._loop_state, count)
        yield from self._epochs

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Batches:
        """Like a DataLoader, but it gives only the batches that are left in the epoch. Each is one step."""
        return Batches(lambda: self._epochs, dataset, batch_size, shuffle, drop_last, num_workers, collate_fn)

    def log(self, /, **values: Any) -> None:
        """Add numbers to the current step's row. Outside a step, that is the row of the one before."""
        self._require_entered()
        if self._epochs and not self._finished:
            self._epochs.log(values)
            return
        named = script.named(values, in_step=not self._finished)
        idle = self._step > 0 and self._loop_state and not (self._values or self._loop_state.stepping)
        if self._finished or (self._begun and idle and all(map(keys.is_evaluation, named))):
            self.amend(named)
        else:
            self._values.update(named)

    def end_step(self, /, **values: Any) -> None:
        """Count a step and log it. Here the state is whole, so here the run is saved if due, and stopped if asked."""
        first = not self._begun
        if first:
            self._require_entered()
            if self.resumed:
                raise InputError(
                    "This step began before the run had resumed. Track all that its checkpoint holds "
                    f"({', '.join(self.resumed.kinds.keys() - {loop_state.NAME})}), then loop: while run.step < steps"
                )
            self._take_over(None)
        if self._epochs:
            values = self._epochs.row_of_step()
        elif self._loop_state:
            values, self._values = {**self._loop_state.end_step(), **self._values, **script.named(values, True)}, {}
        self._step += 1
        self.cursor.offset += self.cursor.drawn
        self.notes.scores = {key: value for key, value in values.items() if keys.is_evaluation(key)}
        if self.notes.scores:
            self.best.see(self._step, self.notes.scores)
        if self._attempt:
            row = {"step": self._step, "epoch": self.cursor.epoch, "attempt": self._attempt.number, **values}
            row.update(self._checkpointer.take_timings())
            self._on_rank0(self._attempt.log.add, row, self.cursor.drawn, self.notes.scores, self._step == self.total)
        self.between_steps(must_save=first)

    def between_steps(self, must_save: bool = False) -> None:
        """End the epoch if it is over, save if due, stop if asked, and seed the next step."""
        options, cursor, step = self.options, self.cursor, self._step
        if cursor.ends_epoch:
            if self._attempt:
                self._on_rank0(self._attempt.end_epoch, cursor.epoch)
            cursor.epoch, cursor.offset = cursor.epoch + 1, 0
        cursor.drawn, cursor.ends_epoch, self.notes.epoch_begun = 0, False, False
        options.heartbeat.step = step
        options.heartbeat.beats += 1
        if step != self.total:  # the last is saved on leaving, and a signal is too late to stop it
            due, stop = self._decide()
            if due or must_save:
                self.save(wait=self._attempt is not None and step == self._attempt.half_way and options.ranks.size == 1)
            if stop or step == options.stop_at:
                self.pause(stop)
        self._seeder.reseed(step + 1)

    def _decide(self) -> tuple[int, int]:
        """Whether to save, and the signal to stop for. All ranks come to the same answer."""
        step, ranks, now = self._step, self.options.ranks, self.options.clock
        due = wanted = overdue = 0
        stop = self._signals.received or self.options.heartbeat.stop
        if self._attempt:
            owed = self._owed_since is not None
            due = self._on_rank0(self._checkpointer.is_due, step) or owed or step == self._attempt.half_way
            wanted = self._checkpointer.is_wanted(step, self.notes.scores)
            overdue = self._owed_since is not None and now() - self._owed_since > ACCUMULATION_SECONDS
        if ranks.size > 1:
            due, wanted, stop, overdue, failed = ranks.all_reduce_max(due, wanted, stop, overdue, bool(self._failure))
            if failed:
                ranks.on_rank0(self._raise_failure)
        if (due or stop) and not overdue and self.cursor.offset and self._loop_state and self._loop_state.accumulating:
            self._owed_since = self._owed_since or now()  # a loop that counts with `enumerate` resumes only from there
            return wanted, 0
        self._owed_since = None
        return due or wanted, stop

    def amend(self, values: dict[str, Any]) -> None:
        """Add to the row of the step that has ended."""
        if scores := {key: value for key, value in values.items() if keys.is_evaluation(key) and not self._finished}:
            self.notes.scores = {**self.notes.scores, **scores}
            self.best.see(self._step, self.notes.scores)
            self._checkpointer.rank(self._step, self.notes.scores)
        if values and self._attempt:
            self._on_rank0(self._attempt.amend, self._step, values)

    def _on_rank0(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Work of rank 0's alone. If it fails, the other ranks learn of that when they next meet."""
        try:
            return work(*arguments)
        except RunError as problem:
            if self.options.ranks.size == 1:
                raise
            self._failure = self._failure or problem
            return False

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    # Saving and ending

    def save(self, wait: bool = False) -> None:
        """Start to write a checkpoint of the step that has ended, unless it has one."""
        checkpointer, attempt = self._checkpointer, self._attempt
        with self.options.heartbeat.patient():
            self.flush()
            if (attempt or self.options.sharded) and checkpointer.committed != self._step:
                checkpointer.save(self._capture, attempt.before_commit() if attempt else lambda: None)
            if wait:
                self.flush()

    @property
    def save_seconds(self) -> float:
        """The longest that a save has taken."""
        return self._checkpointer.longest

    def flush(self) -> None:
        """Wait until the rows, and a checkpoint that is being written, are in their files."""
        self._on_rank0(self._checkpointer.wait)
        if self._attempt:
            self._on_rank0(self._attempt.flush)
        self.options.ranks.on_rank0(self._raise_failure)

    def _capture(self) -> Snapshot:
        kinds, state, tensors, on_host = self.state.capture()
        notes = dataclasses.replace(
            self.notes, best=self.best.best, since_best=self.best.since_best, buffers=self.state.late_buffers(state)
        )
        if self._attempt:
            self._attempt.bind(notes)
        where = self._step, self.cursor.epoch, self.cursor.offset, dataclasses.asdict(self.origin)
        number = self._attempt.number if self._attempt else 0
        return Manifest(*where, number, notes, kinds, state, on_host=on_host), tensors

    def _commit(self) -> None:
        """Save the step that has ended, at the second try if need be, or fail."""
        ranks, checkpointer = self.options.ranks, self._checkpointer
        self.save(wait=True)
        if ranks.on_rank0(lambda: checkpointer.committed != self._step):
            self.save(wait=True)
        ranks.on_rank0(lambda: checkpointer.require(self._step))
        if self._attempt:
            self._attempt.wind_up()

    def pause(self, signal: int = 0, cause: str = "trainer.stop_at") -> None:
        """Save, and leave the loop by an exception, so that no code after it takes the model for finished."""
        if self._step != self.total:
            self._commit()
            how = f"Stopped by {signals.name_of(signal)}" if signal else "Paused"
            console.say(f"{how} at step {self._step}, and saved. To continue: {self.options.how_to_continue}")
            raise signals.Stopped(signal) if signal else Paused(cause)

    def finish(self) -> None:
        """Save the last step, and give the signals back. Leaving the with-block does so too."""
        if self._finished or not self._begun:
            return
        self._commit()
        if self._attempt and self.cursor.offset:
            self._attempt.end_epoch(self.cursor.epoch)
        self._signals.__exit__()
        self._finished = True
        self.amend(self._values)
        if self.options.script and self._signals.received:
            raise signals.Stopped(self._signals.received)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            try:
                if error is None or (isinstance(error, SystemExit) and not error.code):
                    error = None
                    if self._epochs and not self._finished:
                        self._epochs.leave_early()
                    self.finish()
            except BaseException as problem:
                error = problem
                raise
            finally:
                self._close(None if self._finished else error)

    def _close(self, error: BaseException | None) -> None:
        if not self._begun:
            return
        if isinstance(error, NonFinite):
            with contextlib.suppress(NonFinite):
                self._checkpointer.wait()
            remedy = "Fork from a checkpoint with a lower learning rate, or with gradient clipping."
            error.args = (f"{error} Nothing more is saved. {self._checkpointer.newest()}\n{remedy}",)
        self._checkpointer.close()
        if self._attempt:
            self._attempt.end(ending_of(error), self.step, self.best.best)
