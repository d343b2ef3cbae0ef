"""This module starts the processes that train in a scratch folder: the trainer, its ranks, or a script."""

import dataclasses
import functools
import logging
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.config import yaml_files
from harness.config.schema import CheckpointConfig, Config, LogConfig
from harness.config.settings import override, settings_of
from harness.launch.supervision.script_attempts import ScriptAttempts
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import TrainerAttempts, attempt
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError, RunError
from harness.script.control import ScratchRun
from harness.training.trainer import Trainer

MAX_RESTARTS = 3

AfterStep = Callable[[Trainer], object]


def quiet(config: Config, stop_at: int | None, every_steps: int | None = None) -> Config:
    """Return a config for the same training, with no more checkpoints, output or recovery than a comparison needs."""
    recovery = dataclasses.replace(
        config.recovery, max_restarts=MAX_RESTARTS, max_micro_batches=None, fallback_device=None
    )
    return dataclasses.replace(
        config,
        resume=False,
        code="current",
        run=dataclasses.replace(config.run, mirror=None),
        trainer=dataclasses.replace(config.trainer, stop_at=stop_at, max_time=None, profile=False),
        checkpoint=CheckpointConfig(every_steps, None, keep_last=1, keep_every=None, keep_best=0, overlap=0),
        log=LogConfig(progress=False, tensorboard=False),
        recovery=recovery,
    )


def train(config: Config, folder: RunFolder, after_step: AfterStep | None, fresh: bool) -> None:
    """Run the trainer in a child process, and restart it after a kill. With `fresh`, the child is a new interpreter."""
    work = functools.partial(attempt, folder, after_step=after_step, quiet=True)
    with console.showing(logging.ERROR):
        ending = Supervisor(TrainerAttempts(config, folder, work, fresh=fresh)).run()
    _require_success(ending)


def train_on_ranks(config: Config, folder: RunFolder, ranks: int) -> None:
    """Run the trainer under torchrun, with all its ranks on this machine."""
    yaml_files.write(folder.config, settings_of(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port}"]
    command = ["-m", "harness", "train", override("resume", str(folder.path))]
    command.append(f"trainer.stop_at={config.trainer.stop_at}")
    result = subprocess.run([*torchrun, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        output = result.stdout[-4000:].decode(errors="replace").rstrip()
        raise RunError(f"Training on {ranks} ranks failed:\n{output}")


def run_script(argv: Sequence[str], scratch_run: ScratchRun, code: Path | None, hint: str) -> None:
    """Run a script, and restart it after a kill. `code` is an index of recorded code; `hint` follows a failure."""
    with console.showing(logging.ERROR):
        ending = Supervisor(ScriptAttempts(argv, MAX_RESTARTS, scratch_run=scratch_run, code=code)).run()
    _require_success(ending, hint)


def _require_success(ending: Ending, hint: str = "") -> None:
    if ending.status > 128:
        raise signals.Stopped(ending.status - 128)
    if ending.status:
        error = InputError if ending.status == InputError.status else RunError
        raise error(f"Nothing could be compared. {hint}".strip())
