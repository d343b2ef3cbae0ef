"""This module drives a search: it trains the trials that the standings are waiting for, until there are none."""

import contextlib
import dataclasses
import signal
from collections.abc import Sequence
from fractions import Fraction

from harness.launch.search import opening
from harness.launch.search.display import Display
from harness.launch.search.launcher_jobs import LauncherJobs
from harness.launch.search.local_jobs import LocalJobs
from harness.launch.search.opening import OpenSearch
from harness.launch.search.request import Request
from harness.launch.search.trial import TrialJob
from harness.record import mirror_progress
from harness.record.ending import Ending
from harness.record.search import halving, trial_curve
from harness.record.search.halving import Standing, Standings
from harness.record.search.plan import SearchFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError, RunError

FAILURES_BEFORE_GIVING_UP = 3  # with one cause, and before any trial has started


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An outcome says how a `search` command has left its search."""

    folder: SearchFolder
    standings: Standings
    status: int  # the command's exit status


def run(request: Request, command: str) -> Outcome:
    """Start or continue the search, and train until it is over or a signal stops it. `command` goes on record."""
    with opening.opened(request, command) as search:
        return _Driver(request, search).run()


class _Driver:
    """The driver remembers nothing that a kill could lose: after each trial it reads that trial's folder again."""

    def __init__(self, request: Request, search: OpenSearch) -> None:
        self._typed = request.typed_keys
        self._folder = search.folder
        self._plan = search.plan
        self._configs = search.configs
        self._curves = [trial_curve.read(search.folder.run_of(trial)) for trial in search.plan.trials]
        self._stop_signal = 0
        self._has_trouble = False  # whether a job has ended badly, even if its trial has got to the rung
        self._has_warned_of_evaluations = False
        self._runner: LocalJobs | LauncherJobs
        if request.has_launcher:
            self._runner = LauncherJobs(request)
        else:
            self._runner = LocalJobs(request.options.jobs or 1, search.configs[0].device, search.plan.threads)

    def run(self) -> Outcome:
        threads = console.count(self._plan.threads, "thread")
        console.say(f"Search {self._folder}: {console.count(len(self._plan.trials), 'trial')} of {threads} each")
        signals.handle_all(self._on_signal)
        with contextlib.closing(Display(self._configs[0].log.progress)) as display:
            while not self._stop_signal and (standings := self._standings()).open_rung:
                display.begin_rung(standings)
                self._train([self._job(standing, standings.open_rung.part) for standing in standings.waiting], display)
            self._complete_mirror()
        standings = self._standings()
        if self._stop_signal:
            return Outcome(self._folder, standings, 128 + self._stop_signal)
        return Outcome(self._folder, standings, 1 if self._has_trouble or not standings.winner else 0)

    def _standings(self) -> Standings:
        return halving.standings(self._folder, self._plan, self._curves)

    def _job(self, standing: Standing, part: Fraction) -> TrialJob:
        return TrialJob(standing.trial, self._configs[standing.trial.number], self._typed, part)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._stop_signal:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the trials
        self._stop(number)

    def _stop(self, number: int) -> None:
        self._stop_signal = self._stop_signal or number
        self._runner.stop(self._stop_signal)

    def _train(self, jobs: Sequence[TrialJob], display: Display) -> None:
        """Train some jobs. Afterwards each of their trials is at its rung, has diverged, or is on record as failed."""
        for job, ending in self._runner.train(jobs, display.tick):
            curve = trial_curve.read(job.folder)
            self._curves[job.trial.number] = curve
            if ending.status > 128:
                self._stop(ending.status - 128)
            is_settled = curve.has_reached(job.part) or curve.diverged_at is not None
            if not is_settled and self._stop_signal:
                continue
            if not is_settled:
                self._record_failure(job, ending)
            elif 0 < ending.status <= 128 and curve.diverged_at is None:  # such as a mirror that got no checkpoint
                self._has_trouble = True
            display.end_trial(job.trial, self._standings())
            self._warn_if_never_paused(job)

    def _record_failure(self, job: TrialJob, ending: Ending) -> None:
        """Rank a trial last for the rest of this command. Give up if it seems that no trial can work."""
        self._has_trouble = True
        failures = {**self._plan.failures, job.trial.name: ending.cause}
        self._plan = dataclasses.replace(self._plan, failures=failures)
        self._folder.write(self._plan)
        same_cause = [cause for cause in failures.values() if cause == ending.cause]
        is_hopeless = len(same_cause) >= min(FAILURES_BEFORE_GIVING_UP, len(self._curves))
        if is_hopeless and not any(self._folder.run_of(trial).history() for trial in self._plan.trials):
            error = InputError if ending.status == InputError.status else RunError
            raise error(f"The search gives up, since none of its first trials could start: {ending.cause}")

    def _warn_if_never_paused(self, job: TrialJob) -> None:
        """Warn once if a trial ran past its rung to its end, because no evaluation came in between."""
        curve = self._curves[job.trial.number]
        ran_through = curve.finished and curve.step == curve.pause_step(job.part) == curve.total_steps
        if job.part < 1 and ran_through and not self._has_warned_of_evaluations:
            self._has_warned_of_evaluations = True
            console.warn(
                f"{job.trial.name} had no evaluation between its rung and its end, so pruning it saves nothing. "
                "Search with more epochs, or with a lower eval.every_steps."
            )

    def _complete_mirror(self) -> None:
        """Open each trial again whose upload a kill has cut short. That trains nothing, and sends what is missing."""
        if self._stop_signal or not self._configs[0].run.mirror:
            return
        jobs = []
        for standing in self._standings().trials:
            job = self._job(standing, standing.rung.part)
            sent = mirror_progress.read(standing.run) or {"url": None, "step": None, "problem": None}
            is_behind = (sent["url"], sent["step"]) != (job.config.run.mirror, standing.curve.saved_step)
            # A diverged trial is left out: another machine finds out again what became of it.
            if standing.state not in ("finished", "pruned") or not (is_behind or sent["problem"]):
                continue
            if standing.state == "pruned":  # an unfinished run is sent only during an attempt, so make one of no steps
                paused = dataclasses.replace(job.config.trainer, stop_at=standing.curve.saved_step)
                job = dataclasses.replace(job, config=dataclasses.replace(job.config, trainer=paused))
            jobs.append(job)
        if jobs:
            for _, ending in self._runner.train(jobs, lambda: None):
                self._has_trouble = self._has_trouble or bool(ending.status)
