"""Where two runs diverge: the one comparison behind `drill`, `check --replay` and `check --against`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import store
from harness.checkpoint.manifest import LeafDigests, differing_leaves
from harness.metrics import keys, rows
from harness.record.folder import RunFolder
from harness.runtime import console


@dataclass(frozen=True)
class Trace:
    metrics: Path
    states: Mapping[int, Callable[[], LeafDigests]]  # by step

    @staticmethod
    def of(folder: RunFolder) -> "Trace":
        return Trace(folder.metrics, {step: one.leaves for step, one in store.readable(folder.checkpoints).items()})


@dataclass(frozen=True)
class Comparison:
    steps: int  # how many rows were found equal
    states: list[int]  # the steps at which the whole state was
    row_step: int | None = None  # the first row that differs: its step, key and two values
    key: str | None = None
    values: tuple[float, float] | None = None
    state_step: int | None = None  # the first state that differs, and where
    pieces: tuple[str, ...] = ()

    @property
    def step(self) -> int | None:
        """The first step at which anything differs."""
        return min((step for step in (self.row_step, self.state_step) if step is not None), default=None)

    def __str__(self) -> str:
        if self.step is None:
            state = f", and the whole state at step {self.states[-1]}" if self.states else ""
            return f"identical in {console.count(self.steps, 'shared step')}{state}"
        parts: list[tuple[int | None, str]] = (
            [(self.row_step, "one of the two has no row")] if self.row_step and not self.values else []
        )
        if self.values:
            parts.append((self.row_step, f"{self.key} is {self.values[0]!r} and {self.values[1]!r}"))
        if self.pieces:
            parts.append((self.state_step, f"the state differs in {console.some(self.pieces, 3)}"))
        return "; ".join(f"at step {step}, {text}" for step, text in sorted(parts, key=lambda part: part[0] or 0))


def compare(first: Trace, second: Trace, every_key: bool = False) -> Comparison:
    """Losses and learning rates count, and with `every_key` all that is not a measured time or size."""
    steps, in_rows = 0, {}
    equal: list[int] = []
    for one, other in rows.shared(first.metrics, second.metrics):
        differing = (key for key in one if one[key] != other.get(key, one[key]))
        computed = (key for key in differing if "/" in key and not key.startswith("work/"))
        if key := next((key for key in computed if every_key or keys.is_loss(key) or keys.is_lr(key)), None):
            in_rows = {"row_step": one["step"], "key": key, "values": (one[key], other[key])}
            break
        steps += 1
    for step in sorted(first.states.keys() & second.states.keys()):
        if pieces := differing_leaves(first.states[step](), second.states[step]()):
            return Comparison(steps, equal, **in_rows, state_step=step, pieces=tuple(pieces))
        equal.append(step)
    return Comparison(steps, equal, **in_rows)
