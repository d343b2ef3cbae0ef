"""An attempt's checkpoints: when one is due, what a failed one means, and pruning."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from harness.checkpoint import policy, store
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.writer import FAILURES, NonFinite, Writer
from harness.metrics.best import BestTracker
from harness.run.options import RunOptions
from harness.runtime import console
from harness.runtime.errors import RunError

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0


class Saver:
    def __init__(self, options: RunOptions, ranking: BestTracker, restored: Manifest | None, buffers: set[str]) -> None:
        self._folder, self._rules, self._heartbeat = options.folder.checkpoints, options.checkpoint, options.heartbeat
        self._ranking = ranking
        self._writer = Writer(self._folder, options.ranks.new_host_group() if options.sharded else None)
        self.committed = restored.step if restored else None
        self.cost: dict[str, float] = {}  # of the last save, once it is done
        self._may_be_infinite = set(restored.non_finite) if restored else buffers  # such as attention masks
        self._costs: dict[int, float] = {}
        if options.ranks.leads and self._rules.keep_best:
            for step, found in store.readable(self._folder).items():
                self._rank(step, found.notes.get("scores", {}))
        self._writing: tuple[int, Future[tuple[Manifest, float]], float] | None = None
        self._saved_at = time.monotonic()
        self._problem: BaseException | None = None
        self._retry_at, self._retry_seconds = math.inf, FIRST_RETRY_SECONDS

    def _rank(self, step: int, scores: Mapping[str, float]) -> None:
        if (cost := self._ranking.cost(scores)) is not None:
            self._costs[step] = cost

    def is_due(self, step: int, scores: Mapping[str, float]) -> bool:
        if self._writing and self._writing[1].done():
            self.wait()
        now = time.monotonic()
        if policy.is_due(self._rules, step, now - self._saved_at) or now >= self._retry_at:
            return True
        cost = self._ranking.cost(scores) if scores else None
        return cost is not None and step in policy.best({**self._costs, step: cost}, self._rules.keep_best)

    def save(
        self, capture: Callable[[], tuple[Manifest, dict[str, torch.Tensor]]], before_commit: Callable[[], Any]
    ) -> None:
        """Start writing. The save before must be over."""
        began = time.monotonic()
        content, tensors = capture()
        self._rank(content.step, content.notes["scores"])
        self._costs = {step: self._costs[step] for step in policy.best(self._costs, self._rules.keep_best + 1)}
        costs = dict(self._costs)
        future = self._writer.write(content, tensors, self._may_be_infinite, before_commit, lambda: self._prune(costs))
        self._saved_at, self._retry_at = time.monotonic(), math.inf
        self._writing = content.step, future, self._saved_at - began

    def _prune(self, costs: Mapping[int, float]) -> None:
        try:
            steps = store.steps(self._folder)
            for step in sorted(set(steps) - policy.kept(self._rules, steps, costs)):
                store.remove(self._folder, step)
        except OSError as problem:
            console.warn(f"Could not remove an old checkpoint: {problem}")

    def wait(self) -> None:
        """Wait for the save in progress. A failing disk gets a warning, and another try later."""
        if not self._writing:
            return
        (step, future, stall), self._writing = self._writing, None
        try:
            with self._heartbeat.patient():
                content, seconds = future.result()
        except NonFinite:
            raise
        except FAILURES as problem:
            self._problem = problem
            self._costs.pop(step, None)
            console.warn(
                f"Could not save step {step} in {self._folder}: {problem}. Earlier checkpoints are kept. "
                f"Make room there; the next try is in {self._retry_seconds:.0f} s."
            )
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
            return
        self.committed, self._retry_seconds = step, FIRST_RETRY_SECONDS
        self._may_be_infinite &= set(content.non_finite)
        self.cost = {"work/checkpoint_stall_ms": 1e3 * stall, "work/checkpoint_write_ms": 1e3 * seconds}

    def require(self, step: int) -> None:
        if self.committed != step:
            raise RunError(f"Step {step} could not be saved: {self._problem}. {self.fallback()}")

    def fallback(self) -> str:
        if self.committed is None:
            return "The run has no checkpoint."
        return f"The newest checkpoint is that of step {self.committed}."

    def close(self) -> None:
        self._writer.close()
