"""This module moves batches to a device, including a device that has no float64.

NumPy's default dtype is float64, and `default_collate` makes it from Python floats. MPS refuses to take such a tensor.
Arc A-series cards take it and then cannot cast it. For those devices the cast therefore happens on the host.
"""

import copy
import functools
from collections.abc import MutableMapping
from typing import Any

import torch

from harness.runtime import console, torch_private
from harness.runtime.hardware import capabilities, devices, faults

_SINGLE_PRECISION = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def moved(batch: Any, device: torch.device | None) -> Any:
    """Return the batch with its tensors, and any other objects that have a `to` method, on the device."""
    if device is None or device == devices.CPU:
        return batch

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _fitted(value, device).to(device, non_blocking=capabilities.pins_memory(device))
        if not hasattr(value, "to"):
            return value
        if not has_float64(device):
            value = _fitted_object(value, device, {})
        return value.to(device)

    return torch_private.tree_map(move, batch)


def tensor_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return one tensor on the device, in single precision if the device has no double precision."""
    return _fitted(tensor, device).to(device)


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Return whether the device can both hold a float64 tensor and cast it."""
    if device.type == "cpu":
        return True
    if not getattr(devices.properties(device), "has_fp64", True):
        return False
    try:
        torch.ones(1, dtype=torch.float64).to(device).float()
    except (RuntimeError, TypeError) as problem:
        if faults.fault_of(problem):  # a full or lost device says nothing about its dtypes
            raise
        return False
    return True


def _fitted(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor, still where it is, in a dtype that the device can take."""
    if tensor.dtype not in _SINGLE_PRECISION or has_float64(device):
        return tensor
    _announce_cast(device)
    return tensor.to(_SINGLE_PRECISION[tensor.dtype])


def _fitted_object(value: Any, device: torch.device, seen: dict[int, Any]) -> Any:
    """Return an object that moves itself, such as transformers' BatchFeature, with its tensors fitted to the device.

    The object is copied if anything in it has to change. `seen` holds the results so far, and so ends cycles.
    """
    if isinstance(value, torch.Tensor):
        return _fitted(value, device)
    is_mapping = isinstance(value, MutableMapping)
    if not (is_mapping or (hasattr(value, "to") and hasattr(value, "__dict__"))):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value
    changes = {}
    for key, item in (value if is_mapping else vars(value)).items():
        before = torch_private.tree_leaves(item)
        fitted = torch_private.tree_map(lambda leaf: _fitted_object(leaf, device, seen), item)
        if any(old is not new for old, new in zip(before, torch_private.tree_leaves(fitted), strict=True)):
            changes[key] = fitted
    if changes:
        duplicate = seen[id(value)] = copy.copy(value)
        (duplicate if is_mapping else vars(duplicate)).update(changes)
    return seen[id(value)]


@functools.cache
def _announce_cast(device: torch.device) -> None:
    """Say once for each device that data loses precision on its way there."""
    console.say(f"{devices.hardware(device)} has no float64, so such data is cast to float32 before it is moved there.")
