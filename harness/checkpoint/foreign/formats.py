"""This module reads the files of other programs' checkpoints. It loads them on the CPU and runs none of their code."""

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

# The files that may lie beside the weights in a folder, by the key under which their content is returned.
_SIDE_FILES = {"optimizer": "optimizer.*", "scheduler": "scheduler.*", "scaler": "scaler.*", "ema": "*ema*.*"}
_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, ImportError)


class UnorderedWeights(dict[str, torch.Tensor]):
    """This dict marks weights from safetensors, which sorts its keys and so loses the order of the model's layers."""


def read(path: Path) -> Any:
    """Return the content of a checkpoint file or folder, as nested dicts, lists and tensors."""
    try:
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except (*_READ_ERRORS, pickle.UnpicklingError, zipfile.BadZipFile, safetensors.SafetensorError) as problem:
        reason = next(iter(str(problem).splitlines()), type(problem).__name__)
        raise InputError(f"Cannot read {path} as a checkpoint: {reason}\nCheck the path and the file.") from None


def is_dict(value: Any) -> bool:
    """Return whether the value is a real dict, and not the stand-in for an object that was not unpickled."""
    return isinstance(value, dict) and not isinstance(value, unpickling.Skipped)


def is_weights(value: Any) -> bool:
    """Return whether the value looks like a module's state dict: tensors by name, and perhaps extra state."""
    if not is_dict(value) or not any(map(torch.is_tensor, value.values())):
        return False
    return all(isinstance(key, str) and (torch.is_tensor(item) or "_extra_state" in key) for key, item in value.items())


def equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether two state dicts have the same keys and equal tensors."""
    if first.keys() != second.keys():
        return False
    return all(torch.equal(value, second[key]) for key, value in first.items() if torch.is_tensor(value))


def _read_file(path: Path) -> Any:
    """Read a safetensors or `torch.save` file. Its first bytes tell which it is, whatever its name."""
    with open(path, "rb") as file:
        head = file.read(9)
    if head[8:] == b"{":
        return _read_safetensors([path])
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program. Save its state_dict() instead")
            # torch.load would not notice. A checksum of zero means that none was written.
            damaged = archive.testzip()
            if damaged and archive.getinfo(damaged).CRC:
                raise ValueError(f"{damaged} in it does not match its checksum")
    return _load(path)


def _read_safetensors(paths: list[Path]) -> UnorderedWeights:
    """Return views of the mapped files, so that a rank that takes some rows of each tensor reads only those."""
    names, read_tensor = reader.open_tensors(paths)
    return UnorderedWeights({name: read_tensor(name) for name in names})


def _unpickler(more: Mapping[str, Any] = types.MappingProxyType({})) -> type[pickle.Unpickler]:
    """Return an unpickler class that builds tensors, plain containers and the classes in `more`, and nothing else."""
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
    """Call `torch.load` with the restricted unpickler, which skips unknown objects where `weights_only` would fail."""
    unpickler = _unpickler()
    module = types.ModuleType("restricted")
    vars(module).update(Unpickler=unpickler, load=lambda file, **options: unpickler(file, **options).load())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(source, map_location="cpu", pickle_module=module, weights_only=False)


def _read_loose_files(folder: Path) -> dict[str, Any]:
    """Read a folder as transformers, accelerate and peft write it, with one file or set of shards for each object.

    The names of the files that were not read become keys with the value None, so that they can be reported.
    """
    paths = {path.name: path for path in sorted(folder.iterdir()) if path.is_file()}
    binary = [name for name in paths if name.endswith((".safetensors", ".bin", ".pt", ".pth"))]
    side_files = {}
    for key, pattern in _SIDE_FILES.items():
        if matches := fnmatch.filter(binary, pattern):
            side_files[key] = matches[0]
    models = _files_of_each_model(paths, [name for name in binary if name not in side_files.values()])
    if not models:
        raise ValueError("it is no run, and has neither DCP's .metadata nor a file of weights")
    loaded = [_read_shards([folder / name for name in shards]) for shards in models.values()]
    if not (all(map(is_weights, loaded)) and all(equal(loaded[0], other) for other in loaded[1:])):
        named = [name if name in paths else shards[0] for name, shards in models.items()]
        raise ValueError(
            f"it holds more than one set of weights: {', '.join(named)}. Name one file, or move the others"
        )
    content = {"model": loaded[0], **{key: _read_file(paths[name]) for key, name in side_files.items()}}
    if "trainer_state.json" in paths:
        content["global_step"] = json.loads(paths["trainer_state.json"].read_bytes()).get("global_step")
    all_shards = [name for shards in models.values() for name in shards]
    used = {*side_files.values(), *models, *all_shards, "trainer_state.json"}
    return content | dict.fromkeys(name for name in paths if name not in used)


def _files_of_each_model(paths: Mapping[str, Path], candidates: list[str]) -> dict[str, list[str]]:
    """Group a folder's weight files into whole models, by their index file or else by their names less the numbers."""
    models = {}
    for index_name in fnmatch.filter(paths, "*.index.json"):
        weight_map = json.loads(paths[index_name].read_bytes())["weight_map"]
        models[index_name] = sorted({Path(shard).name for shard in weight_map.values()})
    indexed = {shard for shards in models.values() for shard in shards}
    for name in candidates:
        if name not in indexed and (name.endswith(".safetensors") or "model" in name):
            unnumbered = re.sub(r"(shard|model)?-\d+(-of-\d+)?", "", name)
            models.setdefault(unnumbered, []).append(name)
    return models


def _read_shards(paths: list[Path]) -> Any:
    """Merge the files of one model into one state dict."""
    if all(path.suffix == ".safetensors" for path in paths):
        return _read_safetensors(paths)
    return {key: value for path in paths for key, value in _read_file(path).items()}


def _read_folder(folder: Path) -> Any:
    if not (folder / ".metadata").is_file():
        return _read_loose_files(folder)
    return _read_dcp_folder(folder)


def _read_dcp_folder(folder: Path) -> Any:
    """Read a torch.distributed.checkpoint folder without its own reader, which unpickles with no restriction."""
    from torch.distributed.checkpoint import filesystem, metadata

    classes = (metadata.Metadata, metadata.MetadataIndex, filesystem._StorageInfo)
    with open(folder / ".metadata", "rb") as file:
        index = _unpickler({f"{cls.__module__}.{cls.__name__}": cls for cls in classes})(file).load()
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
    """Turn each dict whose keys are 0, 1, 2 and so on back into the list that DCP flattened."""
    if not is_dict(node):
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    if node and set(node) == set(range(len(node))):
        return [node[index] for index in range(len(node))]
    return node
