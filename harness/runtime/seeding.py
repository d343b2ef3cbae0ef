"""Random streams that are derived from the seed and a position, so that none has to be saved."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import xxhash


def derive(seed: int, *labels: object) -> int:
    """A 32-bit seed for the stream that the labels name."""
    return xxhash.xxh32_intdigest(" ".join(str(part) for part in (seed, *labels)).encode())


def generator(seed: int, *labels: object) -> np.random.RandomState:
    # Unlike Generator, RandomState gives the same numbers in every NumPy release.
    return np.random.RandomState(derive(seed, *labels))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leave the host's global generators as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


class Seeder:
    """Reseeds the global generators of torch, NumPy and `random` for one position after another."""

    def __init__(self, seed: int, *labels: object, devices: Iterable[Callable[[int], object]] = ()) -> None:
        self._base = derive(seed, *labels)
        self._devices = tuple(devices)

    def reseed(self, position: int = 0) -> None:
        # The generators keep 32 bits, so hashed positions would collide in a long run. Sums do not.
        value = (self._base + position) & 0xFFFFFFFF
        torch.default_generator.manual_seed(value)
        np.random.seed(value ^ 0x80000000)  # the same algorithm as torch's, so it needs another seed
        random.seed(value)
        for seed_device in self._devices:
            seed_device(value)
