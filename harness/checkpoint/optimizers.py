"""Capture and restore an optimizer's state, keyed by parameter name and free of any device."""

from collections.abc import Callable, Mapping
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
    """Return the parameters of all the optimizer's groups, in the order in which its `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter group's hyperparameters, such as its learning rate."""
    return {key: value for key, value in group.items() if key != "params" and key not in FLAGS}


def tensor_settings(optimizer: Optimizer) -> dict[str, Any]:
    """Return the hyperparameters that are tensors or hold some, under keys such as "0.lr" for group 0's rate."""
    settings = {}
    for number, group in enumerate(optimizer.param_groups):
        for key, value in settings_of(group).items():
            parts = value if isinstance(value, tuple | list) else [value]
            if any(isinstance(part, torch.Tensor) for part in parts):
                settings[f"{number}.{key}"] = value
    return settings


def put_tensor_settings(optimizer: Optimizer, settings: Mapping[str, Any]) -> None:
    """Set hyperparameters that are keyed as by `tensor_settings`."""
    for label, value in settings.items():
        number, _, key = label.partition(".")
        optimizer.param_groups[int(number)][key] = value


def wrapped(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Return the optimizers that this one holds, as SAM and Lookahead do, by attribute."""
    attributes = vars(optimizer).items()
    return {name: value for name, value in attributes if isinstance(value, Optimizer) and value is not optimizer}


def capture(optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
    """Return the optimizer's `state_dict`, with the parameters' names in place of their positions.

    A `state_dict` that is laid out in another way than PyTorch's is kept as it is, under `own_layout`.
    """
    state = optimizer.state_dict()
    name_of = _namer(optimizer, names)
    if not _is_usual(state, len(names)):
        groups = [
            {**settings_of(group), "params": list(map(name_of, group["params"]))} for group in optimizer.param_groups
        ]
        return {"own_layout": state, "param_groups": groups}
    captured = {
        **state,
        "state": {names[index]: values for index, values in sorted(state["state"].items()) if values},
        "param_groups": [
            {**settings_of(group), "params": [names[index] for index in group["params"]]}
            for group in state["param_groups"]
        ],
    }
    for key, inner in _left_out(optimizer).items():
        captured.setdefault("wrapped", {})[key] = capture(inner, list(map(name_of, parameters(inner))))
    return captured


def _namer(optimizer: Optimizer, names: list[str]) -> Callable[[torch.Tensor], str]:
    """Return a function from one of the optimizer's parameters to its name."""
    known = dict(zip(map(id, parameters(optimizer)), names, strict=True))
    return lambda parameter: known[id(parameter)]


def _is_usual(state: Mapping[str, Any], count: int) -> bool:
    """Return whether a state dict has PyTorch's layout, in which `count` parameters go by their positions."""
    if not {"state", "param_groups"} <= state.keys():
        return False
    positions = [*state["state"], *(index for group in state["param_groups"] for index in group["params"])]
    return all(type(index) is int and index < count for index in positions)


def _left_out(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Return the wrapped optimizers whose state the wrapper's `state_dict` leaves out, as with the usual SAM."""
    if type(optimizer).state_dict is not Optimizer.state_dict:
        return {}
    own = set(map(id, parameters(optimizer)))
    return {
        key: inner
        for key, inner in wrapped(optimizer).items()
        if inner.state is not optimizer.state and own.issuperset(map(id, parameters(inner)))
    }


def restore(optimizer: Optimizer, names: list[str], saved: CheckpointReader, entry: str) -> None:
    """Load an optimizer's saved state and hyperparameters. `names` has the names of its parameters, in its order."""
    name_of = _namer(optimizer, names)
    live_groups = [list(map(name_of, group["params"])) for group in optimizer.param_groups]
    _check_groups(entry, saved.state[entry]["param_groups"], live_groups)
    own_groups = list(optimizer.param_groups)
    sharing_groups = [key for key, inner in wrapped(optimizer).items() if inner.param_groups[0] is own_groups[0]]
    if "own_layout" in saved.state[entry]:
        state = saved.value(entry, device=parameters(optimizer)[0].device)
        optimizer.load_state_dict(state["own_layout"])
    else:
        state = _restore_usual(optimizer, names, saved, entry)
    for key, inner in _left_out(optimizer).items():
        if key in state.get("wrapped", ()):
            inner_saved = CheckpointReader.of({entry: state["wrapped"][key]}, {entry: "optimizer"})
            restore(inner, list(map(name_of, parameters(inner))), inner_saved, entry)
            if key in sharing_groups:
                optimizer.param_groups = inner.param_groups  # loading has given each a list of its own
    put_settings(optimizer, state["param_groups"])
    _keep_groups(optimizer, own_groups)
    for holder in (optimizer, *wrapped(optimizer).values()):
        _match_memory_formats(holder)


def _keep_groups(optimizer: Optimizer, own_groups: list[dict[str, Any]]) -> None:
    """Put the optimizer's own group dicts back, with the loaded content. A script may hold them, to set the rate."""
    loaded_groups = list(optimizer.param_groups)
    own_of = {}
    for own, loaded in zip(own_groups, loaded_groups, strict=True):
        if own is not loaded:
            own.clear()
            own.update(loaded)
            own_of[id(loaded)] = own
    for holder in (optimizer, *wrapped(optimizer).values()):
        holder.param_groups[:] = [own_of.get(id(group), group) for group in holder.param_groups]


def _restore_usual(optimizer: Optimizer, names: list[str], saved: CheckpointReader, entry: str) -> dict[str, Any]:
    """Load a state that has PyTorch's layout, and return the saved value. Moments take their parameter's layout."""
    live = dict(zip(names, parameters(optimizer), strict=True))
    groups = optimizer.state_dict()["param_groups"]
    optimizer.state.clear()  # so that the device never holds two copies
    targets = {}
    for name, values in saved.state[entry]["state"].items():
        for key in values.keys() - {"step"}:
            path = tree.child(tree.child(f"{entry}/state", name), key)
            outline = saved.tensors.get(path)
            if outline and outline["shape"] == list(live[name].shape):
                targets[path] = torch.empty_like(live[name], dtype=getattr(torch, outline["dtype"]))
    state = saved.value(entry, targets)

    positions = {name: index for index, name in enumerate(names)}
    by_position = {positions[name]: values for name, values in state["state"].items()}
    own = {key: value for key, value in state.items() if key != "wrapped"}
    optimizer.load_state_dict({**own, "state": by_position, "param_groups": groups})
    # PyTorch's own optimizers keep state in the parameter's dtype, which in a fork need not be the parent's.
    if saved.folder or not type(optimizer).__module__.startswith("torch."):
        for holder in (optimizer, *wrapped(optimizer).values()):
            for name, values in state["state"].items():
                _undo_casts(holder.state.get(live[name], {}), values)
    return state


def _match_memory_formats(optimizer: Optimizer) -> None:
    """Lay out each moment in memory as its parameter is, since a fused kernel walks the two together."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if not (isinstance(parameter, torch.Tensor) and isinstance(state, dict)):
            continue
        for key, value in state.items():
            is_moment = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
            if is_moment and value.dim() > 3 and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _check_groups(entry: str, saved: list[dict[str, Any]], live: list[list[str]]) -> None:
    """Raise InputError unless each live group trains the parameters that the saved one did, in any order."""
    if len(saved) != len(live):
        raise InputError(
            f"{entry} has {console.count(len(live), 'parameter group')}, and the checkpoint has {len(saved)}. "
            "Build it with the groups that it had."
        )
    for group, names in zip(saved, live, strict=True):
        unmatched = sorted(set(group["params"]) ^ set(names))
        if unmatched:
            raise InputError(
                f"{entry} does not train the parameters that it did in the checkpoint: {console.some(unmatched)}. "
                "Build it as it was."
            )


def _undo_casts(live: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Put back what `load_state_dict` spoils in a parameter's state: it casts every tensor, and garbles text."""
    for key, value in saved.items():
        if key not in live:
            continue
        if isinstance(value, str):
            live[key] = value
        elif isinstance(value, torch.Tensor) and key != "step" and live[key].dtype != value.dtype:
            live[key] = value.to(live[key].device)


def put_settings(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Give each group these learning rates and other hyperparameters."""
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        for key, value in settings_of(group).items():
            both_tensors = isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor)
            live[key] = value.to(live[key].device) if both_tensors else value
