"""This module works out which of a run's parameters each entry in another program's optimizer state belongs to.

PyTorch keys that state by a parameter's position in the optimizer, and most files do not say which name that was.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from harness.checkpoint.foreign.formats import UnorderedWeights
from harness.runtime import console

# The state that PyTorch's optimizers keep in the shape of its parameter.
_MOMENTS = (
    *("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg"),
    *("grad_avg", "acc_delta", "exp_inf", "sum", "ax", "prev"),
)


class Mismatch(Exception):
    """This error means that a saved optimizer's state does not fit the run's parameters. Its text says what differs."""


@dataclass(frozen=True)
class Match:
    """This record holds a saved optimizer's state by the run's parameter names, and says how sure the pairing is."""

    state: dict[str, dict[str, Any]]
    by_position: bool  # the file has no parameter names
    shapes_compared: bool
    look_alikes: list[str]  # parameters that share a shape, where only an assumed order tells them apart


def match(
    saved: Mapping[str, Any],
    optimizer: Optimizer,
    parameters: Mapping[str, torch.Tensor],
    weights: Mapping[str, Any],
    rename: Callable[[str], str],
) -> Match:
    """Pair the entries of the optimizer state dict `saved` with the live optimizer's parameters, or raise `Mismatch`.

    `parameters` has those by name, in the model's order. `weights` is the state dict that was saved beside the
    optimizer, and `rename` turns one of its keys into a name in `parameters`.
    """
    groups = saved["param_groups"]
    states = _states_in_order(saved)
    labels = [label for group in groups for label in group.get("param_names", group["params"])]
    if all(isinstance(label, str) for label in labels):
        paired = _paired([rename(label) for label in labels], states, parameters)
        return Match(paired, by_position=False, shapes_compared=True, look_alikes=[])

    orders = []  # the likeliest first, each with whether the file itself shows it
    if len(groups) > 1:
        orders += [(names, False) for names in _orders_of_groups(groups, optimizer, parameters)]
    else:
        if not isinstance(weights, UnorderedWeights):  # the file's model may define its layers in another order
            in_file = [name for name in map(rename, weights) if name in parameters]
            orders.append((_as_many_as(len(states), in_file, parameters), True))
        orders.append((_as_many_as(len(states), list(parameters), parameters), False))

    mismatches = []
    for names, shown_by_file in orders:
        try:
            paired = _paired(names, states, parameters)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
            continue
        shapes_compared = any(key in state for state in paired.values() for key in _MOMENTS)
        look_alikes = [] if shown_by_file or not paired else _sharing_a_shape(names, parameters)
        return Match(paired, True, shapes_compared, look_alikes)
    if mismatches:
        raise mismatches[0]
    raise Mismatch(f"its groups hold {_sizes(groups)} parameters, and this run's {_sizes(optimizer.param_groups)}")


def _states_in_order(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each parameter's saved state, in the order of the groups. It is empty for one that never stepped."""
    by_key = saved.get("state", {})
    if isinstance(by_key, list):
        by_key = dict(enumerate(by_key))
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return [by_key.get(key) or by_key.get(str(key)) or {} for key in keys]


def _as_many_as(count: int, names: list[str], parameters: Mapping[str, torch.Tensor]) -> list[str]:
    """Return all the names if there are `count` parameters. Otherwise the saved optimizer may lack the frozen ones."""
    if count == len(parameters):
        return names
    return [name for name in names if parameters[name].requires_grad]


def _orders_of_groups(
    groups: list[dict[str, Any]], optimizer: Optimizer, parameters: Mapping[str, torch.Tensor]
) -> Iterator[list[str]]:
    """Yield each order of the parameters that would give groups of the saved sizes.

    The first is the live optimizer's own. The others put matrices in one group and the rest in another, as
    transformers and timm do for weight decay.
    """
    if _sizes(groups) == _sizes(optimizer.param_groups):
        name_of = {id(parameter): name for name, parameter in parameters.items()}
        yield [name_of[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    matrices = [name for name in trained if parameters[name].dim() > 1]
    vectors = [name for name in trained if parameters[name].dim() <= 1]
    for first, second in ((matrices, vectors), (vectors, matrices)):
        if _sizes(groups) == [len(first), len(second)]:
            yield first + second


def _paired(
    names: list[str], states: list[dict[str, Any]], parameters: Mapping[str, torch.Tensor]
) -> dict[str, dict[str, Any]]:
    """Return the states by name. Raise `Mismatch` if the counts differ, a name is unknown or a shape is wrong."""
    if len(names) != len(states):
        raise Mismatch(f"it is for {console.count(len(states), 'parameter')}, and this run trains {len(names)}")
    if unknown := [name for name in names if name not in parameters]:
        raise Mismatch(f"it is for {console.some(unknown)}, which this run's optimizer lacks")
    paired = {}
    for position, (name, state) in enumerate(zip(names, states, strict=True)):
        state = _modernised(state)
        shape = list(parameters[name].shape)
        for key in _MOMENTS:
            if torch.is_tensor(state.get(key)) and list(state[key].shape) != shape:
                raise Mismatch(
                    f"its {key} at position {position} has the shape {list(state[key].shape)}, "
                    f"and this run's parameter there, {name}, has {shape}"
                )
        if state:
            paired[name] = state
    return paired


def _modernised(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert one parameter's state from older PyTorch, which has an int for the step and None for no momentum."""
    converted = {key: value for key, value in state.items() if value is not None}
    if "step" in converted:
        converted["step"] = torch.tensor(float(converted["step"]))
    return converted


def _sharing_a_shape(names: list[str], parameters: Mapping[str, torch.Tensor]) -> list[str]:
    counts = Counter(parameters[name].shape for name in names)
    return [name for name in names if counts[parameters[name].shape] > 1]


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
