"""What a `Run` does for a user's script that the launcher does for the trainer."""

import argparse
import contextlib
import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import optimizers
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.config import schema
from harness.config.settings import compare_flat, flatten, is_own_loop
from harness.config.validate import section
from harness.metrics import keys
from harness.run.folder import RunFolder
from harness.run.options import RunOptions
from harness.run.recipe import settings_of
from harness.runtime import console
from harness.runtime.errors import InputError


def options(
    path: str | os.PathLike[str],
    seed: int,
    recipe: Mapping[str, Any] | None,
    saving: dict[str, Any],
    best: dict[str, Any],
    shown: dict[str, Any],
    deterministic: bool,
) -> RunOptions:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Run is for one process. Under torchrun, use: -m harness train strategy=ddp")
    if re.match(r"[A-Za-z][\w+.-]+://", str(path)):
        raise InputError(f"{path} is a URL, and a run is written to a folder. Give a path.")
    folder = RunFolder(Path(path).expanduser())
    checkpoint, log = section(schema.CheckpointConfig, saving, ""), section(schema.LogConfig, shown, "")
    ranked = section(schema.EvalConfig, {**best, "test": True}, "")
    settings = {"name": folder.path.absolute().name, "seed": int(seed), "recipe": _plain(recipe or {})}
    settings.update(checkpoint=vars(checkpoint), eval=best, log=vars(log))
    how = "run the script again"
    return RunOptions(
        folder, settings, int(seed), checkpoint, log, ranked.monitor, ranked.mode, how, deterministic, script=True
    )


@contextlib.contextmanager
def opened(options: RunOptions) -> Iterator[None]:
    """Hold the folder's lock, with this run in it."""
    folder = options.folder
    if not (folder.is_run() or folder.is_vacant()):
        raise InputError(f"{folder} holds other files. Give the run a new or empty folder.")
    with folder.locked():
        if folder.is_run():
            _require_same_recipe(folder, options.settings)
        else:
            folder.create(options.settings)
        with console.copied_to(folder.log):
            yield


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
        if changed := compare_flat(*({key: one[key] for key in now if key in first} for one in (first, now))):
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
