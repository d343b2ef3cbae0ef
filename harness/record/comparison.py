"""This module holds the one rule for comparing rows of two curves, and the reasons why their bits may differ.

Seams, `reproduce`, `check`, the drill and `--step` all judge by it.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.config.settings import compare_flat
from harness.metrics import keys
from harness.metrics.rows import Row
from harness.runtime import console

# Whole words are matched, so that `dice_per_class` and `membership` are not taken for measurements.
_MEASUREMENT_WORD = re.compile(
    r"(step|iter|batch|epoch|data|load|wall|run|up|cpu|gpu|train|eval)?(times?|timer|timing)|timestamp|wall|(wall)?clock"
    r"|elapsed|duration|took|latency|eta|dt|(m|milli|micro|nano)?(secs?|seconds?)|ms|millis|ns|minutes?|hours?"
    r"|speed|throughput|[fist]ps|[mh]fu|[gt]?flops|util|utili[sz]ation"
    r"|(cpu|gpu|max|peak)?(mem|memory)|v?ram|rss|allocated|reserved|[kmg]i?b"
)
_RATE = re.compile(r"(per[_ ]|/|_)s$|per[_ ](min|h)$|(samples|images|imgs|tokens|steps)_?per_?s", re.IGNORECASE)
# A name with one of these words is a result even beside a word above, as `time_loss` and `speed_mae` are.
_RESULT_WORD = re.compile(r".*loss.*|nll|r?mse|mae|err|error|acc|accuracy|ppl|perplexity|reward|score|norm|lr")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

MEASUREMENT_HINT = "If that value measures time, speed or memory, log it under a name that begins with work/."


@dataclass(frozen=True)
class RowDifference:
    """A RowDifference is one logged value that differs between two curves. None stands for a NaN or an infinity."""

    step: int
    key: str
    first: float | None
    second: float | None


@dataclass(frozen=True)
class RowComparison:
    """A RowComparison says what was compared in two curves, what was left out, and where they first differ."""

    steps: int  # how many rows had a value to compare and were equal, before any difference
    compared: tuple[str, ...]  # the keys whose values were compared
    left_out: tuple[str, ...]  # the keys that a script logged and that were taken for measurements
    difference: RowDifference | None

    @property
    def identical(self) -> bool:
        """Return whether something was compared, and all of it was equal."""
        return self.steps > 0 and self.difference is None


@functools.lru_cache(4096)
def is_measurement(key: str) -> bool:
    """Return whether a key's name says that it measures time, speed or memory, which no two runs share."""
    if key.startswith("work/"):
        return True
    words = [word.lower() for word in _WORD.findall(re.sub(r"([KMG])iB", r"\1B", key))]
    if any(_RESULT_WORD.fullmatch(word) for word in words):
        return False
    return bool(_RATE.search(key)) or any(_MEASUREMENT_WORD.fullmatch(word) for word in words)


def compare_rows(pairs: Iterable[tuple[Row, Row]]) -> RowComparison:
    """Compare pairs of rows of the same step bit for bit, and stop at the first pair that differs.

    Every value that both rows have counts, whatever its name, unless it is a measurement.
    """
    steps = 0
    compared: dict[str, None] = {}
    left_out: dict[str, None] = {}
    for first, second in pairs:
        computed = []
        for key in first:
            # Keys without a slash (step, epoch, attempt) only say where the row belongs.
            if "/" not in key or key not in second or key.startswith("work/"):
                continue
            if is_measurement(key):
                left_out[key] = None
            else:
                compared[key] = None
                computed.append(key)
        differing = [key for key in computed if _as_recorded(first[key]) != _as_recorded(second[key])]
        if differing:
            main_loss = keys.main_loss(first)
            key = main_loss if main_loss in differing else differing[0]
            difference = RowDifference(first["step"], key, first[key], second[key])
            return RowComparison(steps, tuple(compared), tuple(left_out), difference)
        if computed:
            steps += 1
    return RowComparison(steps, tuple(compared), tuple(left_out), None)


def _as_recorded(value: float | None) -> float | None:
    """Return a value as metrics.jsonl holds it, which has null for every number that is not finite."""
    return value if value is not None and math.isfinite(value) else None


def includes_a_result(compared: Iterable[str]) -> bool:
    """Return whether any of these keys depends on the training. A learning rate alone is equal in unrelated runs."""
    return any(not keys.is_lr(key) for key in compared)


def describe_coverage(compared: Iterable[str], left_out: Iterable[str]) -> str:
    """Return the sentences that tell a user which logged values a verdict rests on."""
    text = f"Logged values compared: {console.some(compared) or 'none'}."
    measurements = console.some(left_out)
    if measurements:
        text += f" Left out as measurements of time, speed or memory: {measurements}."
    return text


def numerics_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """List how two attempts' numerics differ. A key that only one has, such as a module it imported, is no change."""
    # multiprocessing gives the script a second name, under which the same edit would be listed again.
    shared = [key for key in new if key in old and key != "source of __mp_main__"]
    changes = compare_flat({key: old[key] for key in shared}, {key: new[key] for key in shared})
    return [change.key if change.key.startswith("source of") else str(change) for change in changes]


def reasons_bits_may_differ(earlier: Iterable[Mapping[str, Any]], now: Mapping[str, Any]) -> list[str]:
    """List why steps that ran under the `earlier` numerics need not repeat bit for bit under those of `now`.

    An empty list means that equal bits can be demanded.
    """
    earlier = list(earlier)
    reasons = [change for numerics in earlier for change in numerics_changes(numerics, now)]
    for numerics in (*earlier, now):
        if "trainer.deterministic" not in numerics:
            reasons.append("the numerics of an attempt are not on record")
        elif not numerics["trainer.deterministic"]:
            reasons.append("trainer.deterministic is false")
    return list(dict.fromkeys(reasons))
