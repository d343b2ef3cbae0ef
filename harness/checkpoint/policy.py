"""Decide when to save and which checkpoints to keep. These are pure functions of the settings."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from harness.config.schema import CheckpointConfig

SHORTEST_SECONDS = 1.0
# Before any crash, the gap between saves is this share of the run's age, unless saving would take too much of its time.
EARLY_GAP_SHARE = 0.1
EARLY_COST_SHARE = 0.01


class Crashes(NamedTuple):
    """Crashes counts how often the latest attempts crashed, and for how many seconds they ran in all."""

    number: int = 0
    seconds: float = 0.0


def best_interval(rules: CheckpointConfig, crashes: Crashes, cost: float, duration: float) -> float:
    """Return the seconds between saves that waste the least time. `every_seconds` may still be shorter.

    `cost` is the training time that a save takes away, and `duration` the time until it is on the disk. After crashes,
    saving and repeating lost work should cost the same (Young's rule). Before any, the gap starts short and grows, so
    that the first crash loses little. Whoever has chosen the steps to save at gets only those until then.
    """
    if crashes.number:
        interval = math.sqrt(2 * cost * crashes.seconds / crashes.number)
    elif rules.every_steps is None:
        interval = max(EARLY_GAP_SHARE * crashes.seconds, cost / EARLY_COST_SHARE)
    else:
        return math.inf
    return max(interval, 2 * duration, SHORTEST_SECONDS)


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
