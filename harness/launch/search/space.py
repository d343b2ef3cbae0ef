"""This module reads a search space from Hydra's sweep grammar, and draws the trials' values from it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override

from harness.config import compose
from harness.record.search.plan import Trial
from harness.runtime.errors import InputError

MOST_CHOICES = 100_000
DIGITS = 4  # the significant digits of a drawn number, unless its interval is too narrow for so few
POINTS_PER_TRIAL = 1024  # how long to look for values that no earlier trial has


@dataclass(frozen=True)
class Choice:
    """A choice is a dimension with a list of values, each of them as text in Hydra's grammar."""

    options: tuple[str, ...]

    def __str__(self) -> str:
        return f"choice({','.join(self.options)})"

    @property
    def size(self) -> float:
        return len(self.options)

    def at(self, position: float) -> str:
        """Return the value at a position from 0 up to, but not including, 1."""
        return self.options[int(position * len(self.options))]


@dataclass(frozen=True)
class Interval:
    """An interval is a dimension of numbers. If it is of whole numbers, both of its ends are among them."""

    low: float
    high: float
    is_log: bool
    is_whole: bool

    def __str__(self) -> str:
        text = f"interval({self.low},{self.high})"
        text = f"int({text})" if self.is_whole else text
        return f"tag(log,{text})" if self.is_log else text

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_whole else math.inf

    def at(self, position: float) -> str:
        """Return the value at a position from 0 up to, but not including, 1."""
        end = self.high + 1 if self.is_whole else self.high
        value = self.low * (end / self.low) ** position if self.is_log else self.low + position * (end - self.low)
        if self.is_whole:
            return str(min(math.floor(value), self.high))
        # A short number can be read and typed. It also hides the last bit, in which platforms' pow() may differ.
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = DIGITS + max(0, round(math.log10(narrowness)))
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


Space = dict[str, Choice | Interval]  # by the key as it was typed, with any leading +


def of(swept: Sequence[Override]) -> Space:
    """Return the space of some sweep overrides. The order in which they were typed makes no difference."""
    ordered = sorted(swept, key=lambda parsed: parsed.key_or_group)
    return {parsed.get_key_element(): _dimension(parsed) for parsed in ordered}


def _dimension(parsed: Override) -> Choice | Interval:
    """Return the dimension of one sweep override, or raise `InputError` if nothing can be drawn from it."""
    sweep: Any = parsed.value()
    line = parsed.input_line
    tags: set[str] = getattr(sweep, "tags", set())
    if tags - ({"log"} if parsed.is_interval_sweep() else set()):
        raise InputError(f"{line} has a tag that a search does not know. Its only one is tag(log,interval(...)).")
    if parsed.is_interval_sweep():
        if not -math.inf < sweep.start < sweep.end < math.inf:
            raise InputError(f"{line} is no interval to draw from. Give two finite numbers, the lower one first.")
        if tags and sweep.start <= 0:
            raise InputError(f"{line} is on a log scale, which cannot reach 0. Start it above 0.")
        return Interval(sweep.start, sweep.end, is_log=bool(tags), is_whole=isinstance(sweep.start, int))
    if getattr(sweep, "shuffle", False):
        raise InputError(f"{line} would give other trials each time that the search is continued. Drop shuffle.")
    options = tuple(itertools.islice(parsed.sweep_string_iterator(), MOST_CHOICES + 1))
    if not options:
        raise InputError(f"{line} has no value to choose. Correct it.")
    if len(options) > MOST_CHOICES:
        raise InputError(f"{line} has more than {MOST_CHOICES:,} values. Write interval(...) or int(interval(...)).")
    return Choice(tuple(dict.fromkeys(options)))


def size(space: Space) -> float:
    """Return how many different trials the space has, which is infinite if it has an interval of real numbers."""
    return math.prod(dimension.size for dimension in space.values())


def centre(space: Space) -> Trial:
    """Return a trial with the middle value of each dimension. It depends on no seed."""
    return _trial(0, _overrides_at(space, [0.5] * len(space)))


def _overrides_at(space: Space, point: Sequence[float]) -> list[str]:
    """Return the overrides for a point of the unit cube."""
    positions = zip(space.items(), point, strict=True)
    # torch rounds the sequence's first point to float32, which may make a position 1.
    return [f"{key}={dimension.at(position % 1)}" for (key, dimension), position in positions]


def _trial(number: int, overrides: list[str]) -> Trial:
    values = {parsed.key_or_group: parsed.value() for parsed in compose.parse(overrides)}
    return Trial(number, values, overrides)


def draw(space: Space, seed: int, count: int, earlier: Sequence[Trial] = ()) -> list[Trial]:
    """Return `count` different trials that begin with `earlier`, from the Sobol sequence that `seed` scrambles.

    A longer list begins with the shorter one. This does tensor arithmetic, after which a process cannot fork safely.
    """
    import torch

    engine = torch.quasirandom.SobolEngine(len(space), scramble=True, seed=seed % 2**63)
    trials = list(earlier)
    seen = {tuple(trial.overrides) for trial in trials}
    for _ in range(POINTS_PER_TRIAL):
        for point in engine.draw(count, dtype=torch.float64).tolist():
            if len(trials) == count:
                return trials
            overrides = _overrides_at(space, point)
            if tuple(overrides) not in seen:
                seen.add(tuple(overrides))
                trials.append(_trial(len(trials), overrides))
    raise InputError(f"The space gave only {len(trials)} different trials. Lower search.trials, or widen the space.")
