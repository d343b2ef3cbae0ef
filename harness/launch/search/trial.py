"""This module trains one trial up to a rung, as an ordinary supervised run that pauses there."""

import contextlib
import dataclasses
import functools
import io
import logging
import sys
import time
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.launch import single
from harness.launch.supervision.child import POLL_SECONDS, PendingStop
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import TrainerAttempts
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.record.search import trial_curve
from harness.record.search.plan import Trial
from harness.run.stop import Stop, obey
from harness.runtime import console, signals
from harness.runtime.errors import InputError, NonFinite
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import trainer

PAUSE_CAUSE = "a rung of the search"


@dataclass(frozen=True)
class TrialJob:
    """A job is the work of taking one trial to one rung. It can be sent to another process or machine."""

    trial: Trial
    config: Config
    typed: frozenset[str]  # the keys that the command sets
    part: Fraction  # of the trial's length

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.config.run.dir)))

    def train(self, also_stop: PendingStop) -> tuple[Ending, set[int]]:
        """Train the trial to its rung. Return how that ended, and the stop signals that this process received."""
        with console.showing(logging.WARNING):
            self._wait_for_folder(also_stop)
            config = single.with_forked_settings(self.config, self.typed, in_child=True)
            # The trial has its place in the mirror already. As a sweep's job, it would be given another.
            config, folder = single.choose_run(_with_sweep(config, None), self.typed)
            config = _with_sweep(config, self.config.run.sweep)
            supervisor = Supervisor(_AttemptsToRung(config, folder, self.part), also_stop)
            return single.train(config, folder, supervisor), supervisor.signals.seen

    def _wait_for_folder(self, also_stop: PendingStop) -> None:
        """Wait while another process trains this trial, as a cluster's job does after its search was killed."""
        warn_at = time.monotonic() + 5
        while self.folder.in_use() and not also_stop():
            if time.monotonic() > warn_at:
                console.warn(f"{self.folder} is in use by another process. The search waits for that to end.")
                warn_at = float("inf")
            time.sleep(POLL_SECONDS)
        if number := also_stop():
            raise signals.Stopped(number)


def _with_sweep(config: Config, values: dict[str, Any] | None) -> Config:
    return dataclasses.replace(config, run=dataclasses.replace(config.run, sweep=values))


class _AttemptsToRung(TrainerAttempts):
    """These attempts pause at a rung. A run that is there, or has diverged, gets none without `trainer.stop_at`."""

    def __init__(self, config: Config, folder: RunFolder, part: Fraction) -> None:
        super().__init__(config, folder, functools.partial(_attempt, folder, part))
        self._part = part

    def make(self, pending_stop: PendingStop) -> Ending:
        # The run may just have come from its mirror, or the last attempt may have crashed after it saved at the rung.
        curve = trial_curve.read(self.folder)
        is_done = curve.has_reached(self._part) or curve.diverged_at is not None
        if is_done and self._config.trainer.stop_at is None:
            return Ending("stopped", PAUSE_CAUSE, 0)
        return super().make(pending_stop)


def _attempt(folder: RunFolder, part: Fraction, config: Config, heartbeat: Heartbeat) -> None:
    """Make one attempt, in the supervisor's child. Its messages go to train.log, and only warnings to the terminal."""
    stdout: Any = _NoTerminal(sys.stdout)
    try:
        with console.showing(logging.WARNING), contextlib.redirect_stdout(stdout):
            trainer.train(config, folder, heartbeat, Ranks(), functools.partial(_pause_at_rung, part))
    except NonFinite:
        # A search expects some trials to diverge, and gives each one line. This process ends with the diagnosis,
        # which still goes to train.log.
        sys.stderr = io.StringIO()
        raise


class _NoTerminal:
    """This wrapper denies that a stream is a terminal, so that a trial draws no bar over that of the search."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _pause_at_rung(part: Fraction, training: trainer.Trainer) -> None:
    """Pause the run if the step that has just ended is its first validated one at or after the rung."""
    run = training.run
    if not run.notes.scores:
        return
    if not any(map(trial_curve.is_validation, run.notes.scores)):
        raise InputError("This trial has no validation data to be ranked on. Keep data.val_fraction above 0.")
    patience = training.config.eval.patience
    is_over = run.step == training.plan.total or (patience and run.best.since_best >= patience)
    if not is_over and run.step >= trial_curve.rung_step(run.origin.step, training.plan.total, part):
        obey(run.stop(Stop(cause=PAUSE_CAUSE)))
        run.seed_next_step()
