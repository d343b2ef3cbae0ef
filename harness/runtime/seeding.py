"""Derive every random stream from the run's seed and a position, so that no generator's state has to be saved."""

import collections
import contextlib
import itertools
import logging
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LEAVES = (logging.Logger, int, float, str, bytes, type, types.ModuleType, types.FunctionType, torch.Tensor, np.ndarray)
_MOST_OBJECTS = 2000  # that `parts_of` visits in all
_MOST_PARTS = 64  # and in any one object


def derive(seed: int, *labels: object) -> int:
    """Return a 32-bit seed for the stream that the labels name."""
    return xxhash.xxh32_intdigest(" ".join(str(part) for part in (seed, *labels)).encode())


def generator(seed: int, *labels: object) -> np.random.RandomState:
    """Return a NumPy generator for the stream that the labels name."""
    # Unlike Generator, RandomState gives the same numbers in every NumPy release.
    return np.random.RandomState(derive(seed, *labels))


_spares: list[np.random.MT19937] = []  # for `preserved` to use again, since making one is slow


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the CPU's global generators back as they were after a block. Code in the block must seed them to draw."""
    # Copying NumPy's state out and back takes 450 us, and swapping its generator 2.
    numpy_generator = get_bit_generator()
    spare = _spares.pop() if _spares else np.random.MT19937()
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    set_bit_generator(spare)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        set_bit_generator(numpy_generator)
        _spares.append(spare)


def drop_cached_normal() -> None:
    """Discard the normal number that NumPy's global generator has kept back, if it has one.

    NumPy makes normal numbers in pairs and keeps the second. `preserved` loses that one, so a loop that drops it too
    draws the same numbers whether or not a preserved block has run.
    """
    set_bit_generator(get_bit_generator())


class Seeder:
    """A Seeder reseeds the global generators of torch, NumPy and `random` for one position after another."""

    def __init__(
        self, seed: int, *labels: object, devices: Iterable[Callable[[int], object]] = (), others: Iterable[Any] = ()
    ) -> None:
        """Prepare the stream that the labels name. `devices` seed accelerators, and `others` are further generators."""
        self._base = derive(seed, *labels)
        self._devices = tuple(devices)
        self._others = tuple(others)

    def reseed(self, position: int = 0) -> None:
        """Seed all the generators for a position, such as a step."""
        # The generators keep 32 bits, so hashed positions would collide in a long run. Sums do not.
        value = (self._base + position) & 0xFFFFFFFF
        torch.default_generator.manual_seed(value)
        np.random.seed(value ^ 0x80000000)  # the same algorithm as torch's, so it needs another seed
        random.seed(value)
        for seed_device in self._devices:
            seed_device(value)
        for number, other in enumerate(self._others, 1):
            _seed(other, value ^ (number * 0x9E3779B1 & 0xFFFFFFFF))


def _seed(rng: Any, value: int) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(value).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(value)
    else:
        rng.seed(value)


def generators_in(root: Any) -> dict[str, Any]:
    """Return the random generators that an object holds, such as a dataset in its transforms, by dotted path."""
    return {path: part for path, part in parts_of(root) if isinstance(part, GENERATORS)}


def parts_of(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object and those within it, such as a dataset's transforms and inner datasets, with dotted paths."""
    seen = {id(torch.default_generator)}
    waiting = collections.deque([("", root)])
    while waiting and len(seen) < _MOST_OBJECTS:  # the nearest first, since a dataset may hold millions
        path, owner = waiting.popleft()
        if id(owner) in seen or isinstance(owner, _LEAVES):
            continue
        seen.add(id(owner))
        yield path, owner
        attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        parts = enumerate(owner) if isinstance(owner, list | tuple) else attributes.items()
        waiting.extend((f"{path}.{key}", part) for key, part in itertools.islice(parts, _MOST_PARTS))
