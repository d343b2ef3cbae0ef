"""Checkpoints that other programs wrote. They are read on the CPU, and none of their code is run."""

import io
import pickle
import types
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch

from harness.checkpoint import reader
from harness.checkpoint.manifest import Manifest
from harness.runtime import console, unpickling
from harness.runtime.errors import InputError

_WEIGHTS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "module", "weights")
_STEP = ("global_step", "step", "steps", "iteration", "iter_num", "iter")
_FAULTS = (OSError, EOFError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, ImportError)


@dataclass(frozen=True)
class Foreign:
    weights: dict[str, Any]
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)  # each a state_dict, by its key
    step: int | None = None
    unused: list[str] = field(default_factory=list)  # the other keys


def read(path: Path) -> Foreign:
    try:
        content = _read_folder(path) if path.is_dir() else _read_file(path)
    except (*_FAULTS, pickle.UnpicklingError, zipfile.BadZipFile, safetensors.SafetensorError) as problem:
        reason = next(iter(str(problem).splitlines()), type(problem).__name__)
        raise InputError(f"Cannot read {path} as a checkpoint: {reason}\nCheck the path and the file.") from None
    while _is_dict(content) and len(content) == 1 and _is_dict(inner := next(iter(content.values()))):
        content = inner  # such as DCP's {"app": {...}}
    if isinstance(content, unpickling.Skipped):
        raise InputError(
            f"{path} is a pickled {content.name}, and loading that would run its code. Save its state_dict()."
        )
    if not _is_dict(content):
        raise InputError(f"{path} holds a {type(content).__name__}. Give a file with a state dict.")
    return _sorted_out(path, content)


def _sorted_out(path: Path, content: dict[Any, Any]) -> Foreign:
    candidates = [key for key, value in content.items() if _is_weights(value)]
    key = next((key for key in _WEIGHTS if key in candidates), candidates[0] if len(candidates) == 1 else None)
    if key is None and _is_weights(content):
        return Foreign(content)
    if key is None:
        raise InputError(
            f"Cannot tell which of these in {path} is the model's state dict: {console.some(map(str, content))}. "
            "Save it under the key model_state_dict."
        )
    optimizers, used = {}, {key}
    for name, value in content.items():
        for index, one in enumerate(value if isinstance(value, list) else [value]):
            if _is_dict(one) and "param_groups" in one:
                optimizers[f"{name}[{index}]" if isinstance(value, list) else name] = one
                used.add(name)
    counter = next((name for name in _STEP if _is_count(content.get(name))), None)
    step = None if counter is None else int(content[counter])
    if step and "pytorch-lightning_version" in content and len(optimizers) > 1:
        step //= len(optimizers)  # Lightning counts the steps of each optimizer
    return Foreign(content[key], optimizers, step, [str(name) for name in content if name not in {*used, counter}])


def of_checkpoint(folder: Path, found: Manifest, weights_only: bool) -> Foreign:
    """One of the harness's own checkpoints, for a model that need not be the same."""
    if (module := found.only("module", "model")) is None:
        raise InputError(f"{folder} holds {console.some(found.kinds)}. Track the one to use under the name model.")
    source, optimizers = reader.CheckpointReader.at(folder, found), {}
    for name in (name for name, kind in found.kinds.items() if kind == "optimizer" and not weights_only):
        state = optimizers[name] = source.value(name)
        state["state"] = {key.removeprefix(f"{module}."): value for key, value in state["state"].items()}
        for group in state["param_groups"]:
            group["params"] = [key.removeprefix(f"{module}.") for key in group["params"]]
    unused = [name for name in found.kinds if name not in (module, *optimizers) and name[0] != "_"]
    return Foreign(source.value(module), optimizers, found.step, unused)


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict) and not isinstance(value, unpickling.Skipped)


def _is_weights(value: Any) -> bool:
    if not _is_dict(value) or not any(map(torch.is_tensor, value.values())):
        return False
    return all(isinstance(key, str) and (torch.is_tensor(v) or "_extra_state" in key) for key, v in value.items())


def _is_count(value: Any) -> bool:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    return type(value) is int and value >= 0


def _read_file(path: Path) -> Any:
    with open(path, "rb") as file:
        head = file.read(9)
    if head[8:] == b"{":
        return _read_safetensors([path])
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program. Save its state_dict() instead")
            # torch.load would not notice. A checksum of zero means that none was written.
            if (damaged := archive.testzip()) and archive.getinfo(damaged).CRC:
                raise ValueError(f"{damaged} in it does not match its checksum")
    return _load(path)


def _read_safetensors(paths: list[Path]) -> dict[str, torch.Tensor]:
    names, get = reader.open_tensors(paths)
    return {name: get(name).clone() for name in names}


def _unpickler(more: Mapping[str, Any] = types.MappingProxyType({})) -> type[pickle.Unpickler]:
    rebuilders = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
    allowed = {
        **{f"torch._utils.{name}": getattr(torch._utils, name) for name in rebuilders},
        **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
        "torch.Size": torch.Size,
        "torch.storage.UntypedStorage": types.SimpleNamespace(dtype=torch.uint8),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: data.to(dtype),
        "torch._utils._rebuild_device_tensor_from_numpy": lambda data, dtype, *_: torch.tensor(data).to(dtype),
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    }
    return unpickling.restricted({**allowed, **more}, lambda name: None)


def _load(source: Path | io.BytesIO) -> Any:
    unpickler = _unpickler()
    module = types.ModuleType("restricted")
    vars(module).update(Unpickler=unpickler, load=lambda file, **options: unpickler(file, **options).load())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(source, map_location="cpu", pickle_module=module, weights_only=False)


def _read_folder(folder: Path) -> Any:
    if not (folder / ".metadata").is_file():
        if paths := sorted(folder.glob("*.safetensors")):
            return _read_safetensors(paths)
        raise ValueError("it is no run, and has neither DCP's .metadata nor .safetensors files")
    # DCP's own reader unpickles without restriction.
    from torch.distributed.checkpoint import filesystem, metadata

    classes = (metadata.Metadata, metadata.MetadataIndex, filesystem._StorageInfo)
    with open(folder / ".metadata", "rb") as file:
        index = _unpickler({f"{one.__module__}.{one.__name__}": one for one in classes})(file).load()
    parts = defaultdict(list)
    for item, place in index.storage_data.items():
        with open(folder / Path(place.relative_path).name, "rb") as file:
            file.seek(place.offset)
            parts[item.fqn].append((_load(io.BytesIO(file.read(place.length))), item.offset))
    content: dict[Any, Any] = {}
    for name in index.state_dict_metadata:
        *parents, last = (index.planner_data or {}).get(name, (name,))
        node = content
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = reader.assembled(parts[name])
    return _with_lists(content)


def _with_lists(node: Any) -> Any:
    """DCP's paths spell a list as a dict that is keyed from 0."""
    if not _is_dict(node):
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    return [node[index] for index in range(len(node))] if node and set(node) == set(range(len(node))) else node
