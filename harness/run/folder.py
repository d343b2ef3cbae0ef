"""A run's folder: its paths, its lock, and finding such folders."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint import store
from harness.checkpoint.manifest import Manifest
from harness.config import yaml_files
from harness.config.settings import Settings, override
from harness.run import history
from harness.run.history import AttemptRecord
from harness.runtime import console, locks
from harness.runtime.errors import InputError, RunError


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def epochs(self) -> Path:
        return self.path / "epochs.csv"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def set_aside(self) -> Path:
        return self.path / "set-aside"

    @property
    def _lock(self) -> Path:
        return self.path / ".lock"

    def is_run(self) -> bool:
        # Many folders have a config.yaml, Hydra's own among them.
        return self.config.is_file() and self.attempts.is_file()

    def is_vacant(self) -> bool:
        """Whether a new run can go here. A kill during `create` leaves nothing that counts."""
        if not self.path.is_dir():
            return not self.path.exists()
        left = [path for path in self.path.iterdir() if not path.name.startswith(".")]
        return all(path == self.attempts and not path.stat().st_size for path in left)

    def create(self, settings: Settings) -> None:
        self.attempts.touch()
        yaml_files.write(self.config, settings)

    def settings(self) -> Settings:
        return yaml_files.read(self.config)

    def history(self) -> list[AttemptRecord]:
        return history.read(self.attempts)

    def numerics(self) -> dict[str, Any]:
        """Those of the latest attempt."""
        return next((attempt.numerics for attempt in reversed(self.history())), {})

    def newest_checkpoint(self) -> Manifest | None:
        """The one to go on from. Damaged ones that are newer are set aside."""
        found = store.newest_good(self.checkpoints, self.set_aside)
        if found is None and (attempts := self.history()):
            first = attempts[0].start_step
            if any(one.start_step > first or one.state in ("finished", "stopped") for one in attempts):
                raise RunError(f"The checkpoints of {self} are gone. Put them back, or start a new run.")
            console.warn(f"{self} has no checkpoint, so it starts again from step {first}.")
        return found

    def resume_command(self) -> str:
        return console.command("train", override("resume", self.path.as_posix()))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the run's one writer. A folder in which no attempt came to begin is not left behind."""
        new = self.is_vacant()
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = locks.acquire(self._lock, timeout=2)  # `status`, and a process just killed, hold it for a moment
        except TimeoutError:
            raise InputError(
                f"{self} is in use by another process. Stop that one first, or watch it with: "
                + console.command("status", self)
            ) from None
        except OSError as problem:
            raise InputError(f"Cannot write to {self}: {problem}. Choose a writable folder.") from None
        try:
            yield
        finally:
            unused = new and not (self.attempts.is_file() and self.attempts.stat().st_size)
            if unused:
                for path in (self.config, self.attempts, self.log):
                    path.unlink(missing_ok=True)
            lock.release()
            if unused:
                with contextlib.suppress(OSError):
                    self._lock.unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()

    def in_use(self) -> bool:
        return locks.is_held(self._lock)


def runs_under(path: Path) -> list[RunFolder]:
    found = []
    for parent, children, _ in os.walk(path):
        children[:] = sorted(name for name in children if not name.startswith("."))
        if (folder := RunFolder(Path(parent))).is_run():
            found.append(folder)
            children.clear()
    return found


def refuse_folder_of_runs(path: Path) -> None:
    if inside := runs_under(path):
        raise InputError(f"{path} is a folder of runs. Name one: {console.some(map(str, inside[::-1]), 3)}")


def open_run(path: str | Path) -> RunFolder:
    folder = RunFolder(Path(path).expanduser())
    if folder.is_run():
        return folder
    if not folder.path.exists():
        raise InputError(f"There is no run at {folder}. To list your runs: {console.command('status')}")
    refuse_folder_of_runs(folder.path)
    raise InputError(f"{folder} is not a run: a run's folder has config.yaml and attempts.jsonl.")


def run_around(path: Path) -> RunFolder | None:
    """The run that a path is, or is a checkpoint of."""
    inside = [path.parent.parent] if path.parent.name == "checkpoints" else []
    return next((folder for folder in map(RunFolder, [path, *inside]) if folder.is_run()), None)
