"""This module exports a checkpoint as one .safetensors or .pt file for other programs."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from harness.checkpoint.manifest import Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import console, files, torch_private
from harness.runtime.errors import InputError, RunError


def write(source: CheckpointReader, output: Path, ema: bool) -> None:
    """Write the checkpoint to `output`, in the format that its suffix names. With `ema`, take the averaged weights."""
    manifest = source.manifest
    if ema and "ema" not in manifest.kinds:
        raise InputError(f"{source.folder} has no EMA weights. Train with trainer.ema=0.999, or drop --ema.")
    entry = "ema" if ema else manifest.only("module", "model")
    if entry:
        weights = source.weights(entry)
    else:  # a user's own loop with several models
        modules = [name for name, kind in manifest.kinds.items() if kind == "module"]
        weights = {f"{name}.{key}": value for name in modules for key, value in source.value(name).items()}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(output) as partial:
            if output.suffix.lower() == ".safetensors":
                _write_safetensors(weights, manifest, partial)
            else:
                torch.save(_tutorial_layout(source, manifest, weights), partial)
    except (OSError, RuntimeError, safetensors.SafetensorError) as problem:
        raise RunError(f"Could not write {output}: {problem}. Choose a writable place with room.") from None


def _write_safetensors(weights: dict[str, Any], manifest: Manifest, path: Path) -> None:
    """Write the weights alone, with the step in the file's metadata."""
    if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(f"{console.some(others)} is no tensor, so it does not fit .safetensors. Export a .pt.")
    path.touch()
    mode = path.stat().st_mode
    safetensors.torch.save_file(weights, path, {"format": "pt", "step": str(manifest.step)})
    files.set_mode(path, mode)  # safetensors ignores the umask


def _tutorial_layout(source: CheckpointReader, manifest: Manifest, weights: dict[str, Any]) -> dict[str, Any]:
    """Return the dict that PyTorch's tutorial saves: the epoch, the loss and each object's state dict."""
    # As in the tutorial, the epoch is the one in which the last step ran.
    epoch = manifest.epoch if manifest.offset else manifest.epoch - 1
    content = {"epoch": epoch, "step": manifest.step, "model_state_dict": weights}
    if manifest.notes.loss is not None:
        content["loss"] = manifest.notes.loss
    for name, kind in manifest.kinds.items():
        key = kind if manifest.only(kind, kind) == name else name
        if kind == "optimizer":
            content[f"{key}_state_dict"] = _by_position(source.value(name))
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
