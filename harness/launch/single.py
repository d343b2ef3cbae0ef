"""This module is `train` for one run: it settles the run's config and folder, opens the folder, and trains."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import frozen, in_mirror, manifest, store
from harness.config import schema
from harness.config.schema import Config
from harness.config.settings import differences, settings_of, with_defaults
from harness.config.validate import validate
from harness.launch import find, find_mirrored, pinned_settings, process
from harness.launch.rerun import parent_at_step
from harness.launch.saved_runs import named_run
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import InProcessAttempts, TrainerAttempts, warn_of_unused_remedies
from harness.record import mirror_progress, recipe
from harness.record.ending import FINISHED, Ending
from harness.record.folder import RunFolder
from harness.remote import uploads
from harness.run.opening import open_for_writing
from harness.runtime import console, urls
from harness.runtime.errors import InputError, Unreachable
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training.saved import fork_optimizer

# A resume takes these from the run, unless its command sets them.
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


def train(config: Config, folder: RunFolder, supervisor: Supervisor | None = None) -> Ending:
    """Train the run in `folder` as far as the config says, without other ranks, and return how that ended.

    A sweep passes its own `supervisor`, which also obeys the sweep's stop.
    """
    _require_single_process(config)
    supervisor = supervisor or Supervisor(TrainerAttempts(config, folder))
    heartbeat = supervisor.attempts.heartbeat
    with claimed(folder, config, heartbeat) as unfinished:
        if not unfinished:
            return FINISHED
        if not config.recovery.enabled:
            warn_of_unused_remedies(config)
            supervisor = Supervisor(InProcessAttempts(config, folder, heartbeat, Ranks()))
        return supervisor.run()


def _require_single_process(config: Config) -> None:
    if config.strategy != "single" and not config.trainer.virtual_ranks:
        raise InputError(
            f"strategy={config.strategy} needs torchrun to start its processes: "
            f"torchrun --nproc-per-node 2 -m harness train strategy={config.strategy}"
        )


def with_forked_settings(config: Config, typed: Collection[str], in_child: bool) -> Config:
    """Return the config with the optimizer settings that a fork inherits, which are part of the fork's identity.

    `typed` are the keys that the command sets. `in_child` reads the parent in a child process, so that this one
    can still fork.
    """
    if not config.fork or named_run(config.resume):
        return config
    read = functools.partial(_forked_optimizer, config, typed)
    optimizer = process.call(read) if in_child else read()
    return validate({**dataclasses.asdict(config), "optimizer": optimizer})


def _forked_optimizer(config: Config, typed: Collection[str]) -> dict[str, Any]:
    with console.showing(logging.ERROR):  # the attempt reads the checkpoint again, and gives its warnings then
        return fork_optimizer.optimizer_settings(config, typed)


def choose_run(
    config: Config, typed: Collection[str], interpolated: Collection[str] = (), known: RunFolder | None = None
) -> tuple[Config, RunFolder]:
    """Return the config completed with what the run remembers, and the folder of the run that the command means.

    `known` is the folder in which a requeued job has trained before.
    """
    if not config.run.mirror and not urls.is_url(config.resume):
        folder = known or find.folder_for(config, interpolated)
        mirror = None if "run.mirror" in typed else _mirror_of_damaged(folder)
        if mirror is None:
            return _with_remembered(config, folder, typed), folder
        config = dataclasses.replace(config, run=dataclasses.replace(config.run, mirror=mirror))
    if known:
        config = dataclasses.replace(config, resume="auto")
    config, folder, settings_source = find_mirrored.folder_for(config, interpolated)
    return _with_remembered(config, settings_source, typed), folder


def _mirror_of_damaged(folder: RunFolder) -> str | None:
    """Return the URL that the run was last sent to, if its config.yaml is too damaged to say so itself."""
    progress = mirror_progress.read(folder) if folder.is_run() else None
    if progress is None:
        return None
    if not recipe.fault_in_config(folder, folder.newest_manifest()):
        run_section = folder.settings().get("run")
        if isinstance(run_section, dict) and "mirror" in run_section:
            return None
    console.warn(f"{folder.config} is damaged, so the run goes on with the mirror that it last had: {progress['url']}")
    return progress["url"]


def _with_remembered(config: Config, folder: RunFolder, typed: Collection[str]) -> Config:
    """Return the config with the run's saved retention, mirror and trackers, where the command is silent on them."""
    if not folder.is_run():
        return config
    settings = dataclasses.asdict(config)
    saved = with_defaults(recipe.settings_of(folder))
    defaults = with_defaults({})
    for name in _REMEMBERED:
        section, key = name.split(".")
        if name not in typed and settings[section][key] == defaults[section][key]:
            settings[section][key] = saved[section][key]
    settings["data"] = pinned_settings.resumed(settings["data"], saved["data"], folder)
    return validate(settings)


@contextlib.contextmanager
def claimed(folder: RunFolder, config: Config, heartbeat: Heartbeat, leave_shards: bool = False) -> Iterator[bool]:
    """Open the run for writing, with a fork's parent ready, and yield whether there is anything left to train."""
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
        leave_shards=leave_shards,
    )
    with opened, parent_at_step(config, folder):
        finished = _has_nothing_to_train(folder, config)
        if finished:
            last = folder.history()[-1]
            console.say(f"Run {folder} on {last.device} is already finished, at step {last.end_step}.")
        yield not finished


def _has_nothing_to_train(folder: RunFolder, config: Config) -> bool:
    """Return whether the run has finished at the length that the config asks for, with a good last checkpoint."""
    if not find.is_finished(folder) or differences(recipe.settings_of(folder), settings_of(config), schema.LENGTH):
        return False
    last_step = folder.history()[-1].end_step or 0
    try:
        checkpoint = store.verify(folder.checkpoints, last_step, folder.check_owner(), skip_mirrored=True)
        if frozen.faults(folder.checkpoints, checkpoint):
            return False
    except manifest.Damaged:
        return False
    return not _is_damaged_in_mirror(store.path_of(folder.checkpoints, last_step))


def _is_damaged_in_mirror(checkpoint: Path) -> bool:
    """Return whether a checkpoint's tensors are only in the mirror, and a part of them is damaged or missing there."""
    try:
        return in_mirror.applies(checkpoint) and not uploads.ask(
            "shards", task="is_sound", checkpoint=str(checkpoint.absolute())
        )
    except Unreachable as problem:  # which is no reason to train anything again
        console.warn(f"The tensors of {checkpoint} are only in the mirror, and could not be checked. {problem}")
        return False
