"""This module turns what a script logs into the keys and numbers of a row."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from harness.metrics import keys
from harness.runtime.errors import InputError


def by_key(values: Mapping[str, Any], in_step: bool) -> dict[str, Any]:
    """Return the values under their keys. A step's tensor stays on its accelerator, to be read later with others."""
    row: dict[str, Any] = {}
    for name, value in values.items():
        key = keys.of_name(name, in_step)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            read_now = value.is_cpu or keys.is_evaluation(key)
            row[key] = float(value.item()) if read_now else value.detach().clone()
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            row[key] = float(value)
        else:
            raise InputError(f"run.log({name}=...) needs one number, not this {type(value).__name__}. Reduce it first.")
    return row
