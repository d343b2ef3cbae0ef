"""`RunFolder` knows the paths in a run's folder and holds its lock. The functions below it find such folders."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.config import yaml_files
from harness.config.settings import Settings, fault_in_shape, override
from harness.record import checkpoints, history
from harness.record.checkpoints import NewestGood
from harness.record.history import AttemptRecord
from harness.runtime import console, locks
from harness.runtime.errors import Displaced, InputError, RunError


@dataclass(frozen=True)
class RunFolder:
    """A run's folder is read, created and locked through this object. Making the object touches no file."""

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
    def media_index(self) -> Path:
        return self.path / "media.jsonl"

    @property
    def media(self) -> Path:
        """This folder holds the pictures that media.jsonl lists."""
        return self.path / "media"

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
    def profiles(self) -> Path:
        return self.path / "profiles"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def fork_source(self) -> Path:
        """This folder holds a fork's parent, recomputed at `fork_step`, until the fork has its own checkpoint."""
        return self.path / ".parent"

    @property
    def set_aside(self) -> Path:
        """This folder keeps what a resume replaced: rolled-back rows, damaged checkpoints and edited configs."""
        return self.path / "set-aside"

    @property
    def incoming(self) -> Path:
        """This folder holds files while they are being fetched from the mirror."""
        return self.path / ".incoming"

    @property
    def mirror_progress(self) -> Path:
        return self.path / ".mirror.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def is_run(self) -> bool:
        """Return whether the folder has at least two of config.yaml, attempts.jsonl and a checkpoint."""
        # Many folders have a config.yaml, Hydra's own among them.
        has_config = self.config.is_file()
        has_attempts = self.attempts.is_file()
        if has_config and has_attempts:
            return True
        return (has_config or has_attempts) and bool(store.steps(self.checkpoints))

    def is_vacant(self) -> bool:
        """Return whether a new run can go here. What a kill during `create` leaves behind does not count."""
        if not self.path.is_dir():
            return not self.path.exists()
        visible = [path for path in self.path.iterdir() if not path.name.startswith(".")]
        return all(path == self.attempts and not path.stat().st_size for path in visible)

    def create(self, settings: Settings) -> None:
        """Write a new run's first files: an empty history and its config."""
        self.attempts.touch()
        yaml_files.write(self.config, settings)

    def settings(self, one_of_many: bool = False) -> Settings:
        """Read config.yaml, or raise `InputError` if it is damaged.

        `one_of_many` is quicker over a sweep's runs, but the result shares parts with others and must not be changed.
        """
        settings = yaml_files.read_one_of_many(self.config) if one_of_many else yaml_files.read(self.config)
        if fault := fault_in_shape(settings):
            raise InputError(f"Cannot read {self.config}: {fault}.\nCorrect the file, or restore a copy.")
        if isinstance(settings.get("run"), dict):
            settings["run"].setdefault("data_version", 1)  # the first release did not write the key
        return settings

    def history(self) -> list[AttemptRecord]:
        """Return the run's attempts, oldest first."""
        return history.read(self.attempts)

    def identity(self) -> str | None:
        """Return an id that all copies of the run share. For a run older than ids, it is a hash of its start time."""
        attempts = self.history()
        if not attempts:
            return None
        return attempts[0].run or xxhash.xxh3_128_hexdigest(attempts[0].started.encode())

    def is_same_run(self, other: "RunFolder") -> bool:
        """Return whether two folders are copies of one run."""
        return self.identity() == other.identity()

    def numerics(self) -> dict[str, Any]:
        """Return what decided the bits of the latest attempt, such as its device and thread count."""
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

    def newest_good(self, up_to: int | None = None, skip_mirrored: bool = False) -> NewestGood[Manifest]:
        """Find the newest checkpoint, at or before `up_to`, that is this run's and whose every byte verifies.

        Nothing is printed or moved. The result has methods for that. `skip_mirrored` is as for `store.verify`.
        """
        require_own = self.check_owner()

        def read(step: int) -> Manifest:
            return store.verify(self.checkpoints, step, require_own, skip_mirrored=skip_mirrored)

        return checkpoints.newest_good(self.checkpoints, read, up_to)

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that is intact and this run's, without reading any tensors."""
        require_own = self.check_owner()

        def read(step: int) -> Manifest:
            candidate = manifest.read(store.path_of(self.checkpoints, step))
            require_own(candidate)
            return candidate

        return checkpoints.newest_good(self.checkpoints, read).checkpoint

    def newest_candidate(self, faults: Mapping[int, str]) -> NewestGood[Manifest]:
        """Do what `newest_good` does, but leave the files of a sharded checkpoint for the ranks to verify.

        `faults` has what they have found wrong so far, by step.
        """
        require_own = self.check_owner()

        def read(step: int) -> Manifest:
            if step in faults:
                raise Damaged(faults[step])
            return store.verify(self.checkpoints, step, require_own, skip_shards=True)

        return checkpoints.newest_good(self.checkpoints, read)

    def settle_on(self, newest: NewestGood[Manifest]) -> None:
        """Set aside the damaged checkpoints that a resume has passed, or refuse if it has nothing to go on from."""
        # If all are damaged they stay where they are. Otherwise the next attempt would find none, and start from zero.
        newest.require_not_all_damaged()
        newest.warn(self.set_aside)
        if newest.checkpoint is None:
            self._require_none_was_saved()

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
        """Return the command line that continues this run."""
        return console.command("train", override("resume", self.url or self.path.as_posix()))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that makes this process the run's only writer.

        If the folder was vacant and no attempt has begun by the end, it is put back as it was.
        """
        was_vacant = self.is_vacant()
        unused = False
        new_folders = [path for path in (self.path, *self.path.parents) if not path.exists()]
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
                    unused = was_vacant and self.is_ours() and self._holds_nothing()
                    self._claim.clear()
                    if unused:
                        self._remove_first_files()
        finally:
            lock.release()
            if unused:
                with contextlib.suppress(OSError):
                    self.lock.unlink(missing_ok=True)
                    for path in new_folders:
                        path.rmdir()

    def _remove_first_files(self) -> None:
        """Remove what a new run writes before its first attempt begins."""
        for path in (self.config, self.attempts, self.log, self.metrics, self.epochs, self.mirror_progress):
            path.unlink(missing_ok=True)
        for path in (self.code, self.fork_source):
            shutil.rmtree(path, ignore_errors=True)

    def _holds_nothing(self) -> bool:
        """Return whether the run has no checkpoint, no event and no row."""
        logs = (path for path in (self.attempts, self.metrics) if path.is_file())
        return not store.steps(self.checkpoints) and not any(path.stat().st_size for path in logs)

    def is_ours(self) -> bool:
        """Return whether the folder at this path is still the one that this process locked."""
        try:
            return not self._claim or [self.lock.stat().st_ino] == self._claim
        except FileNotFoundError:
            return False

    def require_ours(self) -> None:
        """Raise `Displaced` if the locked folder has been removed, moved or replaced."""
        if not self.is_ours():
            raise Displaced(
                f"{self} was removed, moved or replaced during training, so nothing more is written there. "
                "If it was moved, resume it from its new place."
            )

    def in_use(self) -> bool:
        """Return whether some process holds the run's lock."""
        return locks.is_held(self.lock)


def runs_under(path: Path) -> list[RunFolder]:
    """Return the runs at or below a path, in the order of their names. Hidden folders are skipped."""
    runs = []
    for parent, children, _ in os.walk(path):
        children[:] = sorted(name for name in children if not name.startswith("."))
        folder = RunFolder(Path(parent))
        if folder.is_run():
            runs.append(folder)
            children.clear()
    return runs


def refuse_folder_of_runs(path: Path) -> None:
    """Raise `InputError` if a path that should name one run holds runs instead."""
    if inside := runs_under(path):
        raise InputError(f"{path} is a folder of runs. Name one: {console.some(map(str, inside[::-1]), 3)}")


def open_run(path: str | Path) -> RunFolder:
    """Return the run at a path, or raise `InputError` saying what is there instead."""
    folder = RunFolder(Path(path).expanduser())
    if folder.is_run():
        return folder
    if not folder.path.exists():
        raise InputError(f"There is no run at {folder}. To list your runs: {console.command('status')}")
    refuse_folder_of_runs(folder.path)
    raise InputError(f"{folder} is not a run: a run's folder has config.yaml and attempts.jsonl.")


def run_around(path: Path) -> RunFolder | None:
    """Return the run that a path names, directly or through one of its checkpoints."""
    candidates = [path]
    if path.parent.name == "checkpoints":
        candidates.append(path.parent.parent)
    return next((folder for folder in map(RunFolder, candidates) if folder.is_run()), None)
