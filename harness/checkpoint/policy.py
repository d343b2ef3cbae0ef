"""Decide when to save and which checkpoints to keep. These are pure functions of the settings."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from harness.config.schema import CheckpointConfig

SHORTEST_SECONDS = 1.0


class Crashes(NamedTuple):
    """Crashes counts how often the latest attempts crashed, and for how many seconds they ran in all."""

    number: int = 0
    seconds: float = 0.0


def best_interval(crashes: Crashes, cost: float, duration: float) -> float:
    """Return the seconds between saves at which saving and repeating lost work cost the same (Young's rule).

    `cost` is the training time that a save takes away, and `duration` the time until it is on the disk. Without
    crashes the interval is infinite, which leaves the settings in charge.
    """
    if not crashes.number:
        return math.inf
    return max(math.sqrt(2 * cost * crashes.seconds / crashes.number), 2 * duration, SHORTEST_SECONDS)


def is_due(rules: CheckpointConfig, step: int, seconds_since_save: float, interval: float = math.inf) -> bool:
    """Return whether a routine save is due, by time or by step. `interval` may shorten `every_seconds`."""
    by_time = rules.every_seconds is not None and seconds_since_save >= min(rules.every_seconds, interval)
    by_step = rules.every_steps is not None and step % rules.every_steps == 0
    return by_time or by_step or is_milestone(rules, step)


def is_milestone(rules: CheckpointConfig, step: int) -> bool:
    """Return whether `keep_every` keeps this step's checkpoint for good."""
    return rules.keep_every is not None and step % rules.keep_every == 0


def best(costs: Mapping[int, float], count: int) -> list[int]:
    """Return the `count` steps with the lowest cost, best first. Of equals, the earlier wins."""
    return sorted(costs, key=lambda step: (costs[step], step))[:count]


def kept(rules: CheckpointConfig, steps: Iterable[int], costs: Mapping[int, float]) -> set[int]:
    """Return the steps whose checkpoints stay: the newest few, the milestones, and the best."""
    ordered = sorted(steps)
    return {
        *ordered[-rules.keep_last :],
        *(step for step in ordered if is_milestone(rules, step)),
        *best({step: costs[step] for step in ordered if step in costs}, rules.keep_best),
    }
