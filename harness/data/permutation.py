"""`Indices` are computed when they are asked for, so that a data set of any length takes no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ROUNDS = 6


@dataclass(frozen=True)
class Indices:
    """Indices stand in for an array of indices. A slice is a real array, and indexing by Indices gives Indices."""

    length: int
    at: Callable[[np.ndarray], np.ndarray] = np.asarray  # computes the indices at some positions

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, where: Any) -> Any:
        if isinstance(where, Indices):
            return Indices(len(where), lambda positions: self.at(where.at(positions)))
        return self.at(np.arange(*where.indices(self.length)) if isinstance(where, slice) else np.asarray(where))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:]


def shuffled(length: int, draw: np.random.RandomState) -> Indices:
    """Return a random permutation of `range(length)` that is never held in memory.

    A Feistel network permutes the numbers below the next power of four. A result that is too large goes through it
    again.
    """
    bits = max(length - 1, 1).bit_length()
    half = np.uint64((bits + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    keys = draw.randint(1 << 62, size=ROUNDS, dtype=np.uint64)

    def at(positions: np.ndarray) -> np.ndarray:
        values = positions.astype(np.uint64)
        outside = np.ones(len(positions), bool)
        while outside.any():
            left = values[outside] >> half
            right = values[outside] & mask
            for key in keys:
                left, right = right, left ^ (_mixed(right + key) & mask)
            values[outside] = (left << half) | right
            outside = values >= length
        return values.astype(np.int64)

    return Indices(length, at)


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scramble the values with SplitMix64's last step, so that each bit comes to depend on all the others."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
