"""These functions compute an epoch's order from a sampler. It follows from the seed and the epoch, and is not saved."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.runtime import seeding

_ITEMS_PER_SEED = 256  # seeding for each item would take too long


def balanced(labels: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Return as many indices as there are labels, with equally many from each class.

    Within a class, no sample comes a second time before all have come once.
    """
    generator = seeding.generator(seed, "balanced", epoch)
    classes = np.unique(labels)
    each, left_over = divmod(len(labels), len(classes))
    counts = each + (generator.permutation(len(classes)) < left_over)
    draws = []
    for label, count in zip(classes, counts, strict=True):
        members = generator.permutation(np.flatnonzero(labels == label))
        draws.append(np.resize(members, count))
    return generator.permutation(np.concatenate(draws))


def nested(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, as a batch sampler wraps one, outermost first."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *nested(inner)]


def seeded_items(sampler: Any, seed: int, epoch: int, rank: int = 0) -> Iterator[Any]:
    """Yield what a sampler gives in an epoch, with every generator that it draws from seeded. This may never end."""
    for layer in nested(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)
    own_generators = seeding.generators_in(sampler).values()
    with seeding.preserved():
        seeding.Seeder(seed, "sampler", rank, others=own_generators).reseed(epoch)
        items = iter(sampler)
    for number in itertools.count():
        with seeding.preserved():
            seeding.Seeder(seed, "sampler", rank, epoch).reseed(number)
            # A list is copied, since a batch sampler may fill the same one again.
            chunk = [
                list(item) if isinstance(item, list) else item for item in itertools.islice(items, _ITEMS_PER_SEED)
            ]
        yield from chunk
        if len(chunk) < _ITEMS_PER_SEED:
            return


def numbered(order: np.ndarray, length: int) -> np.ndarray:
    """Add `length` to an index for each time that it has come before, so that each draw is augmented in its own way."""
    by_index = np.argsort(order, kind="stable")
    ranked = order[by_index]
    earlier = np.empty_like(order)
    earlier[by_index] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return order + length * earlier
