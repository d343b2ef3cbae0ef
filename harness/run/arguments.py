"""What a script passes to `Run`, in the form in which it is recorded."""

import argparse
import json
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from harness.runtime.errors import InputError


def key(name: str, in_step: bool) -> str:
    """The row's key for a logged name."""
    if "/" in name:
        what, _, split = name.rpartition("/")
        return f"{split}/{what}" if split in ("train", "val", "test") else name  # TensorBoard's Loss/train
    if name.startswith(("val_", "test_", "train_")) and (in_step or not name.startswith("train_")):
        return name.replace("_", "/", 1)
    return f"train/{name}" if in_step else f"epoch/{name}"


def scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach()
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    raise InputError(f"run.log({name}=...) needs one number, not this {type(value).__name__}. Reduce it first.")


def plain(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe as it will read back from config.yaml."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike | torch.device | torch.dtype):
            return str(value)
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Sequence):
            return list(value)
        raise InputError(f"The recipe holds a {type(value).__name__}. Use numbers, text, lists and dicts.")

    return json.loads(
        json.dumps(vars(recipe) if isinstance(recipe, argparse.Namespace) else dict(recipe), default=convert)
    )
