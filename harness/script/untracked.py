"""`Untracked` notices objects of a script that have state, change in training, and were not given to `run.track`.

Such an object starts anew at a resume, often without any effect on the next few steps. So each checkpoint keeps a small
fingerprint of it, and a resume that finds another one calls the seam broken.
"""

import contextlib
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from harness.checkpoint import optimizers
from harness.checkpoint.state import State
from harness.runtime import console, seeding, torch_private
from harness.script.call_site import is_installed
from harness.script.step_marks import sample_of

MOST_ITEMS = 64  # of each container, when searching the script's variables
NOT_TRACKED = "is not tracked"  # the drill knows these faults by this
WAS_REPLACED = f"was replaced in training by another, which {NOT_TRACKED}"
_SHARED_BY_VALUE = (int, float, str)  # two variables may hold the same such object by chance
_AVERAGES = ("ema", "averag", "swa")


def named_objects(variables: Mapping[str, Any], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield each variable, then what its containers and the user's own objects hold, under the name that reaches it."""
    seen: set[int] = set()
    level = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    for _ in range(depth + 1):
        inner: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen or isinstance(value, _SHARED_BY_VALUE):
                seen.add(id(value))
                yield name, value
                inner += itertools.islice(_members(name, value), MOST_ITEMS)
        level = inner


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is dict:
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int))
    elif type(value) in (list, tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif not has_state(value) and is_users_class(type(value)):
        yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())


def is_users_class(kind: type) -> bool:
    """Return whether a class is defined in the user's own code, or is a plain namespace."""
    if kind is types.SimpleNamespace or kind.__module__ == "__main__":
        return True
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(path, str) and not is_installed(path)


def has_state(value: Any) -> bool:
    """Return whether a value is of a kind that is meant to be saved: a generator, or something with a `state_dict`."""
    if issubclass(type(value), seeding.GENERATORS):
        return value is not torch.default_generator
    is_data = issubclass(type(value), Dataset | DataLoader | Sampler)
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict") and not is_data


class Untracked:
    """An Untracked watches the stateful objects that a script held as its loop began, and every optimizer."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._objects: dict[str, Any] = {}
        self._first: dict[str, str | None] = {}  # each one's fingerprint when the loop began
        self._seeds: dict[str, int] = {}
        self._changed: set[str] = set()
        self._late_optimizers: weakref.WeakValueDictionary[str, Optimizer] = weakref.WeakValueDictionary()
        self._first_updates: weakref.WeakKeyDictionary[Optimizer, tuple[str, int] | None] = weakref.WeakKeyDictionary()
        self._named: set[str] = set()
        self._tracked_tensors: set[int] = set()

    def find_among(self, objects: Mapping[str, Any]) -> None:
        """Begin to watch those of the script's objects that have state and are no part of anything tracked."""
        held = self._held_by_tracked()
        for name, value in objects.items():
            if has_state(value) and id(value) not in held:
                self._objects[name] = value
                self._first[name] = self._fingerprint(value)
                if isinstance(value, torch.Generator):
                    self._seeds[name] = value.initial_seed()
        for value in objects.values():
            if isinstance(value, DataLoader):
                self.pass_over_generators_in(value.generator)

    def pass_over_generators_in(self, data: Any) -> None:
        """Stop watching the generators of data that `run.batches` draws from, since it seeds them itself."""
        if any(isinstance(value, seeding.GENERATORS) for value in self._objects.values()):
            seeded = set(map(id, seeding.generators_in(data).values()))
            self._objects = {name: value for name, value in self._objects.items() if id(value) not in seeded}

    def _held_by_tracked(self) -> set[int]:
        held: set[int] = set()
        for tracked in self._state.objects.values():
            held.update(id(part) for _, part in seeding.parts_of(tracked))
            if isinstance(tracked, nn.Module):
                held.update(map(id, tracked.modules()))
                self._tracked_tensors.update(map(id, itertools.chain(tracked.parameters(), tracked.buffers())))
        self._tracked_tensors.update(map(id, self._state.of_kind("tensor").values()))
        return held

    def see_update(self, optimizer: Optimizer, step: int, variables: Any) -> None:
        """Name an optimizer that has stepped and is not tracked. `variables()` gives the script's, to find its name."""
        if optimizer not in self._first_updates:
            held = self._held_by_tracked()
            is_tracked = any(id(part) in held for part in (optimizer, *optimizers.wrapped(optimizer).values()))
            self._first_updates[optimizer] = None if is_tracked else (_name_of(optimizer, variables()), step)
        first_update = self._first_updates[optimizer]
        if first_update is None:
            return
        name, first_step = first_update
        self._warn(name, "has stepped, and is not the optimizer that was tracked")
        if step > first_step and self._objects.get(name) is not optimizer:  # it is no inner loop's, made for one step
            self._late_optimizers[name] = optimizer

    def replaced(self) -> list[str]:
        """Return the names of the optimizers that the loop has made and gone on using."""
        return list(self._late_optimizers)

    def _warn(self, name: str, what: str) -> None:
        if name not in self._named:
            self._named.add(name)
            console.warn(
                f"{name} {what}, so a resume would lose its state. "
                "Make it once, above the loop, and give it to run.track."
            )

    def fingerprints(self) -> dict[str, str | None]:
        """Return a fingerprint of each object that has changed in training, and warn of it the first time."""
        current = {name: self._fingerprint(value) for name, value in self._objects.items()}
        for name, value in self._objects.items():
            is_reseeded = name in self._seeds and value.initial_seed() != self._seeds[name]
            if is_reseeded:  # the script seeds it again by itself
                self._changed.discard(name)
            elif current[name] != self._first[name]:
                self._changed.add(name)
                if _surely_matters(name, value):
                    self._warn(name, "changes in training, and is not tracked")
        changed = {name: current[name] for name in sorted(self._changed) if name in current}
        return changed | dict.fromkeys(self._late_optimizers)

    def lost(self, saved: Mapping[str, str | None], at_epoch_start: bool) -> Iterator[str]:
        """Yield the fault for each object that is not as it was at the checkpoint."""
        self._changed.update(saved)
        for name, fingerprint in saved.items():
            if fingerprint is None:
                if not at_epoch_start:  # there, the loop may well make it anew in any case
                    yield f"{name} {WAS_REPLACED}"
            elif name in self._objects and fingerprint != self._first[name]:
                if _surely_matters(name, self._objects[name]):
                    yield f"{name} changes in training, and {NOT_TRACKED}"
                else:
                    console.warn(f"{name} is not tracked, and has started anew. If that matters, give it to run.track.")

    def _fingerprint(self, value: Any) -> str | None:
        """Return a hash of a few of an object's values, which is enough to show that training has moved it."""
        if isinstance(value, torch.Generator):
            return xxhash.xxh3_64_hexdigest(value.get_state().numpy().tobytes())
        if isinstance(value, seeding.GENERATORS):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
                return xxhash.xxh3_64_hexdigest(pickle.dumps(value))
            return ""
        if isinstance(value, nn.Module):
            leaves = [*value.parameters(), *value.buffers()]
        else:
            leaves = []
            with contextlib.suppress(Exception):  # it is not tracked, so its state_dict may never have been tried
                leaves = torch_private.tree_leaves(value.state_dict())
        hasher = xxhash.xxh3_64()
        for leaf in leaves:
            if id(leaf) not in self._tracked_tensors:
                hasher.update(repr(_sampled(leaf)).encode())
        return hasher.hexdigest()


def _sampled(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        sample = sample_of(leaf)
        return None if sample is None else sample.cpu().tolist()
    return leaf if isinstance(leaf, int | float | str) else None


def _surely_matters(name: str, value: Any) -> bool:
    """Return False for a module that may only be a copy for evaluation, which the loop fills again before each use."""
    if not isinstance(value, nn.Module):
        return True
    is_average = any(word in f"{name} {type(value).__name__}".lower() for word in _AVERAGES)
    return is_average or any(parameter.grad is not None for parameter in value.parameters())


def _name_of(optimizer: Optimizer, variables: Mapping[str, Any]) -> str:
    names = (name for name, value in named_objects(variables) if value is optimizer)
    return next(names, f"A further {type(optimizer).__name__}")
