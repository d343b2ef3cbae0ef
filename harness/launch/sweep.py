"""This module is `train -m`: it runs Hydra's launchers and sweepers, with each job a supervised run of its own."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from harness.config import compose
from harness.config.compose import Composer
from harness.config.settings import flatten, override
from harness.config.validate import resolve, validate
from harness.launch import saved_runs, single
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import TrainerAttempts
from harness.record import status
from harness.record.ending import Ending, ending_of
from harness.record.folder import RunFolder
from harness.runtime import console, files, signals
from harness.runtime.errors import HarnessError, InputError


@dataclass(frozen=True)
class JobRecord:
    """A job record tells the sweep which values a job had, where its run is, and how it ended."""

    number: int
    values: dict[str, Any]
    folder: str | None = None
    state: str = "crashed"  # until the job says otherwise
    cause: str = "its process was lost"
    status: int = 1


@dataclass(frozen=True)
class SweepMailbox:
    """The mailbox is a folder through which a sweep and its jobs, on any machine, share job records and a stop."""

    path: Path

    def clear(self) -> None:
        """Remove what an earlier sweep left in the same folder."""
        for stale in [*self.path.glob("job-*.json"), *self.path.glob("stop")]:
            stale.unlink()

    def stop(self, number: int) -> None:
        """Tell every job that signal `number` has stopped the sweep."""
        with contextlib.suppress(OSError):
            files.write_whole(self.path / "stop", str(number).encode())

    def stop_signal(self) -> int:
        """Return the number of the signal that has stopped the sweep, or 0."""
        try:
            return int((self.path / "stop").read_text())
        except (OSError, ValueError):
            return 0

    def write(self, record: JobRecord) -> None:
        files.write_whole(self.path / f"job-{record.number}.json", json.dumps(vars(record)).encode())

    def records(self, number: int | str = "*") -> list[JobRecord]:
        """Return the records of all jobs in their order, or only the record of job `number`."""
        records = [JobRecord(**json.loads(path.read_bytes())) for path in self.path.glob(f"job-{number}.json")]
        return sorted(records, key=lambda record: record.number)


@dataclass(frozen=True)
class Job:
    """Hydra calls this object once for each job, in the sweep's own process, in a worker or on a cluster."""

    fixed_keys: frozenset[str]  # those of the overrides that are not swept
    mailbox: SweepMailbox
    sweep_pid: int

    def __call__(self, composed: DictConfig) -> float | None:
        """Train the job, and return its score for a sweeper. A failure goes to the mailbox, and is not raised."""
        in_sweep_process = os.getpid() == self.sweep_pid
        under_submitit = "SUBMITIT_EXECUTOR" in os.environ
        if not (in_sweep_process or under_submitit):
            signals.handle_all(lambda *_: None)  # if an idle worker died of Ctrl-C, joblib would kill the rest
        record, signals_seen = self._train_and_record(composed)
        if under_submitit and record.state != "finished" and self._is_preempted(signals_seen):
            signal.raise_signal(signal.SIGUSR2)  # now that the run is saved, submitit's handler requeues the job
        if record.status > 128 and (in_sweep_process or not under_submitit):
            self.mailbox.stop(record.status - 128)
        if in_sweep_process and (number := self.mailbox.stop_signal()):
            raise signals.Stopped(number)
        if record.status or not record.folder:
            return None
        return status.score(status.of(RunFolder(Path(record.folder))))

    def _train_and_record(self, composed: DictConfig) -> tuple[JobRecord, set[int]]:
        """Train the job, and return its final record and the stop signals that it received."""
        hydra = HydraConfig.get()
        overrides = {parsed.key_or_group: parsed for parsed in compose.parse(hydra.overrides.task)}
        swept = {key: parsed.value() for key, parsed in overrides.items() if key not in self.fixed_keys}
        record = JobRecord(int(hydra.job.num), swept)
        signals_seen: set[int] = set()
        try:
            if number := self.mailbox.stop_signal():
                raise signals.Stopped(number)
            record, ending, signals_seen = self.train(composed, record, set(overrides))
        except (HarnessError, signals.Stopped) as problem:
            ending = ending_of(problem)
            if isinstance(problem, HarnessError):
                console.error(str(problem))
        record = dataclasses.replace(record, state=ending.state, cause=ending.cause, status=ending.status)
        self.mailbox.write(record)
        return record, signals_seen

    def train(self, composed: DictConfig, record: JobRecord, typed: set[str]) -> tuple[JobRecord, Ending, set[int]]:
        """Find or start the job's run, and train it. Return its record, its ending and the stop signals seen."""
        config = validate(resolve(composed))
        config = single.with_forked_settings(config, typed, config.recovery.enabled)
        flat = flatten(dataclasses.asdict(config))
        config.run.sweep = {key: flat.get(key, value) for key, value in record.values.items()}
        config, folder = single.choose_run(config, typed, known=self._folder_before_requeue(record.number))
        record = dataclasses.replace(record, folder=str(folder))
        self.mailbox.write(record)
        supervisor = Supervisor(TrainerAttempts(config, folder), self.mailbox.stop_signal)
        ending = single.train(config, folder, supervisor)
        return record, ending, supervisor.signals.seen | {ending.status - 128}

    def _folder_before_requeue(self, number: int) -> RunFolder | None:
        """Return the folder that job `number` trained in before it was requeued, or None on its first start."""
        return next((RunFolder(Path(record.folder)) for record in self.mailbox.records(number) if record.folder), None)

    def _is_preempted(self, signals_seen: Collection[int]) -> bool:
        """Return whether the cluster, and not the user, has stopped this job.

        Slurm warns of a time-out with submitit's SIGUSR2. It preempts with SIGTERM, which `scancel` sends too.
        """
        if signal.SIGUSR2 in signals_seen:
            return True
        return signal.SIGTERM in signals_seen and not self.mailbox.stop_signal() and not _is_cancelled_in_slurm()


def _is_cancelled_in_slurm() -> bool:
    """Return whether Slurm's accounting says that this job was cancelled. Without an answer, it was not."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return False
    query = ["sacct", "--jobs", job_id, "--allocations", "--noheader", "--parsable2", "--format", "JobIDRaw,State"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    # The id of an array's last task is also that of the array, whose other tasks are then listed too.
    return any(line.startswith(f"{job_id}|CANCELLED") for line in answer.splitlines())


def run(composer: Composer, overrides: Sequence[str]) -> tuple[list[JobRecord], int]:
    """Run every job, and return their records and the exit status of the whole sweep."""
    composed = composer.compose(overrides, RunMode.MULTIRUN)
    parsed_overrides = compose.parse(overrides)
    swept_keys = {parsed.key_or_group for parsed in parsed_overrides if parsed.is_sweep_override()}
    fixed_keys = frozenset(parsed.key_or_group for parsed in parsed_overrides if not parsed.is_sweep_override())
    _require_sweepable(composed, swept_keys)
    _warn_if_search_restarts(composed)
    mailbox = SweepMailbox(Path(composed.hydra.sweep.dir).expanduser().absolute())
    mailbox.clear()
    hydra_overrides = [text for text in overrides if not text.startswith(("hydra.sweep.dir=", "hydra.mode="))]
    hydra_overrides += [override("hydra.sweep.dir", str(mailbox.path)), "hydra.mode=MULTIRUN"]

    def post_stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and mailbox.stop_signal():
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the jobs
        mailbox.stop(number)
        if not mailbox.stop_signal():  # the sweep has not made its folder yet
            raise signals.Stopped(number)

    signals.handle_all(post_stop)
    hydra_failed = False
    try:
        with composer.hydra() as hydra:
            hydra.multirun(composer.config_name, Job(fixed_keys, mailbox, os.getpid()), hydra_overrides)
    except signals.Stopped as stopped:
        return mailbox.records(), 128 + stopped.number
    except Exception:
        if not mailbox.records():
            raise
        hydra_failed = True
        # If every job failed, the sweeper only complains of having no score, and the jobs' errors say more.
        if not mailbox.stop_signal() and any(record.status == 0 for record in mailbox.records()):
            console.error(f"The sweep's launcher or sweeper failed.\n{traceback.format_exc().rstrip()}")
    records = mailbox.records()
    if number := mailbox.stop_signal():
        return records, 128 + number
    if all(record.status == InputError.status for record in records):
        return records, InputError.status
    return records, 1 if hydra_failed or any(record.status for record in records) else 0


def _require_sweepable(composed: DictConfig, swept_keys: set[str]) -> None:
    if saved_runs.has_other_ranks():
        raise InputError("A sweep cannot run under torchrun. Start one torchrun for each job.")
    if composed.run.dir is not None or saved_runs.named_run(composed.resume) or swept_keys & {"run.dir", "resume"}:
        raise InputError("Each job of a sweep has a folder of its own. Use run.root, and resume=true or auto.")


def _warn_if_search_restarts(composed: DictConfig) -> None:
    """Warn if the command asks to resume, and its sweeper, such as Optuna's, keeps no trials to resume from."""
    sweeper = composed.hydra.sweeper
    resumes = str(composed.resume).lower() != "false"
    if resumes and "storage" in sweeper and not (sweeper.storage and sweeper.study_name):
        console.warn(
            "This search begins again, because its trials are not stored. To have it continue, set "
            "hydra.sweeper.storage and hydra.sweeper.study_name. A search that a kill does not change at all is: "
            + console.command("search", "--help")
        )
