"""An epoch's order from a sampler. It is computed anew from the seed and the epoch, and never stored."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.runtime import seeding

_AT_ONCE = 256


def balanced(labels: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """As many draws as there are samples, the same number from each class, and no sample twice before all once."""
    draw, classes = seeding.generator(seed, "balanced", epoch), np.unique(labels)
    counts = len(labels) // len(classes) + (draw.permutation(len(classes)) < len(labels) % len(classes))
    members = (draw.permutation(np.flatnonzero(labels == one)) for one in classes)
    return draw.permutation(np.concatenate([np.resize(*pair) for pair in zip(members, counts, strict=True)]))


def nested(sampler: Any) -> list[Any]:
    """A batch sampler, and the sampler inside it."""
    return [sampler, *nested(inner)] if (inner := getattr(sampler, "sampler", None)) is not None else [sampler]


def lazily(sampler: Any, seed: int, epoch: int, rank: int = 0) -> Iterator[Any]:
    """What a sampler gives in an epoch, which may never end. All that it draws from is seeded for that."""
    for one in nested(sampler):
        if hasattr(one, "set_epoch"):
            one.set_epoch(epoch)
    own = seeding.generators_in(sampler).values()
    with seeding.preserved():
        seeding.Seeder(seed, "sampler", rank, others=own).reseed(epoch)
        items = iter(sampler)
    for number in itertools.count():
        with seeding.preserved():  # which takes too long to do for each item
            seeding.Seeder(seed, "sampler", rank, epoch).reseed(number)
            chunk = [list(item) if isinstance(item, list) else item for item in itertools.islice(items, _AT_ONCE)]
        yield from chunk
        if len(chunk) < _AT_ONCE:
            return


def numbered(order: np.ndarray, length: int) -> np.ndarray:
    """Add `length` to an index for each time that it has come before, so that each draw is augmented in its own way."""
    by_index = np.argsort(order, kind="stable")
    ranked, earlier = order[by_index], np.empty_like(order)
    earlier[by_index] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return order + length * earlier
