"""This module exports a checkpoint as one .safetensors or .pt file for other programs."""

import contextlib
import itertools
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from harness.checkpoint import state_file, tree
from harness.checkpoint.manifest import SHARDED_FORMAT, Manifest
from harness.checkpoint.reader import CheckpointReader, Unread
from harness.runtime import console, files, torch_private
from harness.runtime.errors import InputError, RunError


def write(source: CheckpointReader, output: Path, ema: bool) -> None:
    """Write the checkpoint to `output`, in the format that its suffix names. With `ema`, take the averaged weights."""
    manifest = source.manifest
    if ema and "ema" not in manifest.kinds:
        raise InputError(f"{source.folder} has no EMA weights. Train with trainer.ema=0.999, or drop --ema.")
    entry = "ema" if ema else manifest.only("module", "model")
    if entry:
        weights = source.unread_weights(entry)
    else:  # a user's own loop with several models
        modules = [name for name, kind in manifest.kinds.items() if kind == "module"]
        weights = {f"{name}.{key}": value for name in modules for key, value in source.unread(name).items()}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(output) as partial:
            if output.suffix.lower() == ".safetensors":
                _write_safetensors(weights, manifest, partial)
            else:
                with _fetching(source, output.parent) as fetch:
                    torch.save(_tutorial_layout(source, weights, fetch), partial)
    except (OSError, RuntimeError, safetensors.SafetensorError) as problem:
        raise RunError(f"Could not write {output}: {problem}. Choose a writable place with room.") from None


def _write_safetensors(weights: dict[str, Any], manifest: Manifest, path: Path) -> None:
    """Write the weights alone, a tensor at a time, with the step in the file's metadata."""
    if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor | Unread)]:
        raise InputError(f"{console.some(others)} is no tensor, so it does not fit .safetensors. Export a .pt.")
    if sparse := [key for key, value in weights.items() if isinstance(value, torch.Tensor) and value.is_sparse]:
        raise InputError(f"{console.some(sparse)} is sparse, so it does not fit .safetensors. Export a .pt.")

    def content_of(key: str) -> np.ndarray:
        value = weights[key]
        return tree.content_of(value.source.read(value.name) if isinstance(value, Unread) else value)

    outlines = {key: item.outline if isinstance(item, Unread) else tree.outline(item) for key, item in weights.items()}
    state_file.stream(path, outlines, content_of, {"format": "pt", "step": str(manifest.step)})


@contextlib.contextmanager
def _fetching(source: CheckpointReader, scratch: Path) -> Iterator[Callable[[str], torch.Tensor]]:
    """Yield a function that reads a tensor for `torch.save`, which wants all of them at once.

    A sharded checkpoint may not fit the memory. So its tensors go into a mapped temporary file in `scratch`.
    """
    if source.manifest.format != SHARDED_FORMAT:
        yield lambda name: source.read(name).clone()
        return
    with tempfile.TemporaryFile(dir=scratch) as file:
        sizes = [state_file.size_of(entry) for entry in source.tensors.values()]
        *starts, end = itertools.accumulate((size + -size % 64 for size in sizes), initial=0)
        places = dict(zip(source.tensors, starts, strict=True))
        file.truncate(end + 1)
        mapped = mmap.mmap(file.fileno(), 0)

        def fetch(name: str) -> torch.Tensor:
            tensor = source.read(name)
            if not tensor.numel():
                return tensor
            file.seek(places[name])
            file.write(tree.content_of(tensor).data)  # not through the map, where a full disk would be a SIGBUS
            file.flush()
            flat = torch.frombuffer(mapped, dtype=tensor.dtype, count=tensor.numel(), offset=places[name])
            return flat.view(tensor.shape)

        yield fetch


def _tutorial_layout(
    source: CheckpointReader, unread: dict[str, Any], fetch: Callable[[str], torch.Tensor]
) -> dict[str, Any]:
    """Return the dict that PyTorch's tutorial saves: the epoch, the loss and each object's state dict."""
    manifest = source.manifest
    weights = {key: fetch(value.name) if isinstance(value, Unread) else value for key, value in unread.items()}
    # As in the tutorial, the epoch is the one in which the last step ran.
    epoch = manifest.epoch if manifest.offset else manifest.epoch - 1
    content = {"epoch": epoch, "step": manifest.step, "model_state_dict": weights}
    if manifest.notes.loss is not None:
        content["loss"] = manifest.notes.loss
    for name, kind in manifest.kinds.items():
        key = kind if manifest.only(kind, kind) == name else name
        if kind == "optimizer":
            content[f"{key}_state_dict"] = _by_position(tree.join(source.state[name], fetch))
        elif kind in ("scheduler", "scaler"):
            content[f"{key}_state_dict"] = source.value(name)
    return torch_private.tree_map_only(np.generic, np.generic.item, content)  # or torch.load would refuse the file


def _by_position(state: dict[str, Any]) -> dict[str, Any]:
    """Convert an optimizer's saved state, which is keyed by parameter name, to PyTorch's keying by position."""
    if "own_layout" in state:
        return state["own_layout"]
    names = [name for group in state["param_groups"] for name in group["params"]]
    position = {name: index for index, name in enumerate(names)}
    return {
        **state,
        "state": {position[name]: values for name, values in state["state"].items()},
        "param_groups": [
            {**group, "params": [position[name] for name in group["params"]]} for group in state["param_groups"]
        ],
    }
