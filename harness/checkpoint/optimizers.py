"""An optimizer's state, keyed by parameter name and free of any device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from harness.checkpoint import tree
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import console
from harness.runtime.errors import InputError

# These choose an implementation, which is the business of whoever built the live optimizer.
FLAGS = ("fused", "foreach", "capturable", "differentiable", "param_names")


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params" and key not in FLAGS}


def capture(optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
    """`state_dict`, with the names of the parameters in place of their positions."""
    state = optimizer.state_dict()
    return {
        **state,
        "state": {names[index]: values for index, values in sorted(state["state"].items()) if values},
        "param_groups": [
            {**settings_of(group), "params": [names[index] for index in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def restore(optimizer: Optimizer, names: list[str], saved: CheckpointReader, entry: str) -> None:
    live = dict(zip(names, parameters(optimizer), strict=True))
    groups = optimizer.state_dict()["param_groups"]
    _check_groups(entry, saved.state[entry]["param_groups"], [[names[i] for i in g["params"]] for g in groups])
    optimizer.state.clear()  # so that the device never holds two copies

    # A fused kernel walks a parameter and its state together, so both must have the same memory format.
    targets = {}
    for name, values in saved.state[entry]["state"].items():
        for key in values.keys() - {"step"}:
            path = tree.child(tree.child(f"{entry}/state", name), key)
            if (outline := saved.tensors.get(path)) and outline["shape"] == list(live[name].shape):
                targets[path] = torch.empty_like(live[name], dtype=getattr(torch, outline["dtype"]))
    state = saved.value(entry, targets)

    positions = {name: index for index, name in enumerate(names)}
    optimizer.load_state_dict(
        {**state, "state": {positions[name]: values for name, values in state["state"].items()}, "param_groups": groups}
    )
    put_settings(optimizer, state["param_groups"])
    if saved.folder:
        for name, values in state["state"].items():
            _undo_casts(optimizer.state[live[name]], values)


def _check_groups(entry: str, saved: list[dict[str, Any]], live: list[list[str]]) -> None:
    if len(saved) != len(live):
        raise InputError(
            f"{entry} has {console.count(len(live), 'parameter group')}, and the checkpoint has {len(saved)}. "
            "Build it with the groups that it had."
        )
    for group, names in zip(saved, live, strict=True):
        if odd := sorted(set(group["params"]) ^ set(names)):
            raise InputError(
                f"{entry} does not train the parameters that it did in the checkpoint: {console.some(odd)}. "
                "Build it as it was."
            )


def _undo_casts(live: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """`load_state_dict` casts every tensor to its parameter's dtype, and garbles text."""
    for key, value in saved.items():
        if isinstance(value, str):
            live[key] = value
        elif isinstance(value, torch.Tensor) and key != "step" and live[key].dtype != value.dtype:
            live[key] = value.to(live[key].device)


def put_settings(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Give each group these rates and other hyperparameters."""
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        for key, value in settings_of(group).items():
            both_tensors = isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor)
            live[key] = value.to(live[key].device) if both_tensors else value
