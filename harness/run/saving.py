"""`Saving` writes a run's checkpoints between two steps, in such a way that all of its ranks agree."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from harness.checkpoint import manifest, store, tree
from harness.checkpoint.checkpointer import Checkpointer, Snapshot
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics.best import BestTracker
from harness.run import hosts
from harness.run.attempt import Attempt
from harness.run.options import RunOptions
from harness.runtime import files
from harness.runtime.errors import InputError, NonFinite, RunError, Superseded

ACCUMULATION_SECONDS = 10.0  # for so long, a save or a stop waits for the optimizer's next step


class Saving:
    """Saving makes the ranks agree on when to save or stop, and captures the state.

    Rank 0, which alone has an attempt, decides for all. Its `Checkpointer` keeps the timing, the retries and the
    retention, and has a `Writer` write the files.
    """

    def __init__(
        self,
        options: RunOptions,
        state: State,
        cursor: Cursor,
        notes: Notes,
        best: BestTracker,
        origin: Position,
        resumed: Manifest | None,
        attempt: Attempt | None,
    ) -> None:
        self._options = options
        self._ranks = options.ranks
        self._state = state
        self._cursor = cursor
        self._notes = notes
        self._best = best
        self._origin = origin
        self._attempt = attempt
        self.attempt_number = attempt.number if attempt else 0
        self.latest_step = resumed.step if resumed else None  # of the last save that was begun
        self._sharded = state.is_sharded()
        self.checkpointer = Checkpointer(
            options.folder.checkpoints,
            options.checkpoint,
            best.cost,
            resumed,
            state,
            self._ranks.new_host_group() if self._sharded else None,
            crashes=attempt.crashes if attempt else None,
            outbox=hosts.outbox(options.folder, self._ranks) if self._sharded else None,
        )
        self._failure: RunError | None = None
        self._postponed_at: float | None = None
        self._scored_late: int | None = None  # a step whose evaluation came after its checkpoint

    def guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do work that only one rank does. If it fails, the other ranks learn of that when they next meet."""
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

    def decide(self, step: int, stop_signal: int, mid_update: bool) -> tuple[int, int]:
        """Return whether to save this step, and the signal to stop for, or 0. All ranks get the same answer.

        A routine save and a stop wait while gradients are half accumulated, since a loop that counts its batches with
        `enumerate` resumes exactly only from after an update. A best step or a milestone is saved in any case.
        """
        routine_due = 0
        must_save = 0
        waited_too_long = 0
        if self._attempt:
            if self._options.heartbeat.stopping.superseded:
                self.guarded(_give_way)
            postponed = self._postponed_at is not None
            routine_due = self.guarded(self.checkpointer.is_due, step) or postponed or step == self._attempt.half_way
            must_save = self.checkpointer.is_wanted(step, self._notes.scores)
            waited_too_long = (
                self._postponed_at is not None and time.monotonic() - self._postponed_at > ACCUMULATION_SECONDS
            )
        any_mid_update: int = mid_update
        if self._ranks.size > 1:
            routine_due, must_save, stop_signal, waited_too_long, any_mid_update, failed = self._ranks.all_reduce_max(
                routine_due, must_save, stop_signal, waited_too_long, any_mid_update, bool(self._failure)
            )
            if failed:
                self._ranks.on_rank0(self._raise_failure)
        if (routine_due or stop_signal) and any_mid_update and not waited_too_long:
            self._postponed_at = self._postponed_at or time.monotonic()
            return must_save, 0
        self._postponed_at = None
        return routine_due or must_save, stop_signal

    def save(self, step: int, wait: bool = False) -> None:
        """Wait for the previous save, copy the state, and write it in the background. A saved step is skipped."""
        attempt = self._attempt
        with self._options.heartbeat.extend_deadline():
            self.flush()
            if self._ranks.on_rank0(lambda: self.checkpointer.committed != step):
                snapshot = self._capture(step)
                if snapshot:
                    self.checkpointer.save(snapshot, attempt.before_commit() if attempt else lambda: None)
                self._scored_late = None
            self.latest_step = step
            crash_is_near = attempt and step == attempt.half_way and self._ranks.size == 1
            if wait or crash_is_near:
                self.flush()

    def flush(self) -> None:
        """Wait until the rows, and any checkpoint that is being written, are in their files."""
        self.guarded(self.checkpointer.wait)
        if self._attempt:
            self.guarded(self._attempt.flush)
        self._ranks.on_rank0(self._raise_failure)

    def _capture(self, step: int) -> Snapshot | None:
        """Return the state and the manifest of a checkpoint, on each rank that has something to write."""
        began = time.monotonic()
        cursor = self._cursor
        ranks_differ = self._options.host.is_users
        of_ranks = self._ranks.gather(self._state.of_this_rank()) if ranks_differ and self._ranks.size > 1 else []
        captured = self._state.capture(of_ranks) if self._attempt or self._sharded else None
        # This comes after the capture, since drawing a batch may move a generator that is tracked.
        next_batch = note_as_json(cursor.expected or cursor.peek()) if cursor.offset else None
        next_batches = self._ranks.gather(next_batch) if ranks_differ else [next_batch]
        if not captured:
            return None
        notes = dataclasses.replace(
            self._notes,
            best=self._best.best,
            since_best=self._best.since_best,
            buffers=self._state.late_buffers(captured.state),
            next_batches=next_batches,
        )
        if self._attempt:
            self._attempt.bind(notes)
        content = Manifest(
            step,
            cursor.epoch,
            cursor.offset,
            dataclasses.asdict(self._origin),
            self.attempt_number,
            notes,
            captured.kinds,
            captured.state,
            on_host=captured.on_host,
        )
        return Snapshot(content, captured.tensors, began)

    def commit(self, step: int) -> None:
        """Save the step that has ended and wait for that, at the second try if need be. Raise if both fail."""
        for _ in range(2):
            self.save(step, wait=True)
        self._ranks.on_rank0(lambda: self.checkpointer.require(step))

    def add_late_scores(self, step: int) -> None:
        """Let retention count an evaluation that was logged after its step had ended."""
        self.checkpointer.record_score(step, self._notes.scores)
        self._scored_late = step

    def write_late_scores(self, step: int) -> None:
        """Put an evaluation that followed the loop into the last checkpoint's notes, which `--best` goes by."""
        if not self._attempt or self._scored_late != step:
            return
        path = store.path_of(self._options.folder.checkpoints, step)
        saved = manifest.read(path)
        if saved.attempt == self.attempt_number:
            notes = dataclasses.replace(
                saved.notes, scores=self._notes.scores, best=self._best.best, since_best=self._best.since_best
            )
            files.write_whole(path / manifest.NAME, manifest.encode(dataclasses.replace(saved, notes=notes)))

    def close(self, error: BaseException | None, suspect: int | None) -> None:
        """Wait for the writer. `suspect` is the step of an earlier NaN that this attempt was looking into."""
        if isinstance(error, NonFinite):
            with contextlib.suppress(NonFinite):
                self.checkpointer.wait()
            error.replay = self.checkpointer.committed is not None and error.step > (suspect or 0)
            error.text += f"\nNothing more is saved. {self.checkpointer.newest()}"
        self.checkpointer.close()


def _give_way() -> None:
    raise Superseded


def note_as_json(note: dict[str, Any] | None) -> Any:
    """Return the note of a coming batch in the form that a manifest holds."""
    if not note:
        return None
    try:
        return tree.to_json(note)
    except InputError:  # only a pickle could hold this stream's state, so a resume will read the stream again
        return tree.to_json({**note, "state": {}})
