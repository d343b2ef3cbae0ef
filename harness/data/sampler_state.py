"""`SamplerState` saves what a sampler carries from one epoch to the next, such as a list that it shuffles in place.

Most samplers carry nothing, since their order follows from the seed and the epoch. For them nothing is saved.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from harness.data import sampling

Attributes = dict[str, Any]  # by "LEVEL.NAME", where level 0 is the outermost of the nested samplers

_CONTAINERS = (list, tuple, set, collections.deque)
_DATASET_ATTRIBUTES = ("data_source", "dataset")


class SamplerState:
    """A SamplerState follows a sampler's plain attributes, and holds those that have changed since it first saw them.

    Each is kept twice: as it is now, and as it was when the current epoch's order began to be drawn. A resume in
    mid-epoch draws that order again, and so needs the latter.
    """

    def __init__(self, sampler: Any = None) -> None:
        self._sampler = sampler
        self._first: Attributes = copy.deepcopy(_attributes(sampler))
        self._changed: set[str] = set()
        self._epoch: int | None = None
        self._at_start: Attributes = {}
        self._loaded: Attributes = {}  # the values of a checkpoint, until its epoch has been drawn again

    def follows(self, sampler: Any) -> bool:
        """Return whether this is the very sampler whose state is kept here."""
        return sampler is self._sampler

    def begin_epoch(self, sampler: Any, epoch: int) -> None:
        """Call this just before an epoch's order is drawn. If it was drawn before, the sampler is wound back."""
        if not self.follows(sampler):  # the loop makes a new one for each epoch, or this is the first sight of it
            self._sampler = sampler
            self._first = copy.deepcopy(_attributes(sampler))
        if epoch == self._epoch:
            _assign(sampler, self._at_start)
        else:
            self._loaded = {}
        self._epoch = epoch
        self._at_start = copy.deepcopy(_attributes(sampler))

    def caught_up(self) -> None:
        """Call this once the used part of the epoch is skipped. It puts back what the loop itself had changed."""
        current = _attributes(self._sampler)
        untouched = [name for name in self._loaded if _equal(current.get(name), self._at_start.get(name))]
        _assign(self._sampler, {name: self._loaded[name] for name in untouched})
        self._loaded = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes that have changed, or an empty dict if none has."""
        current = self._loaded if self._sampler is None else _attributes(self._sampler)
        self._changed.update(name for name, value in current.items() if not _equal(value, self._first.get(name)))
        names = sorted(self._changed & current.keys())
        if not names:
            return {}
        at_start = {name: self._at_start[name] for name in names if name in self._at_start}
        return {"now": {name: current[name] for name in names}, "epoch": self._epoch, "at_start": at_start}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Give the sampler the saved attributes, or keep them until `begin_epoch` shows which sampler is meant."""
        self._loaded = copy.deepcopy(saved.get("now", {}))
        self._epoch = saved.get("epoch")
        self._at_start = copy.deepcopy(saved.get("at_start", {}))
        self._changed = set(self._loaded)
        _assign(self._sampler, self._loaded)


@contextlib.contextmanager
def preserved(sampler: Any) -> Iterator[None]:
    """Leave a sampler's plain attributes as they were, whatever is drawn from it meanwhile."""
    before = copy.deepcopy(_attributes(sampler))
    try:
        yield
    finally:
        _assign(sampler, before)


def _attributes(sampler: Any) -> Attributes:
    """Return the attributes that a checkpoint can hold, of a sampler and of those nested in it."""
    attributes = {}
    for level, owner in enumerate(sampling.nested(sampler)):
        of_class = {name: value for name, value in vars(type(owner)).items() if not name.startswith("__")}
        for name, value in {**of_class, **getattr(owner, "__dict__", {})}.items():
            is_told = name == "epoch" and hasattr(owner, "set_epoch")
            if name not in _DATASET_ATTRIBUTES and not is_told and _is_plain(value):
                attributes[f"{level}.{name}"] = value
    return attributes


def _is_plain(value: Any) -> bool:
    """Return whether a value is made of numbers, text and arrays. A container is judged by its first item."""
    if isinstance(value, dict):
        return all(map(_is_plain, next(iter(value.items()), ())))
    if isinstance(value, _CONTAINERS):
        return _is_plain(next(iter(value), None))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str | np.number | torch.Tensor)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(item, second[key]) for key, item in first.items())
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # it is a list of arrays or tensors
        return len(first) == len(second) and all(map(_equal, first, second))


def _assign(sampler: Any, attributes: Attributes) -> None:
    """Give a sampler these values. Lists and arrays are filled in place, for whatever else holds them."""
    owners = sampling.nested(sampler) if sampler is not None else []
    for key, saved in attributes.items():
        level, _, name = key.partition(".")
        if int(level) >= len(owners):
            continue
        owner = owners[int(level)]
        live = getattr(owner, name, None)
        if _equal(live, saved):
            continue
        value = copy.deepcopy(saved)
        if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
            value = value.to(live.device)
        is_same_array = isinstance(live, np.ndarray | torch.Tensor) and live.shape == getattr(value, "shape", None)
        if is_same_array or (isinstance(live, list) and isinstance(value, list)):
            live[... if is_same_array else slice(None)] = value  # type: ignore[index]
        elif isinstance(live, dict) and isinstance(value, dict):
            live.clear()
            live.update(value)
        else:
            setattr(owner, name, value)
