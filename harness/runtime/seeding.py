"""Random streams that are derived from the seed and a position, so that none has to be saved."""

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
_MOST_OBJECTS, _MOST_PARTS = 2000, 64


def derive(seed: int, *labels: object) -> int:
    """A 32-bit seed for the stream that the labels name."""
    return xxhash.xxh32_intdigest(" ".join(str(part) for part in (seed, *labels)).encode())


def generator(seed: int, *labels: object) -> np.random.RandomState:
    # Unlike Generator, RandomState gives the same numbers in every NumPy release.
    return np.random.RandomState(derive(seed, *labels))


_spares: list[np.random.MT19937] = []


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leave the host's global generators as they were. Whatever draws from them meanwhile has to seed them."""
    # Copying NumPy's state out and back takes 450 us, and swapping its generator 2.
    theirs, spare = get_bit_generator(), _spares.pop() if _spares else np.random.MT19937()
    states = torch.get_rng_state(), random.getstate()
    set_bit_generator(spare)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        set_bit_generator(theirs)
        _spares.append(spare)


def drop_cached_normal() -> None:
    """NumPy makes normal numbers in pairs and keeps the second, which `preserved` loses."""
    set_bit_generator(get_bit_generator())


class Seeder:
    """Reseeds the global generators of torch, NumPy and `random` for one position after another."""

    def __init__(
        self, seed: int, *labels: object, devices: Iterable[Callable[[int], object]] = (), others: Iterable[Any] = ()
    ) -> None:
        """`others` are generator objects, which are reseeded along with the global ones."""
        self._base = derive(seed, *labels)
        self._devices, self._others = tuple(devices), tuple(others)

    def reseed(self, position: int = 0) -> None:
        # The generators keep 32 bits, so hashed positions would collide in a long run. Sums do not.
        value = (self._base + position) & 0xFFFFFFFF
        torch.default_generator.manual_seed(value)
        np.random.seed(value ^ 0x80000000)  # the same algorithm as torch's, so it needs another seed
        random.seed(value)
        for seed_device in self._devices:
            seed_device(value)
        for number, other in enumerate(self._others, 1):
            _seed(other, value ^ (number * 0x9E3779B1 & 0xFFFFFFFF))


def _seed(one: Any, value: int) -> None:
    if isinstance(one, np.random.Generator):
        one.bit_generator.state = type(one.bit_generator)(value).state
    else:
        (one.manual_seed if isinstance(one, torch.Generator) else one.seed)(value)


def generators_in(root: Any) -> dict[str, Any]:
    return {path: one for path, one in parts_of(root) if isinstance(one, GENERATORS)}


def parts_of(root: Any) -> Iterator[tuple[str, Any]]:
    """An object, its attributes, and theirs: a dataset's transforms and inner datasets, for example."""
    seen, waiting = {id(torch.default_generator)}, collections.deque([("", root)])
    while waiting and len(seen) < _MOST_OBJECTS:  # the nearest first, since a dataset may hold millions
        path, one = waiting.popleft()
        if id(one) in seen or isinstance(one, _LEAVES):
            continue
        seen.add(id(one))
        yield path, one
        attributes = one if isinstance(one, dict) else getattr(one, "__dict__", {})
        parts = enumerate(one) if isinstance(one, list | tuple) else attributes.items()
        waiting.extend((f"{path}.{key}", part) for key, part in itertools.islice(parts, _MOST_PARTS))
