"""`train` for one run: find its folder, lock it, and see it through."""

import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from typing import Any

from harness.checkpoint import frozen, manifest, store
from harness.config import schema
from harness.config.schema import Config
from harness.config.settings import differences, settings_of, with_defaults
from harness.config.validate import validate
from harness.launch import find, find_mirrored, process, remedies, supervisor
from harness.launch.saved_runs import named_run
from harness.record import recipe
from harness.record.ending import FINISHED, Ending
from harness.record.folder import RunFolder
from harness.run.opening import open_for_writing
from harness.runtime import console, urls
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import trainer
from harness.training.saved import fork_optimizer

_REMEMBERED = (
    "run.data_version",
    "run.mirror",
    "log.mlflow",
    "log.wandb",
    "checkpoint.keep_last",
    "checkpoint.keep_every",
    "checkpoint.keep_best",
    "eval.monitor",
    "eval.mode",
)


def with_forked_settings(config: Config, typed: Collection[str], in_child: bool) -> Config:
    """The config with the optimizer settings that a fork takes over. They are part of its identity."""
    if not config.fork or named_run(config.resume):
        return config

    work = functools.partial(_forked_optimizer, config, typed)
    return validate({**dataclasses.asdict(config), "optimizer": process.call(work) if in_child else work()})


def _forked_optimizer(config: Config, typed: Collection[str]) -> dict[str, Any]:
    with console.showing(logging.ERROR):  # the attempt reads the checkpoint again, and speaks of it
        return fork_optimizer.optimizer_settings(config, typed)


def locate(
    config: Config, typed: Collection[str], interpolated: Collection[str] = (), known: RunFolder | None = None
) -> tuple[Config, RunFolder]:
    """The run's folder, and the config as it is for that run."""
    if config.run.mirror or urls.is_url(config.resume):
        resuming = dataclasses.replace(config, resume="auto") if known else config
        config, folder, copy = find_mirrored.folder_for(resuming, interpolated)
    else:
        folder = copy = known or find.folder_for(config, interpolated)
    return _with_remembered(config, copy, typed), folder


def _with_remembered(config: Config, folder: RunFolder, typed: Collection[str]) -> Config:
    """A command that is silent on what to keep, or where to send it, must not undo what the run was told."""
    if not folder.is_run():
        return config
    settings, saved, usual = dataclasses.asdict(config), with_defaults(recipe.settings_of(folder)), with_defaults({})
    for name in _REMEMBERED:
        section, key = name.split(".")
        if name not in typed and settings[section][key] == usual[section][key]:
            settings[section][key] = saved[section][key]
    return validate(settings)


@contextlib.contextmanager
def claimed(folder: RunFolder, config: Config, heartbeat: Heartbeat) -> Iterator[bool]:
    """Hold the folder's lock and its mirror, with a run in them. Gives whether there is anything left to train."""
    existed = folder.is_run()

    def refuse_newcomer() -> None:
        if folder.is_run() and not existed:
            raise InputError(f"Another process has just started a run in {folder}. Run the command again.")

    opened = open_for_writing(
        folder,
        settings_of(config),
        mirror=config.run.mirror,
        log=config.log,
        checkpoint=config.checkpoint,
        heartbeat=heartbeat,
        check=refuse_newcomer,
    )
    with opened, parent_at_step(config, folder):
        yield not _is_done(folder, config)


@contextlib.contextmanager
def parent_at_step(config: Config, folder: RunFolder) -> Iterator[None]:
    """Have the checkpoint ready that `fork_step` means."""
    if config.fork and config.fork_step is not None and not store.steps(folder.checkpoints):
        from harness.launch import any_step  # it trains, through this module

        any_step.put(config.fork, config.fork_step, RunFolder(folder.fork_source))
    try:
        yield
    finally:
        shutil.rmtree(folder.fork_source, ignore_errors=True)


def _is_done(folder: RunFolder, config: Config) -> bool:
    if not find.is_finished(folder) or differences(recipe.settings_of(folder), settings_of(config), schema.LENGTH):
        return False
    last = folder.history()[-1]
    try:
        if frozen.faults(folder.checkpoints, store.verify(folder.checkpoints, last.end_step or 0, folder.vet())):
            return False
    except manifest.Damaged:
        return False
    console.say(f"Run {folder} on {last.device} is already finished, at step {last.end_step}.")
    return True


def attempt(
    folder: RunFolder,
    config: Config,
    heartbeat: Heartbeat,
    after_step: Callable[[trainer.Trainer], object] | None = None,
    quiet: bool = False,
) -> None:
    with console.showing(logging.ERROR) if quiet else contextlib.nullcontext():
        trainer.train(config, folder, heartbeat, Ranks(), after_step)


def require_single(config: Config) -> None:
    if config.strategy != "single" and not config.trainer.virtual_ranks:
        raise InputError(
            f"strategy={config.strategy} needs torchrun to start its processes: "
            f"torchrun --nproc-per-node 2 -m harness train strategy={config.strategy}"
        )


def train(config: Config, folder: RunFolder, watcher: supervisor.Supervisor | None = None) -> Ending:
    require_single(config)
    watcher = watcher or supervisor.Supervisor(config, folder, functools.partial(attempt, folder))
    with claimed(folder, config, watcher.heartbeat) as unfinished:
        if not unfinished:
            return FINISHED
        if config.recovery.enabled:
            return watcher.run()
        unsupervised(config)
        return crash_shown(process.reported(lambda: attempt(folder, config, watcher.heartbeat), folder.log), folder)


def unsupervised(config: Config) -> None:
    for key in ("max_micro_batches", "fallback_device"):
        if getattr(config.recovery, key) is not None:
            console.warn(f"recovery.{key} has no effect here: it needs the supervisor, and a single process.")


def crash_shown(ending: Ending, folder: RunFolder) -> Ending:
    if ending.state == "crashed":
        how = folder.resume_command()
        remedy = remedies.FOR_FAULT.get(ending.fault, f"To continue: {how}")
        console.error(f"The attempt crashed ({ending.cause}). {remedy}")
    return ending
