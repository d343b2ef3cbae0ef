"""`train -m`: Hydra's launchers and sweepers, with each job a run of its own."""

import contextlib
import dataclasses
import json
import os
import signal
import traceback
from collections.abc import Sequence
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
    number: int
    values: dict[str, Any]
    folder: str | None = None
    state: str = "crashed"  # until the job says otherwise
    cause: str = "its process was lost"
    status: int = 1


@dataclass(frozen=True)
class Desk:
    """The folder through which a sweep and its jobs, on whatever machine, tell each other things."""

    path: Path

    def stop(self, number: int) -> None:
        with contextlib.suppress(OSError):
            files.write_whole(self.path / "stop", str(number).encode())

    def stopped(self) -> int:
        try:
            return int((self.path / "stop").read_text())
        except (OSError, ValueError):
            return 0

    def write(self, record: JobRecord) -> None:
        files.write_whole(self.path / f"job-{record.number}.json", json.dumps(vars(record)).encode())

    def records(self, number: int | str = "*") -> list[JobRecord]:
        found = (JobRecord(**json.loads(path.read_bytes())) for path in self.path.glob(f"job-{number}.json"))
        return sorted(found, key=lambda record: record.number)


@dataclass(frozen=True)
class Job:
    """Hydra's task function. It returns the job's score, for a sweeper to use, and never raises a fault."""

    fixed: frozenset[str]  # the overrides that every job has
    desk: Desk
    sweep_process: int

    def __call__(self, composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        overrides = compose.parse(hydra.overrides.task)
        varied = [one for one in overrides if one.key_or_group not in self.fixed]
        record = JobRecord(int(hydra.job.num), {one.key_or_group: one.value() for one in varied})
        in_sweep, on_cluster = os.getpid() == self.sweep_process, "SUBMITIT_EXECUTOR" in os.environ
        if not (in_sweep or on_cluster):
            signals.handle_all(lambda *_: None)  # if an idle worker died of Ctrl-C, joblib would kill the rest
        seen: set[int] = set()
        try:
            if number := self.desk.stopped():
                raise signals.Stopped(number)
            record, ending, seen = self._train(composed, record, {one.key_or_group for one in overrides})
        except (HarnessError, signals.Stopped) as problem:
            ending = ending_of(problem)
            if isinstance(problem, HarnessError):
                console.error(str(problem))
        self.desk.write(dataclasses.replace(record, state=ending.state, cause=ending.cause, status=ending.status))
        if on_cluster and signal.SIGUSR2 in seen and ending.state != "finished":
            signal.raise_signal(signal.SIGUSR2)  # now that the run is saved, submitit may requeue it
        if ending.status > 128 and (in_sweep or not on_cluster):
            self.desk.stop(ending.status - 128)
        if (number := self.desk.stopped()) and in_sweep:
            raise signals.Stopped(number)
        if ending.status or not record.folder:
            return None
        return status.score(status.of(RunFolder(Path(record.folder))))

    def _train(self, composed: DictConfig, record: JobRecord, typed: set[str]) -> tuple[JobRecord, Ending, set[int]]:
        config = validate(resolve(composed))
        config = single.with_forked_settings(config, typed, config.recovery.enabled)
        flat = flatten(dataclasses.asdict(config))
        config.run.sweep = {key: flat.get(key, value) for key, value in record.values.items()}
        earlier = [RunFolder(Path(one.folder)) for one in self.desk.records(record.number) if one.folder]
        config, folder = single.choose_run(config, typed, known=next(iter(earlier), None))  # a requeued job was here before
        self.desk.write(record := dataclasses.replace(record, folder=str(folder)))
        watcher = Supervisor(TrainerAttempts(config, folder), self.desk.stopped)
        ending = single.train(config, folder, watcher)
        return record, ending, watcher.signals.seen | {ending.status - 128}


def run(composer: Composer, overrides: Sequence[str]) -> tuple[list[JobRecord], int]:
    """Run every job. Gives their records, and the exit status of the whole."""
    composed = composer.compose(overrides, RunMode.MULTIRUN)
    parsed = compose.parse(overrides)
    _require_sweepable(composed, {one.key_or_group for one in parsed if one.is_sweep_override()})
    desk = Desk(Path(composed.hydra.sweep.dir).expanduser().absolute())
    for stale in [*desk.path.glob("job-*.json"), *desk.path.glob("stop")]:
        stale.unlink()
    job = Job(frozenset(one.key_or_group for one in parsed if not one.is_sweep_override()), desk, os.getpid())
    own = [override("hydra.sweep.dir", str(desk.path)), "hydra.mode=MULTIRUN"]
    kept = [line for line in overrides if not line.startswith(("hydra.sweep.dir=", "hydra.mode="))]

    def stop(number: int, frame: object) -> None:
        if number == signal.SIGINT and desk.stopped():
            raise KeyboardInterrupt
        desk.stop(number)
        if not desk.stopped():  # the sweep has not made its folder yet
            raise signals.Stopped(number)

    signals.handle_all(stop)
    broke = False
    try:
        with composer.hydra() as hydra:
            hydra.multirun(composer.config_name, job, [*kept, *own])
    except signals.Stopped as stopped:
        return desk.records(), 128 + stopped.number
    except Exception:
        if not desk.records():
            raise
        broke = True
        if not desk.stopped() and any(not record.status for record in desk.records()):
            console.error(f"The sweep's launcher or sweeper failed.\n{traceback.format_exc().rstrip()}")
    records = desk.records()
    if number := desk.stopped():
        return records, 128 + number
    if all(record.status == InputError.status for record in records):
        return records, InputError.status
    return records, int(broke or any(record.status for record in records))


def _require_sweepable(composed: DictConfig, swept: set[str]) -> None:
    if saved_runs.has_other_ranks():
        raise InputError("A sweep cannot run under torchrun. Start one torchrun for each job.")
    if composed.run.dir is not None or saved_runs.named_run(composed.resume) or swept & {"run.dir", "resume"}:
        raise InputError("Each job of a sweep has a folder of its own. Use run.root, and resume=true or auto.")
    sweeper = composed.hydra.sweeper
    if (
        "storage" in sweeper
        and str(composed.resume).lower() != "false"
        and not (sweeper.storage and sweeper.study_name)
    ):
        console.warn(
            "This search begins again, because its trials are not stored. To have it continue, set "
            "hydra.sweeper.storage and hydra.sweeper.study_name."
        )
