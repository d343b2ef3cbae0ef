"""This module loads weights into a model, allowing for wrappers' prefixes, tied weights and layers to skip."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.checkpoint import modules
from harness.checkpoint.reader import EVAL_WEIGHTS, CheckpointReader
from harness.checkpoint.state import State
from harness.runtime import console, torch_private
from harness.training import fine_tuning


def load_weights(model: torch.nn.Module, weights: Mapping[str, Any], skip: list[str]) -> Callable[[str], str]:
    """Copy a state dict from any program into the model, except for the layers that `skip` names.

    Return the function that maps the state dict's keys to the model's.
    """
    live = model.state_dict()
    rename = _renaming(list(weights), live)
    renamed = {rename(key): value for key, value in weights.items()}
    _fill_in_tied(model, renamed)
    left_out = fine_tuning.matching("init_skip", skip, {**live, **renamed})
    if left_out:
        console.say(f"Left as initialised: {console.some(sorted(left_out & live.keys()))}.")
    # Files from before BatchNorm counted its batches lack that count.
    left_out.update(key for key in live if key.endswith("num_batches_tracked") and key not in renamed)
    _copy_into(model, {key: value for key, value in renamed.items() if key not in left_out}, left_out)
    return rename


def load_shared_keys(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy in those weights for which the module has a key, and leave the rest of the module as it is."""
    live = module.state_dict()
    rename = _renaming(list(weights), live)
    shared = {rename(key): value for key, value in weights.items() if rename(key) in live}
    _copy_into(module, shared, live.keys() - shared.keys())


def _copy_into(module: torch.nn.Module, weights: dict[str, Any], skip: set[str]) -> None:
    """Copy weights of any dtype into a module, which may be sharded. They must cover all its keys but `skip`."""
    source = CheckpointReader.of_weights("model", weights)
    modules.restore(module, source, "model", exact=False, skip=skip)


def _fill_in_tied(model: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Add each tied parameter to `weights` under all its names, since a safetensors file holds it under only one."""
    names_of: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of.setdefault(id(parameter), []).append(name)
    for names in names_of.values():
        if present := [name for name in names if name in weights]:
            weights.update({name: weights[present[0]] for name in names if name not in weights})


def load_for_evaluation(model: torch.nn.Module, source: CheckpointReader, entry: str) -> None:
    """Load the "model" or "ema" entry of a trainer's checkpoint, with the weights that validation would use."""
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model.load_state_dict(source.value(entry))  # which gives them their shapes
    state = State()
    state.add({entry: model})
    state.restore(entry, source, exact=False)
    if entry == "model" and EVAL_WEIGHTS in source.state:
        model.load_state_dict(source.value(EVAL_WEIGHTS), strict=False)


def _renaming(keys: list[str], wanted: Mapping[str, Any]) -> Callable[[str], str]:
    """Return a function that removes from a key the prefixes of DDP, the compiler or a LightningModule.

    Of all prefixes up to three levels deep, it removes the one that makes the most `keys` agree with `wanted`.
    """

    def strip(key: str, prefix: str) -> str:
        return key.replace(f"{torch_private.COMPILED}.", "").removeprefix(prefix)

    layer_paths = {tuple(strip(key, "").split(".")[:-1]) for key in keys}
    prefixes = {"".join(f"{part}." for part in path[:depth]) for path in layer_paths for depth in range(4)} | {""}
    matches = {prefix: sum(strip(key, prefix) in wanted for key in keys) for prefix in sorted(prefixes, key=len)}
    best = max(matches, key=matches.__getitem__)
    # DDP may also have wrapped a part of the model, which puts "module." in the middle of a key.
    unwrapped = {key: re.sub(r"(^|(?<=\.))module\.", "", strip(key, best)) for key in keys}

    def rename(key: str) -> str:
        if key not in wanted and unwrapped.get(key) in wanted:
            return unwrapped[key]
        return strip(key, best)

    return rename
