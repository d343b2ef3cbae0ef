"""Runs that are made only to be compared, in a folder that is thrown away."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.config.schema import CheckpointConfig, Config, LogConfig
from harness.config.settings import settings_of
from harness.launch import single
from harness.launch.scripts import ScriptSupervisor
from harness.launch.supervisor import Supervisor
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError, RunError
from harness.script.control import Orders
from harness.training.trainer import Trainer


def quiet(config: Config, stop_at: int | None, every_steps: int | None = None) -> Config:
    """The same training, with no more checkpoints, output or recovery than a comparison needs."""
    return dataclasses.replace(
        config,
        resume=False,
        code="current",
        run=dataclasses.replace(config.run, mirror=None),
        trainer=dataclasses.replace(config.trainer, stop_at=stop_at, max_time=None),
        checkpoint=CheckpointConfig(every_steps, None, keep_last=1, keep_every=None, keep_best=0),
        log=LogConfig(progress=False, tensorboard=False),
        recovery=dataclasses.replace(config.recovery, max_restarts=3, max_micro_batches=None, fallback_device=None),
    )


def new_run(path: Path, config: Config) -> RunFolder:
    path.mkdir()
    (folder := RunFolder(path)).create(settings_of(config))
    return folder


def train(
    config: Config, folder: RunFolder, after_step: Callable[[Trainer], object] | None = None, fresh: bool = False
) -> None:
    work = functools.partial(single.attempt, folder, after_step=after_step, quiet=True)
    with console.showing(logging.ERROR), single.parent_at_step(config, folder):
        ending = Supervisor(config, folder, work, fresh=fresh).run()
    _require_success(ending)


def run_script(words: Sequence[str], orders: Orders, cwd: str | None = None, code: Path | None = None) -> None:
    with console.showing(logging.ERROR):
        _require_success(ScriptSupervisor(words, 3, orders=orders, cwd=cwd, code=code).run())


def _require_success(ending: Ending) -> None:
    if ending.status > 128:
        raise signals.Stopped(ending.status - 128)
    if ending.status:
        raise (InputError if ending.status == InputError.status else RunError)("Nothing could be compared.")
