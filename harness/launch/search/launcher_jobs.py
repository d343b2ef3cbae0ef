"""This module hands a rung's trials to one of Hydra's launcher plugins, such as submitit's for Slurm."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from harness.config import hydra_private
from harness.launch import sweep
from harness.launch.search.request import Request
from harness.launch.search.trial import TrialJob
from harness.launch.sweep import JobRecord, SweepMailbox
from harness.record.ending import Ending
from harness.runtime import console, signals
from harness.runtime.errors import RunError


class LauncherJobs:
    """This runner launches each batch of trials as a sweep's jobs are launched: on Slurm, as one job array."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._mailbox = SweepMailbox(Path(request.composed.hydra.sweep.dir).expanduser().absolute())
        self._mailbox.path.mkdir(parents=True, exist_ok=True)
        self._mailbox.clear()
        self._launched = 0

    def stop(self, number: int) -> None:
        """Tell the running trials to save and stop for signal `number`, and the queued ones not to start."""
        self._mailbox.stop(number)

    def train(self, jobs: Sequence[TrialJob], tick: Callable[[], object]) -> Iterator[tuple[TrialJob, Ending]]:
        """Launch the jobs, wait for them all, and then yield each with its ending. A launcher cannot call `tick`."""
        numbered = dict(enumerate(jobs, self._launched))
        self._launched += len(jobs)
        self._launch(numbered)
        for number, job in numbered.items():
            record = next(iter(self._mailbox.records(number)), JobRecord(number, {}))
            yield job, Ending(record.state, record.cause, record.status)

    def _launch(self, jobs: dict[int, TrialJob]) -> None:
        request = self._request
        task = _LaunchedTrial(frozenset(), self._mailbox, os.getpid(), jobs)
        overrides = [[*request.fixed, *job.trial.overrides] for job in jobs.values()]
        with request.composer.hydra() as hydra:
            try:
                context = hydra_private.context_of(hydra, request.composed)
                launcher = Plugins.instance().instantiate_launcher(context, task, request.composed)
                launcher.launch(overrides, initial_job_idx=min(jobs))
            except signals.Stopped:
                pass  # the launcher ran its jobs in this process, and their records tell of the signal
            except Exception:
                if self._mailbox.stop_signal():
                    return
                # Other jobs of the array may still be running, so the missing trials cannot be ranked as failed.
                console.error(f"The search's launcher failed.\n{traceback.format_exc().rstrip()}")
                raise RunError("The search is interrupted. Run the same command again to continue it.") from None


@dataclass(frozen=True)
class _LaunchedTrial(sweep.Job):
    """Hydra calls this object for each trial. It is stopped, preempted and requeued as a sweep's job is."""

    jobs: dict[int, TrialJob]  # by Hydra's job number

    def train(self, composed: DictConfig, record: JobRecord, typed: set[str]) -> tuple[JobRecord, Ending, set[int]]:
        job = self.jobs[record.number]
        ending, signals_seen = job.train(self.mailbox.stop_signal)
        return record, ending, signals_seen | {ending.status - 128}
