"""This module finds the weights, the optimizers and the step in whatever another trainer saved."""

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

# The keys under which trainers commonly save each thing.
_WEIGHTS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "module", "weights")
_EMA = re.compile(r"(^|[_.])(ema|averaged?)($|[_.])")
_STEP = ("global_step", "global_steps", "num_updates", "step", "steps", "iteration", "iter_num", "iter")


@dataclass(frozen=True)
class Foreign:
    """This record holds the parts of another program's checkpoint that a new run can take over."""

    weights: dict[str, Any]
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)  # each a state_dict, by its key
    step: int | None = None
    unused: list[str] = field(default_factory=list)  # the other keys
    ema: dict[str, Any] | None = None
    schedulers: dict[str, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] | None = None


def read(path: Path) -> Foreign:
    """Read a checkpoint file or folder of any known layout, and sort its content into parts."""
    content = formats.read(path)
    while is_dict(content) and len(content) == 1 and all(map(is_dict, content.values())):
        (content,) = content.values()  # a mere wrapper, such as DCP's {"app": {...}}
    if isinstance(content, unpickling.Skipped):
        raise InputError(
            f"{path} is a pickled {content.name}, and loading that would run its code. Save its state_dict()."
        )
    if not is_dict(content):
        raise InputError(f"{path} holds a {type(content).__name__}. Give a file with a state dict.")
    return _sorted_out(path, content)


def _sorted_out(path: Path, content: dict[Any, Any]) -> Foreign:
    """Recognise each part of a checkpoint's content by its keys and its structure."""
    if is_weights(content):
        return Foreign(content)
    if "current_model_state" in content:  # Lightning's WeightAveraging has put its average in the model's place
        content = {**content, "state_dict": content["current_model_state"], "ema": content["state_dict"]}
        del content["current_model_state"]
    parts = dict(_parts(content))

    weights = {key: part for key, part in parts.items() if is_weights(part)}
    averages = [key for key in weights if _EMA.search(key.lower())]
    unaveraged = {key: part for key, part in weights.items() if key not in averages}
    model_key = _choose_weights(path, unaveraged or weights, content)
    ema_key = averages[0] if len(averages) == 1 and averages[0] != model_key else None

    optimizers = _dicts_with("param_groups", parts)
    schedulers = _dicts_with("last_epoch", parts)
    scaler_key = next(iter(_dicts_with("_growth_tracker", parts)), None)
    step_key = _step_key(parts)
    step = None if step_key is None else int(parts[step_key])
    if step and "pytorch-lightning_version" in content and len(optimizers) > 1:
        step //= len(optimizers)  # Lightning counts the steps of each optimizer

    used = [key for key in (model_key, ema_key, scaler_key, step_key, *optimizers, *schedulers) if key]
    unused = [top for top in map(str, content) if not any(_is_inside(key, top) for key in used)]
    unused += [key for key in weights if key not in used and key not in unused and "." in key]
    ema = parts[ema_key] if ema_key else None
    scaler = parts[scaler_key] if scaler_key else None
    return Foreign(parts[model_key], optimizers, step, unused, ema, schedulers, scaler)


def _dicts_with(telltale_key: str, parts: dict[str, Any]) -> dict[str, Any]:
    """Return the parts that are dicts with a key that only one kind of state dict has."""
    return {key: part for key, part in parts.items() if is_dict(part) and telltale_key in part}


def _step_key(parts: dict[str, Any]) -> str | None:
    """Return the path of the step counter. The least deeply nested one wins, and then the order of `_STEP`."""
    counters = [key for name in _STEP for key in parts if key.rpartition(".")[2] == name and _is_count(parts[key])]
    if counters:
        return min(counters, key=lambda key: key.count("."))
    return next((key for key in parts if key.endswith("timestamp.batch")), None)  # Composer's counter


def _is_inside(path: str, top_key: str) -> bool:
    return path == top_key or path.startswith((f"{top_key}.", f"{top_key}["))


def _parts(node: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield `(path, value)` for each state dict and each plain value, down to `depth` levels of dicts and lists."""
    is_other_state = is_dict(node) and {"param_groups", "last_epoch", "_growth_tracker"} & node.keys()
    is_container = is_dict(node) or isinstance(node, list)
    if path and (is_weights(node) or is_other_state or not is_container):
        yield path, node
    elif depth and is_dict(node):
        for key, value in node.items():
            if key not in ("callbacks", "loops", "hyper_parameters", "args", "config", "log_history"):
                yield from _parts(value, f"{path}.{key}".lstrip("."), depth - 1)
    elif depth:
        for index, value in enumerate(node[:8]):
            yield from _parts(value, f"{path}[{index}]", depth - 1)


def _choose_weights(path: Path, candidates: dict[str, Any], content: dict[Any, Any]) -> str:
    """Return the path of the model's state dict. Usual names and shallow paths win, and a tie is an error."""
    named = [key for key in candidates if key.rpartition(".")[2] in _WEIGHTS] or list(candidates)
    least_depth = min((key.count(".") for key in named), default=0)
    named = [key for key in named if key.count(".") == least_depth]
    if named and all(equal(candidates[named[0]], candidates[other]) for other in named[1:]):
        return named[0]
    raise InputError(
        f"Cannot tell which of these in {path} is the model's state dict: {console.some(named or map(str, content))}. "
        "Save the one that you mean alone, or under the key model_state_dict."
    )


def of_checkpoint(source: reader.CheckpointReader, weights_only: bool) -> Foreign:
    """Read one of the harness's own checkpoints as if it were foreign, so that it can be fitted to another model."""
    manifest = source.manifest
    module = manifest.only("module", "model")
    if module is None:
        raise InputError(
            f"{source.folder} holds {console.some(manifest.kinds)}. Track the one to use under the name model."
        )
    optimizers = {}
    for name, kind in manifest.kinds.items():
        if kind != "optimizer" or weights_only:
            continue
        state = source.value(name)
        if "state" not in state:  # a layout of its own, in which nothing can be matched to another model
            continue
        state["state"] = {key.removeprefix(f"{module}."): value for key, value in state["state"].items()}
        for group in state["param_groups"]:
            group["params"] = [key.removeprefix(f"{module}.") for key in group["params"]]
        optimizers[name] = state
    unused = [name for name in manifest.kinds if name not in (module, *optimizers) and not name.startswith("_")]
    weights = source.unread_weights(module) if weights_only else source.value(module)
    return Foreign(weights, optimizers, manifest.step, unused)


def _is_count(value: Any) -> bool:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    return type(value) is int and value >= 0
