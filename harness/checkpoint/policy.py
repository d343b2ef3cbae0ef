"""When to save and what to keep."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from harness.config.schema import CheckpointConfig

SHORTEST_SECONDS = 1.0


class Crashes(NamedTuple):
    """Those of the latest attempts, and how long these ran."""

    number: int = 0
    seconds: float = 0.0


def best_interval(crashes: Crashes, cost: float, duration: float) -> float:
    """Young's rule, at which saves and repeated work cost the same. `duration` is until a save is on the disk."""
    if not crashes.number:
        return math.inf
    return max(math.sqrt(2 * cost * crashes.seconds / crashes.number), 2 * duration, SHORTEST_SECONDS)


def is_due(rules: CheckpointConfig, step: int, seconds_since_save: float, interval: float = math.inf) -> bool:
    by_time = rules.every_seconds is not None and seconds_since_save >= min(rules.every_seconds, interval)
    return by_time or (rules.every_steps is not None and step % rules.every_steps == 0) or is_milestone(rules, step)


def is_milestone(rules: CheckpointConfig, step: int) -> bool:
    return rules.keep_every is not None and step % rules.keep_every == 0


def best(costs: Mapping[int, float], count: int) -> list[int]:
    """The steps with the lowest cost. Of equals, the earlier wins."""
    return sorted(costs, key=lambda step: (costs[step], step))[:count]


def kept(rules: CheckpointConfig, steps: Iterable[int], costs: Mapping[int, float]) -> set[int]:
    ordered = sorted(steps)
    return {
        *ordered[-rules.keep_last :],
        *(step for step in ordered if is_milestone(rules, step)),
        *best({step: costs[step] for step in ordered if step in costs}, rules.keep_best),
    }
