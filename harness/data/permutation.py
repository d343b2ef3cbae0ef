"""Indices that are computed when they are asked for, so that a data set of any length takes no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ROUNDS = 6


@dataclass(frozen=True)
class Indices:
    """Stands in for an array: a slice of it is one, and indexing it by other such indices gives more of them."""

    length: int
    at: Callable[[np.ndarray], np.ndarray] = np.asarray

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, where: Any) -> Any:
        if isinstance(where, Indices):
            return Indices(len(where), lambda positions: self.at(where.at(positions)))
        return self.at(np.arange(*where.indices(self.length)) if isinstance(where, slice) else np.asarray(where))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:]


def shuffled(length: int, draw: np.random.RandomState) -> Indices:
    """A Feistel network permutes the next power of four. An index that lands outside goes through it again."""
    half = np.uint64(-(-max(length - 1, 1).bit_length() // 2))
    mask, keys = np.uint64((1 << int(half)) - 1), draw.randint(1 << 62, size=ROUNDS, dtype=np.uint64)

    def at(positions: np.ndarray) -> np.ndarray:
        values, outside = positions.astype(np.uint64), np.ones(len(positions), bool)
        while outside.any():
            left, right = values[outside] >> half, values[outside] & mask
            for key in keys:
                left, right = right, left ^ (_mixed(right + key) & mask)
            values[outside] = (left << half) | right
            outside = values >= length
        return values.astype(np.int64)

    return Indices(length, at)


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step, in which each bit comes to depend on all."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
