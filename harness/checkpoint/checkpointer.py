"""Decide when a run's checkpoint is due, what a failed save means, and which checkpoints to keep."""

import errno
import math
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import torch

from harness.checkpoint import frozen, policy, store, tree
from harness.checkpoint.manifest import Manifest, TooLarge
from harness.checkpoint.sharded.writing import Outbox
from harness.checkpoint.state import State
from harness.checkpoint.writer import FAILURES, Writer, Written
from harness.config.schema import CheckpointConfig
from harness.runtime import console
from harness.runtime.errors import Displaced, HarnessError, NonFinite, RunError
from harness.runtime.ranks import Ranks

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
GUESSED_COST_SECONDS = 0.05  # how long a save is assumed to take, until this attempt has timed one

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
# The failures that waiting does not cure, with the remedy for each.
_LASTING = {
    errno.EROFS: "Mount that disk for writing, or put the run on another.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or put the run on a disk that takes larger files.",
    errno.ENAMETOOLONG: "Give the run a shorter path.",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Correct the permissions there, or put the run on another disk."),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP), "Move what is in the way there."),
    **dict.fromkeys(
        (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV),
        "That file system lacks an operation that a save needs. Put the run on another.",
    ),
}


def _errno_of(problem: BaseException) -> int | None:
    """Return the system's error number behind a failure. safetensors and other ranks pass on only its text."""
    if isinstance(problem, OSError):
        return problem.errno
    match = re.search(r"(?:\[Errno|\(os error) (\d+)", str(problem))
    return int(match[1]) if match else None


def with_remedy(problem: BaseException) -> str:
    """Return the cause of a failed write and the remedy that fits it, as whole sentences."""
    cause = str(problem).removesuffix(".")
    number = _errno_of(problem)
    if number in _FULL_DISK:
        return f"{cause}. Make room there."
    if number in _LASTING:
        return f"{cause}. {_LASTING[number]}"
    if number is None and isinstance(problem, HarnessError):  # our own errors give their remedy
        return f"{cause}."
    return f"{cause}. Check that disk, and its connection."


def _will_not_pass(problem: BaseException) -> bool:
    return isinstance(problem, TooLarge) or _errno_of(problem) in _LASTING


class Snapshot(NamedTuple):
    """A Snapshot is what one save is to write. Its tensors are still the live ones."""

    content: Manifest
    tensors: dict[str, torch.Tensor]
    began: float  # when the loop stopped for it


class _PendingSave(NamedTuple):
    step: int
    result: "Future[Written]"
    stall: float  # seconds for which the loop waited


class Checkpointer:
    """A Checkpointer schedules one attempt's saves, writes them in the background, and prunes old checkpoints."""

    def __init__(
        self,
        folder: Path,
        rules: CheckpointConfig,
        cost: Callable[[Mapping[str, float]], float | None],
        resumed: Manifest | None = None,
        state: State | None = None,
        shard_ranks: Ranks | None = None,
        clock: Callable[[], float] = time.monotonic,
        crashes: policy.Crashes | None = None,
        outbox: Outbox | None = None,
    ) -> None:
        """Prepare to save into `folder`. `cost` turns a step's evaluation into a number of which less is better."""
        self._folder = folder
        self._rules = rules
        self._cost = cost
        self._clock = clock
        state = state or State()
        self._writer = Writer(folder, state, resumed, shard_ranks, outbox)
        self._pending: _PendingSave | None = None
        self.committed = resumed.step if resumed else None  # the step of the newest checkpoint
        self.longest = 0.0  # seconds that the slowest save has taken
        self._timings: dict[str, float] = {}  # of the last save, once it is done

        # A buffer that has held NaN since the run's first save is no sign of divergence.
        buffers = (tree.child(name, key) for name, keys in state.buffers().items() for key in keys)
        self._may_be_nan = set(resumed.non_finite if resumed else buffers)

        self._costs: dict[int, float] = {}  # by step
        if rules.keep_best:
            self._score_existing()

        self._saved_at = self._began = clock()
        self._crashes = crashes or policy.Crashes()
        self._interval = policy.best_interval(rules, self._crashes, GUESSED_COST_SECONDS, 0)

        self._has_saved = False  # in this attempt
        self._problem: BaseException | None = None  # of the last save that failed
        self._retry_at = math.inf
        self._retry_seconds = FIRST_RETRY_SECONDS

    def _score_existing(self) -> None:
        for step, saved in store.readable(self._folder).items():
            self.record_score(step, saved.notes.scores)
            best = saved.notes.best
            if best:  # its evaluation may have come after its checkpoint
                self.record_score(best["step"], {best["monitor"]: best["value"]})

    def record_score(self, step: int, evaluation: Mapping[str, float]) -> None:
        """Remember how good a step's evaluation was, so that pruning keeps the best checkpoints."""
        cost = self._cost(evaluation)
        if cost is not None:
            self._costs[step] = cost

    def is_due(self, step: int) -> bool:
        """Return whether a routine save, or the retry of a failed one, is due at this step.

        A save that has finished meanwhile is collected first, which raises if it has failed for good.
        """
        if self._pending and self._pending.result.done():
            self.wait()
        now = self._clock()
        # A shortened gap never makes the loop wait for a slow disk, nor cuts a failing one's pauses short.
        interval = math.inf if self._pending or self._retry_at < math.inf else self._interval
        return policy.is_due(self._rules, step, now - self._saved_at, interval) or now >= self._retry_at

    def is_wanted(self, step: int, evaluation: Mapping[str, float]) -> bool:
        """Return whether exactly this step must be saved, because it is a milestone or among the best."""
        if policy.is_milestone(self._rules, step):
            return True
        cost = self._cost(evaluation) if evaluation else None
        return cost is not None and step in policy.best({**self._costs, step: cost}, self._rules.keep_best)

    def save(self, snapshot: Snapshot, before_commit: Callable[[], object]) -> None:
        """Copy the snapshot's tensors, and start to write them. The previous save must have been waited for."""
        content, tensors, began = snapshot
        self.record_score(content.step, content.notes.scores)
        # One more than is kept, in case this save fails.
        self._costs = {step: self._costs[step] for step in policy.best(self._costs, self._rules.keep_best + 1)}
        costs = dict(self._costs)  # a copy, since pruning runs in the writer's thread
        result = self._writer.write(content, tensors, self._may_be_nan, before_commit, lambda: self._prune(costs))
        self._saved_at = self._clock()
        self._retry_at = math.inf
        self._pending = _PendingSave(content.step, result, self._saved_at - began)

    def _prune(self, costs: Mapping[int, float]) -> None:
        """Delete the checkpoints that retention does not keep, and the frozen tensors that none uses any more."""
        try:
            steps = store.steps(self._folder)
            for step in sorted(set(steps) - policy.kept(self._rules, steps, costs)):
                store.remove(self._folder, step)
            if any(self._folder.glob("frozen-*")):
                kept = store.readable(self._folder)
                if len(kept) == len(store.steps(self._folder)):  # an unreadable manifest might name any of them
                    frozen.prune(self._folder, {name for saved in kept.values() for name in saved.frozen})
        except OSError as problem:
            console.warn(f"Could not remove an old checkpoint: {problem}")

    def wait(self) -> None:
        """Wait for the save in progress, if there is one, and deal with its outcome."""
        pending = self._pending
        if not pending:
            return
        self._pending = None
        try:
            written = pending.result.result()
        except (NonFinite, Displaced):
            raise
        except FAILURES as problem:
            self._note_failure(pending.step, problem)
        else:
            self._note_success(pending, written)

    def _note_failure(self, step: int, problem: BaseException) -> None:
        """Warn and plan a retry. But stop the run if this attempt has saved nothing, and waiting will not help."""
        self._problem = problem
        self._costs.pop(step, None)
        failure = f"Could not save step {step} in {self._folder}: {with_remedy(problem)}"
        if not self._has_saved and _will_not_pass(problem):
            raise RunError(f"{failure} The run stops, since it could save none of its work. {self.newest()}") from None
        console.warn(f"{failure} Earlier checkpoints are kept, and the next try is in {self._retry_seconds:.0f} s.")
        self._retry_at = self._clock() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)

    def _note_success(self, pending: _PendingSave, written: Written) -> None:
        """Record a finished save, and adapt the interval between saves to what it cost."""
        self.committed = pending.step
        self._has_saved = True
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._may_be_nan &= set(written.manifest.non_finite)
        self.longest = max(self.longest, pending.stall + written.seconds)
        crashes = self._crashes._replace(seconds=self._crashes.seconds + self._clock() - self._began)
        self._interval = policy.best_interval(
            self._rules, crashes, pending.stall + written.busy_seconds, written.seconds
        )
        self._timings = {
            "work/checkpoint_stall_ms": 1e3 * pending.stall,
            "work/checkpoint_write_ms": 1e3 * written.seconds,
        }

    def take_timings(self) -> dict[str, float]:
        """Return the last finished save's timings for the log. Each save's are returned only once."""
        timings = self._timings
        self._timings = {}
        return timings

    def require(self, step: int) -> None:
        """Raise RunError, with the cause, unless the newest checkpoint is that of this step."""
        if self.committed != step:
            cause = f": {with_remedy(self._problem)}" if self._problem else "."
            raise RunError(f"Step {step} could not be saved{cause} {self.newest()}")

    def newest(self) -> str:
        """Return a sentence for messages that names the run's newest checkpoint."""
        if self.committed is None:
            return "The run has no checkpoint."
        return f"The newest checkpoint is that of step {self.committed}."

    def close(self) -> None:
        """Let a save in progress finish, and free the writer's thread and buffers."""
        self._writer.close()
