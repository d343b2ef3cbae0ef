"""Finding the weights, the optimizer and the step in what another trainer saved."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import reader
from harness.checkpoint.foreign import formats
from harness.checkpoint.foreign.formats import equal, is_dict, is_weights
from harness.runtime import console, unpickling
from harness.runtime.errors import InputError

_WEIGHTS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "module", "weights")
_EMA = re.compile(r"(^|[_.])(ema|averaged?)($|[_.])")
_STEP = ("global_step", "global_steps", "num_updates", "step", "steps", "iteration", "iter_num", "iter")


@dataclass(frozen=True)
class Foreign:
    weights: dict[str, Any]
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)  # each a state_dict, by its key
    step: int | None = None
    unused: list[str] = field(default_factory=list)  # the other keys
    ema: dict[str, Any] | None = None
    schedulers: dict[str, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] | None = None


def read(path: Path) -> Foreign:
    content = formats.read(path)
    while is_dict(content) and len(content) == 1 and is_dict(inner := next(iter(content.values()))):
        content = inner  # such as DCP's {"app": {...}}
    if isinstance(content, unpickling.Skipped):
        raise InputError(
            f"{path} is a pickled {content.name}, and loading that would run its code. Save its state_dict()."
        )
    if not is_dict(content):
        raise InputError(f"{path} holds a {type(content).__name__}. Give a file with a state dict.")
    return _sorted_out(path, content)


def _sorted_out(path: Path, content: dict[Any, Any]) -> Foreign:
    if is_weights(content):
        return Foreign(content)
    if "current_model_state" in content:  # Lightning's WeightAveraging has put its average in the model's place
        content = {**content, "state_dict": content["current_model_state"], "ema": content["state_dict"]}
        del content["current_model_state"]
    parts = dict(_parts(content))
    weights = {key: one for key, one in parts.items() if is_weights(one)}
    averages = [key for key in weights if _EMA.search(key.lower())]
    key = _choose_weights(path, {key: one for key, one in weights.items() if key not in averages} or weights, content)
    ema = next((one for one in averages if one != key), None) if len(averages) == 1 else None
    optimizers = {name: one for name, one in parts.items() if is_dict(one) and "param_groups" in one}
    schedulers = {name: one for name, one in parts.items() if is_dict(one) and "last_epoch" in one}
    scaler = next((name for name, one in parts.items() if is_dict(one) and "_growth_tracker" in one), None)
    counters = [name for last in _STEP for name in parts if name.rpartition(".")[2] == last and _is_count(parts[name])]
    counter = min(counters, key=lambda name: name.count("."), default=None)
    counter = counter or next((name for name in parts if name.endswith("timestamp.batch")), None)  # Composer's
    step = None if counter is None else int(parts[counter])
    if step and "pytorch-lightning_version" in content and len(optimizers) > 1:
        step //= len(optimizers)  # Lightning counts the steps of each optimizer
    used = [key, ema, scaler, counter, *optimizers, *schedulers]
    unused = [
        str(top) for top in content if not any(re.match(rf"{re.escape(str(top))}($|[.\[])", n or "") for n in used)
    ]
    unused += [name for name in weights if name not in used and name not in unused and "." in name]
    return Foreign(parts[key], optimizers, step, unused, parts.get(ema or ""), schedulers, parts.get(scaler or ""))


def _parts(node: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Every state dict and every number, by its path. Trainers nest them in many ways."""
    whole = is_weights(node) or (is_dict(node) and {"param_groups", "last_epoch", "_growth_tracker"} & node.keys())
    if path and (whole or not (is_dict(node) or isinstance(node, list))):
        yield path, node
    elif depth and is_dict(node):
        for key, value in node.items():
            if key not in ("callbacks", "loops", "hyper_parameters", "args", "config", "log_history"):
                yield from _parts(value, f"{path}.{key}".lstrip("."), depth - 1)
    elif depth:
        for index, value in enumerate(node[:8]):
            yield from _parts(value, f"{path}[{index}]", depth - 1)


def _choose_weights(path: Path, candidates: dict[str, Any], content: dict[Any, Any]) -> str:
    named = [key for key in candidates if key.rpartition(".")[2] in _WEIGHTS] or list(candidates)
    named = [key for key in named if key.count(".") == min(one.count(".") for one in named)]
    if named and all(equal(candidates[named[0]], candidates[other]) for other in named[1:]):
        return named[0]
    raise InputError(
        f"Cannot tell which of these in {path} is the model's state dict: {console.some(named or map(str, content))}. "
        "Save the one that you mean alone, or under the key model_state_dict."
    )


def of_checkpoint(source: reader.CheckpointReader, weights_only: bool) -> Foreign:
    """One of the harness's own checkpoints, for a model that need not be the same."""
    folder, found, optimizers = source.folder, source.manifest, {}
    if (module := found.only("module", "model")) is None:
        raise InputError(f"{folder} holds {console.some(found.kinds)}. Track the one to use under the name model.")
    for name in (name for name, kind in found.kinds.items() if kind == "optimizer" and not weights_only):
        state = optimizers[name] = source.value(name)
        if "state" not in state:  # a layout of its own, in which nothing can be matched to another model
            del optimizers[name]
            continue
        state["state"] = {key.removeprefix(f"{module}."): value for key, value in state["state"].items()}
        for group in state["param_groups"]:
            group["params"] = [key.removeprefix(f"{module}.") for key in group["params"]]
    unused = [name for name in found.kinds if name not in (module, *optimizers) and name[0] != "_"]
    return Foreign(source.weights(module) if weights_only else source.value(module), optimizers, found.step, unused)


def _is_count(value: Any) -> bool:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    return type(value) is int and value >= 0
