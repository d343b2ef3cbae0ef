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


def wrapped(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers that this one holds, by attribute."""
    return {name: one for name, one in vars(optimizer).items() if isinstance(one, Optimizer) and one is not optimizer}


def capture(optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
    """`state_dict`, with the names of the parameters in place of their positions. Another layout is kept as it is."""
    state, name_of = optimizer.state_dict(), _namer(optimizer, names)
    if not _is_usual(state, len(names)):
        groups = [{**settings_of(g), "params": list(map(name_of, g["params"]))} for g in optimizer.param_groups]
        return {"own_layout": state, "param_groups": groups}
    captured = {
        **state,
        "state": {names[index]: values for index, values in sorted(state["state"].items()) if values},
        "param_groups": [
            {**settings_of(group), "params": [names[index] for index in group["params"]]}
            for group in state["param_groups"]
        ],
    }
    if inner := _left_out(optimizer):
        captured["wrapped"] = {key: capture(one, list(map(name_of, parameters(one)))) for key, one in inner.items()}
    return captured


def _namer(optimizer: Optimizer, names: list[str]) -> Any:
    known = dict(zip(map(id, parameters(optimizer)), names, strict=True))
    return lambda parameter: known[id(parameter)]


def _is_usual(state: Mapping[str, Any], count: int) -> bool:
    if not {"state", "param_groups"} <= state.keys():
        return False
    positions = [*state["state"], *(index for group in state["param_groups"] for index in group["params"])]
    return all(type(index) is int and index < count for index in positions)


def _left_out(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Wrapped optimizers that its `state_dict` does not know of, as with the usual SAM."""
    if type(optimizer).state_dict is not Optimizer.state_dict:
        return {}
    own = set(map(id, parameters(optimizer)))
    inner = {key: one for key, one in wrapped(optimizer).items() if one.state is not optimizer.state}
    return {key: one for key, one in inner.items() if own.issuperset(map(id, parameters(one)))}


def restore(optimizer: Optimizer, names: list[str], saved: CheckpointReader, entry: str) -> None:
    name_of = _namer(optimizer, names)
    live_groups = [list(map(name_of, group["params"])) for group in optimizer.param_groups]
    _check_groups(entry, saved.state[entry]["param_groups"], live_groups)
    sharing = [key for key, one in wrapped(optimizer).items() if one.param_groups[0] is optimizer.param_groups[0]]
    if "own_layout" in saved.state[entry]:
        state = saved.value(entry, device=parameters(optimizer)[0].device)
        optimizer.load_state_dict(state["own_layout"])
    else:
        state = _restore_usual(optimizer, names, saved, entry)
    for key, inner in _left_out(optimizer).items():
        if key in state.get("wrapped", ()):
            theirs = CheckpointReader.of({entry: state["wrapped"][key]}, {entry: "optimizer"})
            restore(inner, list(map(name_of, parameters(inner))), theirs, entry)
            if key in sharing:
                optimizer.param_groups = inner.param_groups  # loading has given each a list of its own
    put_settings(optimizer, state["param_groups"])
    for one in (optimizer, *wrapped(optimizer).values()):
        _match_memory_formats(one)


def _restore_usual(optimizer: Optimizer, names: list[str], saved: CheckpointReader, entry: str) -> dict[str, Any]:
    live = dict(zip(names, parameters(optimizer), strict=True))
    groups = optimizer.state_dict()["param_groups"]
    optimizer.state.clear()  # so that the device never holds two copies
    targets = {}
    for name, values in saved.state[entry]["state"].items():
        for key in values.keys() - {"step"}:
            path = tree.child(tree.child(f"{entry}/state", name), key)
            if (outline := saved.tensors.get(path)) and outline["shape"] == list(live[name].shape):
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
    """A fused kernel walks a parameter and its state together, so both must be laid out alike."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) and isinstance(state, dict) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
            if alike and value.dim() > 3 and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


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
    for key, value in ((key, value) for key, value in saved.items() if key in live):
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
