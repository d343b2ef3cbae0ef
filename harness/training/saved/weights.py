"""Fitting weights from anywhere to a model."""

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
    """Copy in weights from anywhere, except the layers to skip. Returns how their keys map to the model's."""
    live = model.state_dict()
    rename = _renaming(list(weights), live)
    given = {rename(key): value for key, value in weights.items()}
    # Safetensors files hold tied weights once.
    twins: dict[int, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        twins.setdefault(id(parameter), []).append(key)
    for keys in twins.values():
        if there := [key for key in keys if key in given]:
            given.update({key: given[there[0]] for key in keys if key not in given})
    left_out = fine_tuning.matching("init_skip", skip, {**live, **given})
    if left_out:
        console.say(f"Left as initialised: {console.some(sorted(left_out & live.keys()))}.")
    # Files from before BatchNorm counted its batches lack that count.
    left_out.update(key for key in live if key.endswith("num_batches_tracked") and key not in given)
    taken = {key: value for key, value in given.items() if key not in left_out}
    modules.restore(
        model, CheckpointReader.of({"model": taken}, {"model": "module"}), "model", exact=False, skip=left_out
    )
    return rename


def load_for_evaluation(model: torch.nn.Module, source: CheckpointReader, entry: str) -> None:
    """A trainer's checkpoint into the model that it was saved from."""
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model.load_state_dict(source.value(entry))  # which gives them their shapes
    (state := State()).add({entry: model})
    state.restore(entry, source, exact=False)
    if entry == "model" and EVAL_WEIGHTS in source.state:
        model.load_state_dict(source.value(EVAL_WEIGHTS), strict=False)


def _renaming(keys: list[str], wanted: Mapping[str, Any]) -> Callable[[str], str]:
    """Takes off the prefixes that DDP, the compiler or a LightningModule put on a model's keys."""

    def strip(key: str, prefix: str) -> str:
        return key.replace(f"{torch_private.COMPILED}.", "").removeprefix(prefix)

    parts = {tuple(strip(key, "").split(".")[:-1]) for key in keys}
    prefixes = {"".join(f"{part}." for part in one[:depth]) for one in parts for depth in range(4)} | {""}
    fits = {prefix: sum(strip(key, prefix) in wanted for key in keys) for prefix in sorted(prefixes, key=len)}
    best = max(fits, key=fits.__getitem__)
    unwrapped = {key: re.sub(r"(^|(?<=\.))module\.", "", strip(key, best)) for key in keys}
    return lambda key: unwrapped[key] if unwrapped.get(key) in wanted and key not in wanted else strip(key, best)
