"""The files of other programs' checkpoints. They are read on the CPU, and none of their code is run."""

import fnmatch
import io
import json
import pickle
import re
import types
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from harness.checkpoint import reader
from harness.runtime import unpickling
from harness.runtime.errors import InputError

_BESIDE = {"optimizer": "optimizer.*", "scheduler": "scheduler.*", "scaler": "scaler.*", "ema": "*ema*.*"}
_FAULTS = (OSError, EOFError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, ImportError)


def read(path: Path) -> Any:
    try:
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except (*_FAULTS, pickle.UnpicklingError, zipfile.BadZipFile, safetensors.SafetensorError) as problem:
        reason = next(iter(str(problem).splitlines()), type(problem).__name__)
        raise InputError(f"Cannot read {path} as a checkpoint: {reason}\nCheck the path and the file.") from None


def is_dict(value: Any) -> bool:
    return isinstance(value, dict) and not isinstance(value, unpickling.Skipped)


def is_weights(value: Any) -> bool:
    if not is_dict(value) or not any(map(torch.is_tensor, value.values())):
        return False
    return all(isinstance(key, str) and (torch.is_tensor(v) or "_extra_state" in key) for key, v in value.items())


def equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(one, second[key]) for key, one in first.items() if torch.is_tensor(one)
    )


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


def _read_loose_files(folder: Path) -> dict[str, Any]:
    """A folder as transformers, accelerate and peft write them."""
    there = {path.name: path for path in sorted(folder.iterdir()) if path.is_file()}
    binary = [name for name in there if name.endswith((".safetensors", ".bin", ".pt", ".pth"))]
    beside = {key: names[0] for key, pattern in _BESIDE.items() if (names := fnmatch.filter(binary, pattern))}
    sets = {}  # each a whole model
    for name in fnmatch.filter(there, "*.index.json"):
        sets[name] = sorted({Path(one).name for one in json.loads(there[name].read_bytes())["weight_map"].values()})
    taken = {*beside.values(), *(shard for shards in sets.values() for shard in shards)}
    for name in binary:
        if name not in taken and (name.endswith(".safetensors") or "model" in name):
            sets.setdefault(re.sub(r"(shard|model)?-\d+(-of-\d+)?", "", name), []).append(name)
    if not sets:
        raise ValueError("it is no run, and has neither DCP's .metadata nor a file of weights")
    loaded = [_read_shards([folder / name for name in names]) for names in sets.values()]
    if not all(is_weights(one) and equal(loaded[0], one) for one in loaded):
        named = [name if name in there else names[0] for name, names in sets.items()]
        raise ValueError(
            f"it holds more than one set of weights: {', '.join(named)}. Name one file, or move the others"
        )
    content = {"model": loaded[0], **{key: _read_file(there[name]) for key, name in beside.items()}}
    if "trainer_state.json" in there:
        content["global_step"] = json.loads(there["trainer_state.json"].read_bytes()).get("global_step")
    read = {*taken, *sets, *(name for names in sets.values() for name in names), "trainer_state.json"}
    return content | dict.fromkeys(name for name in there if name not in read)


def _read_shards(paths: list[Path]) -> Any:
    if all(path.suffix == ".safetensors" for path in paths):
        return _read_safetensors(paths)
    return {key: value for path in paths for key, value in _read_file(path).items()}


def _read_folder(folder: Path) -> Any:
    if not (folder / ".metadata").is_file():
        return _read_loose_files(folder)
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
    if not is_dict(node):
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    return [node[index] for index in range(len(node))] if node and set(node) == set(range(len(node))) else node
