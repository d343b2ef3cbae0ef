"""This module takes fingerprints of the state that a step has in Python, which a CUDA graph neither reads nor moves."""

import functools
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.checkpoint import tree
from harness.runtime import seeding, torch_private
from harness.script import untracked
from harness.training.graphs.replayed import PLAIN

_MOST_ITEMS = 64  # that are looked at in one list or dict
_CONTAINERS = (dict, list, tuple, set, deque)
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}  # its tables of hooks, parameters and submodules
_is_users_class: Callable[[Any], bool] = functools.cache(untracked.is_users_class)

Fingerprints = dict[str, Hashable]


def members(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values that the roots hold, with their paths, looking into modules and into the user's own objects."""
    waiting = list(roots.items())
    seen = set(map(id, roots.values()))
    classes: dict[type, None] = {}  # a set that keeps its order
    while waiting:
        path, owner = waiting.pop()
        classes[type(owner)] = None
        for part_path, part in _parts(path, owner):
            if not _has_members(part):
                yield part_path, part
            elif id(part) not in seen:
                seen.add(id(part))
                waiting.append((part_path, part))
    for kind in filter(_is_users_class, classes):
        yield from _shared_values(kind)


def _parts(path: str, owner: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's attributes, and the objects with attributes of their own in any list or dict among them."""
    attributes = getattr(owner, "__dict__", {})
    if isinstance(owner, nn.Module):
        attributes = {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
        attributes |= torch_private.buffer_table(owner) | dict(owner.named_children())
        attributes["hooks"] = torch_private.forward_hooks(owner)
    for name, value in attributes.items():
        yield f"{path}.{name}", value
        if isinstance(value, _CONTAINERS):
            yield from ((f"{path}.{name}[{at}]", item) for at, item in enumerate(_items(value)) if _has_members(item))


def _shared_values(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and strings that are attributes of a class, or global variables of its file."""
    for holder in (kind, sys.modules[kind.__module__]):
        for name, value in vars(holder).items():
            if isinstance(value, PLAIN):
                yield f"{holder.__name__}.{name}", value


def _has_members(value: Any) -> bool:
    is_helper = _is_users_class(type(value)) and hasattr(value, "__dict__")
    return isinstance(value, nn.Module) or (is_helper and not isinstance(value, (Tensor, *_CONTAINERS)))


def _items(container: Any) -> Iterator[Any]:
    return itertools.islice(container.values() if isinstance(container, dict) else container, _MOST_ITEMS)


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
    if isinstance(value, _CONTAINERS):
        return len(value), *map(_fingerprint, _items(value))
    return None
