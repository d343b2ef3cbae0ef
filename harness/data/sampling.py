"""An epoch's order from a sampler. It is computed anew from the seed and the epoch, and never stored."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.runtime import seeding


def balanced(labels: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """As many draws as there are samples, the same number from each class, and no sample twice before all once."""
    draw, classes = seeding.generator(seed, "balanced", epoch), np.unique(labels)
    counts = len(labels) // len(classes) + (draw.permutation(len(classes)) < len(labels) % len(classes))
    members = (draw.permutation(np.flatnonzero(labels == one)) for one in classes)
    return draw.permutation(np.concatenate([np.resize(*pair) for pair in zip(members, counts, strict=True)]))


@contextlib.contextmanager
def seeded(sampler: Any, seed: int, epoch: int) -> Iterator[None]:
    """Whatever a sampler draws from is seeded for the epoch. The global generators are put back afterwards."""
    for one in (sampler, getattr(sampler, "sampler", None)):
        if hasattr(one, "set_epoch"):
            one.set_epoch(epoch)  # type: ignore[union-attr]
    with seeding.preserved():
        seeding.Seeder(seed, "sampler", others=seeding.generators_in(sampler).values()).reseed(epoch)
        yield


def numbered(order: np.ndarray, length: int) -> np.ndarray:
    """Add `length` to an index for each time that it has come before, so that each draw is augmented in its own way."""
    by_index = np.argsort(order, kind="stable")
    ranked, earlier = order[by_index], np.empty_like(order)
    earlier[by_index] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return order + length * earlier
