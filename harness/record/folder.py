"""A run's folder: its paths, its lock, and finding such folders."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.config import yaml_files
from harness.config.settings import Settings, override
from harness.record import checkpoints, history
from harness.record.checkpoints import NewestGood
from harness.record.history import AttemptRecord
from harness.runtime import console, locks
from harness.runtime.errors import Displaced, InputError, RunError


@dataclass(frozen=True)
class RunFolder:
    path: Path
    url: str | None = None  # of the mirror that this is a temporary copy of
    _claim: list[int] = field(default_factory=list, compare=False)  # the inode of the lock file, while it is held

    def __str__(self) -> str:
        return self.url or str(self.path)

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
    def code(self) -> Path:
        return self.path / "code"

    @property
    def fork_source(self) -> Path:
        """The state of a fork's parent at a step that had to be recomputed, until the fork has its own checkpoint."""
        return self.path / ".parent"

    @property
    def set_aside(self) -> Path:
        return self.path / "set-aside"

    @property
    def incoming(self) -> Path:
        """What is being fetched from the mirror."""
        return self.path / ".incoming"

    @property
    def mirror_progress(self) -> Path:
        return self.path / ".mirror.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def is_run(self) -> bool:
        # Many folders have a config.yaml, Hydra's own among them.
        config, attempts = self.config.is_file(), self.attempts.is_file()
        return (config and attempts) or ((config or attempts) and bool(store.steps(self.checkpoints)))

    def is_vacant(self) -> bool:
        """Whether a new run can go here. A kill during `create` leaves nothing that counts."""
        if not self.path.is_dir():
            return not self.path.exists()
        left = [path for path in self.path.iterdir() if not path.name.startswith(".")]
        return all(path == self.attempts and not path.stat().st_size for path in left)

    def create(self, settings: Settings) -> None:
        self.attempts.touch()
        yaml_files.write(self.config, settings)

    def settings(self, one_of_many: bool = False) -> Settings:
        settings = (yaml_files.read_one_of_many if one_of_many else yaml_files.read)(self.config)
        if isinstance(settings.get("run"), dict):
            settings["run"].setdefault("data_version", 1)  # it was written before there was another
        return settings

    def history(self) -> list[AttemptRecord]:
        return history.read(self.attempts)

    def identity(self) -> str | None:
        """The same in every copy of the run. A run from before there were ids goes by the moment of its birth."""
        first = next(iter(self.history()), None)
        return (first.run or xxhash.xxh3_128_hexdigest(first.started.encode())) if first else None

    def is_same_run(self, other: "RunFolder") -> bool:
        return self.identity() == other.identity()

    def numerics(self) -> dict[str, Any]:
        """Those of the latest attempt."""
        return next((attempt.numerics for attempt in reversed(self.history())), {})

    def check_owner(self) -> Callable[[Manifest], None]:
        """Return a function that raises `Damaged` for the manifest of another run's checkpoint.

        If no checkpoint has this run's id, it accepts them all: it is more likely that attempts.jsonl was replaced.
        """
        run_ids = [attempt.run for attempt in self.history()]

        def require_own(candidate: Manifest) -> None:
            if not any(run_ids) or candidate.notes.run in run_ids:
                return
            if any(other.notes.run in run_ids for other in store.readable(self.checkpoints).values()):
                raise Damaged(f"its {manifest.NAME} is another run's")

        return require_own

    vet = check_owner

    def newest_good(self, up_to: int | None = None) -> NewestGood[Manifest]:
        """Find the newest checkpoint, at or before `up_to`, that is this run's and whose every byte verifies.

        Nothing is printed or moved. The result has methods for that.
        """
        require_own = self.check_owner()
        return checkpoints.newest_good(
            self.checkpoints, lambda step: store.verify(self.checkpoints, step, require_own), up_to
        )

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that is intact and this run's, without reading any tensors."""
        require_own = self.check_owner()

        def read(step: int) -> Manifest:
            candidate = manifest.read(store.path_of(self.checkpoints, step))
            require_own(candidate)
            return candidate

        return checkpoints.newest_good(self.checkpoints, read).checkpoint

    def newest_checkpoint(self) -> Manifest | None:
        """Return the checkpoint that a resume goes on from, and set aside newer ones that are damaged."""
        newest = self.newest_good()
        # If all are damaged they stay where they are. Otherwise the next attempt would find none, and start from zero.
        newest.require_not_all_damaged()
        newest.warn(self.set_aside)
        if newest.checkpoint is None:
            self._require_none_was_saved()
        return newest.checkpoint

    def _require_none_was_saved(self) -> None:
        """Refuse to start from the beginning if the history shows that the run once had a checkpoint."""
        attempts = self.history()
        if not attempts:
            return
        first_step = attempts[0].start_step
        if any(attempt.start_step > first_step or attempt.state in ("finished", "stopped") for attempt in attempts):
            raise RunError(f"The checkpoints of {self} are gone. Put them back, or start a new run.")
        console.warn(f"{self} has no checkpoint, so it starts again from step {first_step}.")

    def resume_command(self) -> str:
        return console.command("train", override("resume", self.url or self.path.as_posix()))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the run's one writer. A folder in which no attempt came to begin is not left behind."""
        new, unused = self.is_vacant(), False
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.touch()
            lock = locks.acquire(self.lock, timeout=2)  # `status`, and a process just killed, hold it for a moment
        except TimeoutError:
            raise InputError(
                f"{self} is in use by another process. Stop that one first, or watch it with: "
                + console.command("status", self)
            ) from None
        except OSError as problem:
            raise InputError(f"Cannot write to {self}: {problem}. Choose a writable folder.") from None
        try:
            with open(self.lock, "rb") as held:  # while it is open, no other file can get its inode
                self._claim[:] = [os.fstat(held.fileno()).st_ino]
                try:
                    yield
                finally:
                    unused = new and self.is_ours() and self._holds_nothing()
                    self._claim.clear()
                    begun = self.config, self.attempts, self.log, self.metrics, self.epochs, self.mirror_progress
                    for path in begun if unused else ():
                        path.unlink(missing_ok=True)
                    for path in (self.code, self.fork_source) if unused else ():
                        shutil.rmtree(path, ignore_errors=True)
        finally:
            lock.release()
            if unused:
                with contextlib.suppress(OSError):
                    self.lock.unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()

    def _holds_nothing(self) -> bool:
        logs = (path for path in (self.attempts, self.metrics) if path.is_file())
        return not store.steps(self.checkpoints) and not any(path.stat().st_size for path in logs)

    def is_ours(self) -> bool:
        """Whether the folder at this path is still the one that was locked."""
        try:
            return not self._claim or [self.lock.stat().st_ino] == self._claim
        except FileNotFoundError:
            return False

    def require_ours(self) -> None:
        if not self.is_ours():
            raise Displaced(
                f"{self} was removed, moved or replaced during training, so nothing more is written there. "
                "If it was moved, resume it from its new place."
            )

    def in_use(self) -> bool:
        return locks.is_held(self.lock)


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
