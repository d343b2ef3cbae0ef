"""This module takes fingerprints of the state that a step has in Python, which a CUDA graph neither reads nor moves."""

import functools
import itertools
import pickle
import random
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.checkpoint import tree
from harness.runtime import seeding, torch_private
from harness.script import untracked
from harness.training.graphs.replayed import PLAIN

_MOST_ITEMS = 64  # that are looked at in one list or dict
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}  # its tables of hooks, parameters and submodules
_is_users_class = functools.cache(untracked.is_users_class)

Fingerprints = dict[str, Hashable]


def members(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes and buffers of the roots, with their paths, and those of all modules and helpers in them."""
    waiting = list(roots.items())
    seen = set(map(id, roots.values()))
    while waiting:
        path, owner = waiting.pop()
        attributes = getattr(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            attributes = {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
            attributes |= torch_private.buffer_table(owner) | dict(owner.named_children())
        for name, value in attributes.items():
            if not _has_members(value):
                yield f"{path}.{name}", value
            elif id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{path}.{name}", value))


def _has_members(value: Any) -> bool:
    is_helper = _is_users_class(type(value)) and hasattr(value, "__dict__")
    return isinstance(value, nn.Module) or (is_helper and not isinstance(value, Tensor | dict | list | tuple))


def of_members(roots: Mapping[str, Any]) -> Fingerprints:
    """Return a fingerprint of each of the roots' members, by its path."""
    return {path: _fingerprint(value) for path, value in members(roots)}


def of_global_generators() -> Fingerprints:
    """Return a fingerprint of each of the host's global random generators, by a name for messages."""
    return {
        "torch's generator on the CPU": _fingerprint(torch.get_rng_state()),
        "NumPy's generator": _fingerprint(np.random.get_state()),
        "Python's random": random.getstate(),
    }


def changed(before: Fingerprints, after: Fingerprints) -> list[str]:
    """Return the names whose fingerprints differ."""
    return [name for name in before | after if before.get(name) != after.get(name)]


def _fingerprint(value: Any) -> Hashable:
    """Return something that changes whenever the value changes in a way that a replay would miss."""
    if isinstance(value, (*PLAIN, np.generic)):
        return repr(value)  # a NaN is not equal to itself
    if isinstance(value, Tensor):  # on the device, a graph sees the content, as long as it stays where it is
        return tree.describe(value.detach())["checksum"] if value.is_cpu else (value.data_ptr(), value.shape)
    if isinstance(value, torch.Generator) and value.device.type != "cpu":
        return None  # PyTorch itself refuses to capture a draw from it
    if isinstance(value, (np.ndarray, *seeding.GENERATORS)):
        return pickle.dumps(value)
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return len(value), *map(_fingerprint, itertools.islice(items, _MOST_ITEMS))
    return None
