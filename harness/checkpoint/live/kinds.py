"""Tell what kind a tracked object is. The kind decides how it is saved, and when and how it is restored."""

import functools
import sys
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint import generators
from harness.runtime import user_code
from harness.runtime.errors import InputError

# Manifests name these kinds, so an object's kind must never change from one release to the next.
_BY_CLASS: dict[str, type] = {
    "module": nn.Module,
    "tensor": torch.Tensor,
    "dict": dict,
    "list": list,
    "optimizer": Optimizer,
    "scheduler": LRScheduler,
    "scaler": torch.amp.GradScaler,
    "generator": torch.Generator,
}
_BY_CLASS_WITHOUT_STATE_DICT: dict[str, type] = {"array": np.ndarray, "deque": deque, "set": set, "tuple": tuple}

# An object of one of these kinds is its own state. `random` is a generator of NumPy's or Python's.
VALUES = ("dict", "list", *_BY_CLASS_WITHOUT_STATE_DICT, "random")
OPAQUE = "opaque"
# The kind of a further entry that the harness adds for an object, and only while there is something to put in it.
UNSAVED = "unsaved"
# An optimizer is restored after its parameters, and a scheduler after its optimizer.
RESTORE_ORDER = ("module", "tensor", *VALUES, "optimizer", "scheduler", "scaler", "generator", "object", OPAQUE)


def kind_of(name: str, value: Any) -> str:
    """Return the kind of an object that is tracked as it is. Raise InputError if it cannot be restored in place."""
    for kind, cls in _BY_CLASS.items():
        if isinstance(value, cls):
            return kind
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return "object"
    for kind, cls in _BY_CLASS_WITHOUT_STATE_DICT.items():
        if isinstance(value, cls):
            return kind
    if generators.family_of(value):
        return "random"
    if isinstance(value, int | float | str | bytes | np.generic | None):
        remedy = "Keep it in a dict, use it only through that dict, and track the dict."
    else:
        remedy = f"Track it as {name}=harness.Opaque(...), or give it state_dict and load_state_dict."
    raise InputError(f"{name} is a {type(value).__name__}, which cannot be restored in place. {remedy}")


def has_state_dict(value: Any) -> bool:
    """Return whether a value's class can save and load it."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_users(value: Any) -> bool:
    """Return whether a value's class is from the user's own code, and not from an installed library."""
    return _is_users_module(type(value).__module__)


@functools.lru_cache(256)
def _is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (isinstance(path, str) and user_code.is_users(path))


def is_component(value: Any) -> bool:
    """Return whether a value keeps state in attributes that are worth a look: it is the user's, or has a `state_dict`.

    Modules and optimizers have their own ways, and a dataset's attributes are its data.
    """
    if isinstance(value, nn.Module | Optimizer | torch.Tensor | torch.utils.data.Dataset | type):
        return False
    return hasattr(value, "__dict__") and (has_state_dict(value) or is_users(value))
