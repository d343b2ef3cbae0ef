"""A run's checkpoints: when one is due, what a failed one means, and what to keep."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import torch

from harness.checkpoint import frozen, policy, store, tree
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.state import State
from harness.checkpoint.writer import FAILURES, Writer, Written
from harness.config.schema import CheckpointConfig
from harness.runtime import console
from harness.runtime.errors import Displaced, NonFinite, RunError
from harness.runtime.ranks import Ranks

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
GUESSED_COST_SECONDS = 0.05  # of a save, until this attempt has timed one


class Snapshot(NamedTuple):
    content: Manifest
    tensors: dict[str, torch.Tensor]
    began: float  # when the loop stopped for it


class _Writing(NamedTuple):
    step: int
    result: "Future[Written]"
    stall: float  # seconds for which the loop waited


class Checkpointer:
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
    ) -> None:
        """`cost` turns a step's evaluation into a number of which less is better."""
        self._folder, self._rules, self._cost, self._clock = folder, rules, cost, clock
        state = state or State()
        self._writer = Writer(folder, state, resumed, shard_ranks)
        self.longest = 0.0  # seconds of a whole save
        self._writing: _Writing | None = None
        self.committed = resumed.step if resumed else None
        self._timings: dict[str, float] = {}  # of the last save, once it is done
        buffers = (tree.child(name, key) for name, keys in state.buffers().items() for key in keys)
        self._may_be_nan = set(resumed.non_finite if resumed else buffers)  # buffers that were so from the start
        self._costs: dict[int, float] = {}
        for step, found in store.readable(folder).items() if rules.keep_best else ():
            self.rank(step, found.notes.scores)
            if best := found.notes.best:  # its evaluation may have come after its checkpoint
                self.rank(best["step"], {best["monitor"]: best["value"]})
        self._saved_at = self._began = clock()
        self._crashes = crashes or policy.Crashes()
        self._interval = policy.best_interval(self._crashes, GUESSED_COST_SECONDS, 0)
        self._problem: BaseException | None = None
        self._retry_at, self._retry_seconds = math.inf, FIRST_RETRY_SECONDS

    def rank(self, step: int, evaluation: Mapping[str, float]) -> None:
        if (cost := self._cost(evaluation)) is not None:
            self._costs[step] = cost

    def is_due(self, step: int) -> bool:
        """Whether a routine save is."""
        if self._writing and self._writing.result.done():
            self.wait()
        now = self._clock()
        return policy.is_due(self._rules, step, now - self._saved_at, self._interval) or now >= self._retry_at

    def is_wanted(self, step: int, evaluation: Mapping[str, float]) -> bool:
        """Whether this very step is one to keep."""
        if policy.is_milestone(self._rules, step):
            return True
        cost = self._cost(evaluation) if evaluation else None
        return cost is not None and step in policy.best({**self._costs, step: cost}, self._rules.keep_best)

    def save(self, snapshot: Snapshot, before_commit: Callable[[], object]) -> None:
        """Start writing. The save before must be over."""
        content, tensors, began = snapshot
        self.rank(content.step, content.notes.scores)
        self._costs = {step: self._costs[step] for step in policy.best(self._costs, self._rules.keep_best + 1)}
        costs = dict(self._costs)
        result = self._writer.write(content, tensors, self._may_be_nan, before_commit, lambda: self._prune(costs))
        self._saved_at, self._retry_at = self._clock(), math.inf
        self._writing = _Writing(content.step, result, self._saved_at - began)

    def _prune(self, costs: Mapping[int, float]) -> None:
        try:
            steps = store.steps(self._folder)
            for step in sorted(set(steps) - policy.kept(self._rules, steps, costs)):
                store.remove(self._folder, step)
            if any(self._folder.glob("frozen-*")):
                kept = store.readable(self._folder)
                if len(kept) == len(store.steps(self._folder)):
                    frozen.prune(self._folder, {name for one in kept.values() for name in one.frozen})
        except OSError as problem:
            console.warn(f"Could not remove an old checkpoint: {problem}")

    def wait(self) -> None:
        """Wait for the save in progress. A failing disk gets a warning, and another try later."""
        if not self._writing:
            return
        (step, result, stall), self._writing = self._writing, None
        try:
            content, seconds, busy = result.result()
        except (NonFinite, Displaced):
            raise
        except FAILURES as problem:
            self._problem = problem
            self._costs.pop(step, None)
            console.warn(
                f"Could not save step {step} in {self._folder}: {problem}. Earlier checkpoints are kept. "
                f"Make room there; the next try is in {self._retry_seconds:.0f} s."
            )
            self._retry_at = self._clock() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
            return
        self.committed, self._retry_seconds = step, FIRST_RETRY_SECONDS
        self._may_be_nan &= set(content.non_finite)
        self.longest = max(self.longest, stall + seconds)
        crashes = self._crashes._replace(seconds=self._crashes.seconds + self._clock() - self._began)
        self._interval = policy.best_interval(crashes, stall + busy, seconds)
        self._timings = {"work/checkpoint_stall_ms": 1e3 * stall, "work/checkpoint_write_ms": 1e3 * seconds}

    def take_timings(self) -> dict[str, float]:
        timings, self._timings = self._timings, {}
        return timings

    def require(self, step: int) -> None:
        if self.committed != step:
            raise RunError(f"Step {step} could not be saved: {self._problem}. {self.newest()}")

    def newest(self) -> str:
        if self.committed is None:
            return "The run has no checkpoint."
        return f"The newest checkpoint is that of step {self.committed}."

    def close(self) -> None:
        self._writer.close()
