"""When to save and what to keep."""

from collections.abc import Iterable, Mapping

from harness.config.schema import CheckpointConfig


def is_due(rules: CheckpointConfig, step: int, seconds_since_save: float) -> bool:
    by_time = rules.every_seconds is not None and seconds_since_save >= rules.every_seconds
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
