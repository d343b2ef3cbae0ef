"""These functions check the options of a script's `Run` and lock its folder, as the launcher does for the trainer."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.config import schema
from harness.config.validate import check_trackers, section
from harness.record import recipe as recipes
from harness.record.ending import Ending, ending_of
from harness.record.folder import RunFolder
from harness.remote import mirrored
from harness.run import hosts, provenance
from harness.run.opening import open_for_writing
from harness.run.options import Host, Monitor, Numerics, RunOptions
from harness.runtime import console, secrets, signals, urls, user_code
from harness.runtime.errors import InputError, RunError
from harness.runtime.ranks import Ranks
from harness.script import control
from harness.script.control import Directions


@dataclass(frozen=True)
class Plan:
    """A Plan holds a `Run`'s checked arguments, before anything is known of ranks or of a supervisor."""

    options: RunOptions
    mirror: str | None


def plan(
    path: str | os.PathLike[str],
    seed: int,
    recipe: Mapping[str, Any] | None,
    checkpoint: dict[str, Any],
    best: dict[str, Any],
    log: dict[str, Any],
    deterministic: bool,
    mirror: str | None,
) -> Plan:
    """Check the arguments of a `Run` by the rules of the trainer's settings. No file is touched."""
    if urls.is_url(str(path)):
        raise InputError("The run's path is a URL, and a run is written to a folder. Give a path, and mirror= the URL.")
    user_code.imported()  # this reads the user's source as early as can be, before anyone edits it
    folder = RunFolder(Path(path).expanduser())
    checkpoint_config = section(schema.CheckpointConfig, checkpoint, "")
    log_config = section(schema.LogConfig, log, "")
    check_trackers(log_config, "")
    eval_config = section(schema.EvalConfig, {**best, "test": True}, "")
    settings = {
        "name": folder.path.absolute().name,
        "seed": int(seed),
        "recipe": secrets.masked(as_plain(recipe or {})),
        "checkpoint": vars(checkpoint_config),
        "eval": best,
        "log": vars(log_config),
    }
    how_to_continue = "run the cell again" if signals.in_notebook() else "run the script again"
    host = Host(how_to_continue, is_users=True, data_remedy="Give the loader more workers (num_workers)")
    monitor = Monitor(eval_config.monitor, eval_config.mode)
    options = RunOptions(folder, settings, host, checkpoint_config, log_config, monitor, Numerics(deterministic))
    return Plan(options, None if mirror is None else urls.of_store("mirror", mirror))


@contextlib.contextmanager
def opened(planned: Plan, needs_shared_disk: bool = True) -> Iterator[tuple[RunOptions, Directions]]:
    """Hold the folder's lock, with this run in it. Yield the options as they are for this process."""
    ranks = _ranks()
    directions = control.directions_for(planned.options.folder, planned.options.settings, ranks.size)
    options = _as_directed(planned.options, directions, ranks)
    mirror = None if directions.is_scratch else planned.mirror
    ranks = hosts.survey(options.folder, ranks, mirror)
    if ranks.shard_mirror and needs_shared_disk:
        raise InputError(f"Not every rank can see {options.folder}. Put it on a shared file system.")
    options = dataclasses.replace(options, ranks=ranks)
    with contextlib.ExitStack() as stack:
        if not ranks.leads:
            stack.enter_context(console.showing(logging.ERROR))
        ranks.on_rank0(lambda: stack.enter_context(_writing(options, mirror, directions.on_end)))
        yield dataclasses.replace(options, folder=hosts.settle(options.folder, ranks)), directions


def _as_directed(options: RunOptions, directions: Directions, ranks: Ranks) -> RunOptions:
    """Return the options with this process's ranks, and with whatever a supervising command has asked for."""
    command = provenance.script()
    options = dataclasses.replace(
        options,
        folder=directions.folder,
        host=dataclasses.replace(options.host, command=command and command | directions.place),
        numerics=dataclasses.replace(options.numerics, recorded={"ranks": ranks.size} if ranks.size > 1 else {}),
        ranks=ranks,
        heartbeat=directions.heartbeat,
        stop_at=directions.stop_at,
    )
    if not directions.is_scratch:
        return options
    checkpoint = schema.CheckpointConfig(directions.every_steps, None, 1, keep_every=None, keep_best=0, overlap=0)
    return dataclasses.replace(options, checkpoint=checkpoint, log=schema.LogConfig(progress=False, tensorboard=False))


@contextlib.contextmanager
def _writing(options: RunOptions, mirror: str | None, on_end: Callable[[Ending], object]) -> Iterator[None]:
    folder = options.folder
    if not (folder.is_run() or folder.is_vacant() or folder.incoming.exists()):
        raise InputError(f"{folder} holds other files. Give the run a new or empty folder.")

    def check_recipe() -> None:
        if folder.is_run():
            recipes.check(folder, options.settings)
        elif mirror:
            for copy in mirrored.runs_at(mirror, inside=False):
                recipes.check(copy, options.settings)

    rules: dict[str, Any] = {"log": options.log, "checkpoint": options.checkpoint, "heartbeat": options.heartbeat}
    rules["leave_shards"] = bool(options.ranks.shard_mirror)
    try:
        with (
            open_for_writing(folder, options.settings, mirror=mirror, check=check_recipe, **rules),
            console.copied_to(folder.log),
        ):
            yield
    except RunError as problem:  # the last upload can fail after the run has told its supervisor that it ended well
        on_end(ending_of(problem))
        raise


def _ranks() -> Ranks:
    """Return the ranks of the script's own process group, with a further group for the harness's messages."""
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("Under torchrun, call torch.distributed.init_process_group before the Run is entered.")
        return Ranks()
    if dist.get_world_size() == 1:
        return Ranks()
    # A rank that outlived its launcher would hold the lock. Without torchrun, rank 0 is itself the launcher.
    if dist.get_rank() > 0 or dist.is_torchelastic_launched():
        signals.die_with_parent()
    return Ranks(dist.get_rank(), dist.get_world_size()).new_host_group()


def as_plain(recipe: Mapping[str, Any] | argparse.Namespace) -> dict[str, Any]:
    """Return a recipe as it will read back from config.yaml: in numbers, text, lists and dicts."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike | torch.device | torch.dtype):
            return str(value)
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Sequence):
            return list(value)
        raise InputError(f"The recipe holds a {type(value).__name__}. Use numbers, text, lists and dicts.")

    values = vars(recipe) if isinstance(recipe, argparse.Namespace) else dict(recipe)
    return json.loads(json.dumps(values, default=convert))
