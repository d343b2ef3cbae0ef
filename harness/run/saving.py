"""Saving a run between two steps, in such a way that all its ranks agree."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from harness.checkpoint import shards, tree
from harness.checkpoint.checkpointer import Checkpointer, Snapshot
from harness.checkpoint.manifest import Manifest
from harness.config.settings import override
from harness.run.attempt import Attempt
from harness.runtime import console
from harness.runtime.errors import InputError, NonFinite, RunError, Superseded

if TYPE_CHECKING:
    from harness.run.run import Run

ACCUMULATION_SECONDS = 10.0  # for which a save or a stop waits for the optimizer's next step


class Saving:
    def __init__(self, run: "Run", attempt: Attempt | None) -> None:
        """Only rank 0 has an attempt. It decides for the others."""
        self._run, self._attempt, self._ranks = run, attempt, (options := run.options).ranks
        self._sharded = any(shards.is_sharded(one) for _, one in run.state.named_parameters())
        self.checkpointer = Checkpointer(
            options.folder.checkpoints,
            options.checkpoint,
            run.best.cost,
            run.resumed,
            run.state,
            self._ranks.new_host_group() if self._sharded else None,
            options.clock,
            attempt.crashes if attempt else None,
        )
        self._failure: RunError | None = None
        self._owed_since: float | None = None

    def guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Work of one rank's alone. If it fails, the others learn of that when they next meet."""
        try:
            return work(*arguments)
        except RunError as problem:
            if self._ranks.size == 1:
                raise
            self._failure = self._failure or problem
            return False

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def decide(self, step: int, stop: int, accumulating: Callable[[], bool]) -> tuple[int, int]:
        """Whether to save, and the signal to stop for."""
        due = wanted = overdue = 0
        now, owed = self._run.options.clock, self._owed_since
        if self._attempt:
            if self._run.options.heartbeat.superseded:
                self.guarded(_give_way)
            due = self.guarded(self.checkpointer.is_due, step) or owed is not None or step == self._attempt.half_way
            wanted = self.checkpointer.is_wanted(step, self._run.notes.scores)
            overdue = owed is not None and now() - owed > ACCUMULATION_SECONDS
        if self._ranks.size > 1:
            due, wanted, stop, overdue, failed = self._ranks.all_reduce_max(
                due, wanted, stop, overdue, bool(self._failure)
            )
            if failed:
                self._ranks.on_rank0(self._raise_failure)
        if (due or stop) and not overdue and self._ranks.all_reduce_max(accumulating())[0]:
            self._owed_since = owed or now()  # a loop that counts with `enumerate` resumes only from after an update
            return wanted, 0
        self._owed_since = None
        return due or wanted, stop

    def save(self, step: int, wait: bool = False) -> None:
        """Start to write a checkpoint of the step that has ended, unless it has one."""
        attempt, run = self._attempt, self._run
        with run.options.heartbeat.patient():
            self.flush()
            if self._ranks.on_rank0(lambda: self.checkpointer.committed != step):
                snapshot = self._capture(step)
                if snapshot:
                    self.checkpointer.save(snapshot, attempt.before_commit() if attempt else lambda: None)
            if wait or (attempt and step == attempt.half_way and self._ranks.size == 1):
                self.flush()

    def flush(self) -> None:
        """Wait until the rows, and a checkpoint that is being written, are in their files."""
        self.guarded(self.checkpointer.wait)
        if self._attempt:
            self.guarded(self._attempt.flush)
        self._ranks.on_rank0(self._raise_failure)

    def _capture(self, step: int) -> Snapshot | None:
        run, cursor, ranks = self._run, self._run.cursor, self._ranks
        began = run.options.clock()
        theirs = ranks.gather(run.state.of_this_rank()) if run.options.script and ranks.size > 1 else []
        captured = run.state.capture(theirs) if self._attempt or self._sharded else None
        # After the capture, since drawing a batch may move a generator that is tracked.
        upcoming = _as_json(cursor.expected or cursor.peek()) if cursor.offset else None
        next_batches = ranks.gather(upcoming) if run.options.script else [upcoming]
        if not captured:
            return None
        notes = dataclasses.replace(run.notes, best=run.best.best, since_best=run.best.since_best)
        notes.buffers, notes.next_batches = run.state.late_buffers(captured.state), next_batches
        if self._attempt:
            self._attempt.bind(notes)
        where = step, cursor.epoch, cursor.offset, dataclasses.asdict(run.origin)
        number = self._attempt.number if self._attempt else 0
        content = Manifest(*where, number, notes, captured.kinds, captured.state, on_host=captured.on_host)
        return Snapshot(content, captured.tensors, began)

    def commit(self, step: int) -> None:
        """Save the step that has ended, at the second try if need be, or fail."""
        for _ in range(2):
            self.save(step, wait=True)
        self._ranks.on_rank0(lambda: self.checkpointer.require(step))

    def close(self, error: BaseException | None, suspect: int | None) -> None:
        """`suspect` is the step of a NaN that this attempt was looking into."""
        if isinstance(error, NonFinite):
            with contextlib.suppress(NonFinite):
                self.checkpointer.wait()
            error.replay = self.checkpointer.committed is not None and error.step > (suspect or 0)
            error.text += f"\nNothing more is saved. {self.checkpointer.newest()} {self._remedy(error)}"
        self.checkpointer.close()

    def _remedy(self, error: NonFinite) -> str:
        options = self._run.options
        if error.replay:
            return "Running the script again looks into it." if options.script else "It is replayed from there."
        if options.script:
            how = console.command("export", options.folder, "--step", error.step - 1, "-o", "before.pt")
            return f"Lower the learning rate or clip the gradients, in a new run. For the state just before it: {how}"
        how = console.command("train", override("fork", str(options.folder)), f"fork_step={error.step - 1}")
        return f"To branch off just before it, with a lower optimizer.lr or with trainer.clip_norm: {how}"


def _give_way() -> None:
    raise Superseded


def _as_json(note: dict[str, Any] | None) -> Any:
    try:
        return note and tree.to_json(note)
    except InputError:  # a stream's state that only a pickle could hold, so a resume will replay the stream
        return note and tree.to_json({**note, "state": {}})
