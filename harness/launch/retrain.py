"""Training a stretch of a run again in a scratch folder, each step with the code and numerics that it had."""

import contextlib
import dataclasses
import functools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.checkpoint import manifest, store
from harness.config import yaml_files
from harness.config.schema import Config
from harness.config.settings import is_own_loop, override, settings_of
from harness.config.validate import validate
from harness.launch import process, scratch
from harness.launch.saved_runs import trainer_settings
from harness.metrics import rows
from harness.record import code_record, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.runtime import console, urls
from harness.runtime.errors import InputError, RunError
from harness.runtime.hardware import devices
from harness.script.control import Orders

_OF_TRAINER = ("threads", "micro_batches", "channels_last", "compile", "deterministic")
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class Stretch:
    """Steps of the curve that one code and one set of numerics made."""

    attempt: AttemptRecord
    end: int


def stretches(folder: RunFolder) -> list[Stretch]:
    found: list[Stretch] = []
    end = max([0, *store.steps(folder.checkpoints), *(row["step"] for row in rows.last_rows(folder.metrics, 1))])
    for attempt in reversed(folder.history()):
        if attempt.start_step < end:  # what it did past `end`, a later attempt has done again
            alike = found and (found[0].attempt.code, found[0].attempt.numerics) == (attempt.code, attempt.numerics)
            found[: bool(alike)] = [Stretch(attempt, found[0].end if alike else end)]
            end = attempt.start_step
    return found


class Retraining:
    def __init__(self, folder: RunFolder, path: Path, start: int | None = None, config: Config | None = None) -> None:
        """From the checkpoint of step `start`, or from the run's beginning. `config` stands for the run's own."""
        self._folder, self._settings, self.copy = folder, recipe.settings_of(folder), RunFolder(path.absolute())
        self._config = None if is_own_loop(self._settings) else config or validate(trainer_settings(folder))
        self.stretches, self._code = stretches(folder), folder.code.absolute()
        self.step = folder.history()[0].start_step if start is None else start
        self._parent = (newest := folder.newest_manifest()) and newest.notes.parent if start is None else None
        path.mkdir(parents=True)
        self.copy.create(self._settings)
        if start is not None:
            copy_checkpoint(folder, start, self.copy)

    def train_to(self, step: int) -> None:
        for stretch in self.stretches:
            if self.step < (stop := min(step, stretch.end)) or not store.steps(self.copy.checkpoints):
                with _as_it_was(stretch.attempt, self._code):
                    (self._train if self._config else self._run_script)(stretch.attempt, stop)
                self.step = stop

    def _run_script(self, attempt: AttemptRecord, stop: int) -> None:
        if not attempt.script or attempt.numerics.get("ranks", 1) > 1:
            raise InputError(f"{self._folder} was not made by a script in one process, which alone can be run again.")
        code = os.environ.pop(code_record.VARIABLE, None)
        os.environ["OMP_NUM_THREADS"] = str(attempt.numerics.get("trainer.threads") or devices.cores())
        scratch.run_script(
            attempt.script["words"], Orders(str(self.copy.path), stop), code=Path(code) if code else None
        )

    def _train(self, attempt: AttemptRecord, stop: int) -> None:
        assert self._config
        config = self._from_the_same_parent(_with_numerics(scratch.quiet(self._config, stop), attempt.numerics))
        if config.strategy == "single":
            scratch.train(config, self.copy, fresh=torch.distributed.is_initialized())
        else:
            _train_on_ranks(config, self.copy, attempt.numerics["ranks"])
        taken = manifest.read(store.path_of(self.copy.checkpoints, max(store.steps(self.copy.checkpoints))))
        if self._parent and self._parent.get("digest") not in (None, (taken.notes.parent or {}).get("digest")):
            raise InputError(f"{self._folder} began from {config.fork or config.init_from}, which has changed since.")

    def _from_the_same_parent(self, config: Config) -> Config:
        """A run that is named as the parent stands for its newest checkpoint, and may have gone on since."""
        if self._parent and config.fork and (urls.is_url(config.fork) or RunFolder(Path(config.fork)).is_run()):
            return dataclasses.replace(config, fork_step=self._parent["step"])
        return config


def copy_checkpoint(source: RunFolder, step: int, target: RunFolder) -> None:
    path = store.path_of(source.checkpoints, step)
    for name in (*manifest.read(path).frozen, path.name):
        shutil.copytree(source.checkpoints / name, target.checkpoints / name)


@contextlib.contextmanager
def _as_it_was(attempt: AttemptRecord, code: Path) -> Iterator[None]:
    """With the attempt's code, and in its working directory if that is still there."""
    here, there = os.getcwd(), (attempt.script or attempt.origin).get("cwd")
    before = dict(os.environ)
    for name in (*_OF_TORCHRUN, code_record.VARIABLE):
        os.environ.pop(name, None)
    os.environ.update({code_record.VARIABLE: str(code / attempt.code)} if attempt.code else {})
    os.chdir(there if there and os.path.isdir(there) else here)
    try:
        yield
    finally:
        os.chdir(here)
        os.environ.clear()
        os.environ.update(before)


def _with_numerics(config: Config, numerics: Mapping[str, object]) -> Config:
    own = {key: numerics[f"trainer.{key}"] for key in _OF_TRAINER if f"trainer.{key}" in numerics}
    top = {key: numerics[key] for key in ("device", "precision", "ipex", "strategy") if key in numerics}
    if top.get("strategy") == "virtual":
        top["strategy"] = "single"
    if top.get("device", "cpu") != "cpu" and process.call(functools.partial(_is_absent, str(top["device"]))):
        console.warn(f"These steps ran on {top['device']}, which this machine lacks. Its own device takes them.")
        top["device"] = "auto"
    return dataclasses.replace(config, **top, trainer=dataclasses.replace(config.trainer, **own))  # type: ignore[arg-type]


def _is_absent(kind: str) -> bool:
    try:
        return not devices.resolve(kind)
    except InputError:
        return True


def _train_on_ranks(config: Config, copy: RunFolder, ranks: int) -> None:
    yaml_files.write(copy.config, settings_of(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    train = ["train", override("resume", str(copy.path)), f"trainer.stop_at={config.trainer.stop_at}"]
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, "-m", "harness"]
    done = subprocess.run([*words, *train], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise RunError(f"Training on {ranks} ranks failed:\n{done.stdout[-4000:].decode(errors='replace').rstrip()}")
