"""What a `Run` does for a user's script that the launcher does for the trainer."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import logging
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.checkpoint import optimizers
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.config import schema
from harness.config.settings import compare_flat, flatten, is_own_loop
from harness.config.validate import check_trackers, section
from harness.metrics import keys
from harness.record.ending import ending_of
from harness.record.folder import RunFolder
from harness.record.recipe import settings_of
from harness.remote import mirrored, uploads
from harness.run.options import RunOptions
from harness.runtime import console, signals, urls, user_code
from harness.runtime.errors import InputError, RunError
from harness.runtime.ranks import Ranks
from harness.script.control import Control


def options(
    path: str | os.PathLike[str],
    seed: int,
    recipe: Mapping[str, Any] | None,
    saving: dict[str, Any],
    best: dict[str, Any],
    shown: dict[str, Any],
    deterministic: bool,
    mirror: str | None,
) -> RunOptions:
    if urls.is_url(str(path)):
        raise InputError("The run's path is a URL, and a run is written to a folder. Give a path, and mirror= the URL.")
    user_code.imported()  # as early as can be, before anyone edits the files
    folder = RunFolder(Path(path).expanduser())
    checkpoint, log = section(schema.CheckpointConfig, saving, ""), section(schema.LogConfig, shown, "")
    check_trackers(log, "")
    ranked = section(schema.EvalConfig, {**best, "test": True}, "")
    settings = {"name": folder.path.absolute().name, "seed": int(seed), "recipe": _plain(recipe or {})}
    settings.update(checkpoint=vars(checkpoint), eval=best, log=vars(log))
    how = "run the cell again" if signals.in_notebook() else "run the script again"
    made = RunOptions(folder, settings, int(seed), checkpoint, log, ranked.monitor, ranked.mode, how, deterministic)
    return dataclasses.replace(made, script=True, mirror=None if mirror is None else urls.of_store("mirror", mirror))


@contextlib.contextmanager
def opened(options: RunOptions) -> Iterator[RunOptions]:
    """Hold the folder's lock, with this run in it. Gives the options as they are for this process."""
    options = _under_control(dataclasses.replace(options, ranks=_ranks()))
    folder, ranks = options.folder, options.ranks
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            if not (folder.is_run() or folder.is_vacant() or folder.incoming.exists()):
                raise InputError(f"{folder} holds other files. Give the run a new or empty folder.")
            stack.enter_context(folder.locked())
            here = [folder] if folder.is_run() else []
            for known in here or (mirrored.runs_at(options.mirror, inside=False) if options.mirror else []):
                _require_same_recipe(known, options.settings)
            stack.enter_context(_uploading(options))
            if not folder.is_run():
                folder.create(options.settings)
            stack.enter_context(console.copied_to(folder.log))

        if not ranks.leads:
            stack.enter_context(console.showing(logging.ERROR))
        ranks.on_rank0(claim)
        if not all(ranks.gather(folder.is_run())):
            raise InputError(f"Not every rank can see {folder}. Put it on a shared file system.")
        yield dataclasses.replace(options, numerics={"ranks": ranks.size} if ranks.size > 1 else {})


@contextlib.contextmanager
def _uploading(options: RunOptions) -> Iterator[None]:
    try:
        with uploads.running(options.folder, options.mirror, options.log, options.checkpoint, options.heartbeat):
            yield
    except RunError as problem:  # the run may have told `harness run` already that it ended well
        options.on_end(ending_of(problem))
        raise


def _ranks() -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("Under torchrun, call torch.distributed.init_process_group before the Run is entered.")
        return Ranks()
    if dist.get_world_size() == 1:
        return Ranks()
    signals.die_with_parent()  # a rank that outlived its agent would hold the lock
    return Ranks(dist.get_rank(), dist.get_world_size()).new_host_group()


def _under_control(options: RunOptions) -> RunOptions:
    if options.ranks.size > 1 or not (control := Control.of_this_process()):
        return options
    if orders := control.orders():
        from harness.script.witness import Witness

        options = dataclasses.replace(
            options,
            folder=RunFolder(Path(orders.folder)),
            stop_at=orders.stop_at,
            checkpoint=schema.CheckpointConfig(orders.every_steps, None, keep_last=1, keep_every=None, keep_best=0),
            log=schema.LogConfig(progress=False, tensorboard=False),
            witness=None if orders.watch is None else Witness(**orders.watch),
            scratch=True,
            mirror=None,
        )
    control.report(options.folder.path)
    on_end = functools.partial(control.report, options.folder.path)
    return dataclasses.replace(options, heartbeat=control.heartbeat(), on_end=on_end)


def announce(options: RunOptions, device: torch.device, step: int) -> None:
    console.say(f"Run {options.folder} on {device}, from step {step}")
    if options.ranks.size > 2:
        ddp = (one for one in gc.get_objects() if issubclass(type(one), torch.nn.parallel.DistributedDataParallel))
        if not all(one.find_unused_parameters and not one.static_graph for one in ddp):
            console.warn(
                "DDP regroups its buckets after each start, so with three ranks or more a resume will have other last "
                "bits. For equal ones, give it find_unused_parameters=True, and no static_graph."
            )


def require_new(resumed: Manifest | None) -> None:
    if resumed:
        tracked = ", ".join(name for name in resumed.kinds if not name.startswith("_"))
        raise InputError(
            f"This step began before the run had resumed. Track all that its checkpoint holds ({tracked}), "
            "then loop: while run.step < steps"
        )


def _require_same_recipe(folder: RunFolder, new: Mapping[str, Any]) -> None:
    if not is_own_loop(old := settings_of(folder)):
        raise InputError(f"{folder} is the trainer's. Continue it with: {folder.resume_command()}")
    pair = ({"seed": one.get("seed"), **flatten(one["recipe"] or {})} for one in (old, new))
    if changed := compare_flat(*pair):
        raise InputError(
            f"The recipe of {folder} has changed: {'; '.join(map(str, changed))}. "
            "Put it back, or give the new run a folder of its own."
        )


def note_constructors(notes: Notes, state: State, names: list[str]) -> None:
    """Speak up if an optimizer is now made with other settings, which restoring it is about to overwrite."""
    for name in (name for name in names if state.kinds[name] == "optimizer"):
        settings = optimizers.settings_of(state.objects[name].param_groups[0])
        settings["lr"] = settings.pop("initial_lr", settings.get("lr"))  # a scheduler has put it there
        now = _plain({key: value for key, value in settings.items() if isinstance(value, numbers.Real | tuple)})
        notes.constructed = {name: now, **notes.constructed}
        first = notes.constructed[name]
        changed = compare_flat(*({key: one[key] for key in now if key in first} for one in (first, now)))
        if changed and not getattr(state.objects[name], "state", None):  # one that has trained is not newly made
            console.warn(
                f"{name} is made with other settings than when the run began: {'; '.join(map(str, changed))}. "
                "The checkpoint's are used. To change them, set them after run.track, or start a new run."
            )


def named(values: Mapping[str, Any], in_step: bool) -> dict[str, Any]:
    """What a script logs, by key. A value of a step stays on its accelerator for now."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        key = keys.of_name(name, in_step)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            at_once = value.is_cpu or keys.is_evaluation(key)
            found[key] = float(value.item()) if at_once else value.detach().clone()
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            found[key] = float(value)
        else:
            raise InputError(f"run.log({name}=...) needs one number, not this {type(value).__name__}. Reduce it first.")
    return found


def _plain(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe as it will read back from config.yaml."""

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

    return json.loads(
        json.dumps(vars(recipe) if isinstance(recipe, argparse.Namespace) else dict(recipe), default=convert)
    )
