"""This module finds where two runs diverge, by their logged values and by their whole state."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import rehash, store
from harness.checkpoint.manifest import SHARDED_FORMAT, LeafDigests, differing_leaves
from harness.metrics import rows
from harness.record import comparison
from harness.record.folder import RunFolder
from harness.runtime import console


@dataclass(frozen=True)
class Trace:
    """A Trace is what can be compared of a run: its curve, and the digests of its state at some steps."""

    metrics: Path
    states: Mapping[int, Callable[[], LeafDigests]]  # by step
    opaque: tuple[str, ...] = ()  # the tracked objects that have no digest
    start: int = 0  # the step at which the run began, which for a fork is not 0
    # For each step with a sharded checkpoint: its digests as an unsharded one has them, if its files are at hand.
    as_unsharded: Mapping[int, Callable[[], LeafDigests | None]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(folder: RunFolder) -> "Trace":
        """Return the trace of a run, with the state of each checkpoint whose manifest can be read."""
        manifests = store.readable(folder.checkpoints)
        opaque = {name for manifest in manifests.values() for name, kind in manifest.kinds.items() if kind == "opaque"}
        states = {step: manifest.leaves for step, manifest in manifests.items()}
        start = max((manifest.origin["step"] for manifest in manifests.values()), default=0)
        as_unsharded = {
            step: functools.partial(rehash.as_unsharded, store.path_of(folder.checkpoints, step))
            for step, manifest in manifests.items()
            if manifest.format == SHARDED_FORMAT
        }
        return Trace(folder.metrics, states, tuple(sorted(opaque)), start, as_unsharded)

    def state_beside(self, other: "Trace", step: int) -> LeafDigests | None:
        """Return the digests of a step's state in the form that the other trace can give too."""
        if step in self.as_unsharded and step not in other.as_unsharded:
            return self.as_unsharded[step]()
        return self.states[step]()


@dataclass(frozen=True)
class Comparison:
    """A Comparison says what was found equal in two runs, and where they first differ. Its fields are JSON keys."""

    steps: int  # how many rows were equal
    states: list[int]  # the steps at which the whole state was equal
    row_step: int | None = None  # the step of the first row that differs, or that one run lacks
    key: str | None = None  # the key that differs in that row
    values: tuple[float | None, float | None] | None = None  # its value in each run
    state_step: int | None = None  # the first step at which the state differs
    pieces: tuple[str, ...] = ()  # the parts of the state that differ there
    compared: tuple[str, ...] = ()  # the logged keys that were compared
    left_out: tuple[str, ...] = ()  # the logged keys that were taken for measurements
    opaque: tuple[str, ...] = ()  # the tracked objects whose state cannot be compared
    origin: int = 0  # the step at which both runs began. An equal state there says nothing of their training
    skipped_states: tuple[int, ...] = ()  # the steps that both runs saved, but whose states could not be compared

    @property
    def step(self) -> int | None:
        """Return the first step at which anything differs, or None."""
        return min((step for step in (self.row_step, self.state_step) if step is not None), default=None)

    @property
    def identical(self) -> bool:
        """Return whether a logged result or a trained state was compared, and nothing differs."""
        has_trained_state = any(step > self.origin for step in self.states)
        return self.step is None and (has_trained_state or comparison.includes_a_result(self.compared))

    @property
    def coverage(self) -> str:
        """Return the sentences that say what the verdict rests on, and what was left out."""
        text = comparison.describe_coverage(self.compared, self.left_out)
        if self.opaque:
            text += f" The state of {console.some(self.opaque)} is opaque, and was not compared."
        if self.skipped_states:
            text += f" {self.why_skipped}"
        if self.key and self.states and self.state_step is None:  # the value had no effect on the training
            text += f" {comparison.MEASUREMENT_HINT}"
        return text

    @property
    def why_skipped(self) -> str:
        """Return the sentences that name the states which could not be compared, with the cause and the remedy."""
        return (
            f"The state at step {console.some(map(str, self.skipped_states))} was not compared: only one run is "
            "sharded there, so its tensors are needed, and they are damaged or only in its mirror. "
            "To fetch them, name the mirror first: check URL --against OTHER."
        )

    def __str__(self) -> str:
        if self.identical:
            state = f", and the whole state at step {self.states[-1]}" if self.states else ""
            if self.skipped_states:
                state += f", with {console.count(len(self.skipped_states), 'state')} not compared"
            return f"identical in {console.count(self.steps, 'shared step')}{state}"
        if self.step is None:
            return "no logged result and no trained state could be compared"
        findings: list[tuple[int | None, str]] = []
        if self.values:
            findings.append((self.row_step, f"{self.key} is {self.values[0]!r} and {self.values[1]!r}"))
        elif self.row_step:
            findings.append((self.row_step, "one of the two has no row"))
        if self.pieces:
            findings.append((self.state_step, f"the state differs in {console.some(self.pieces, 3)}"))
        findings.sort(key=lambda finding: finding[0] or 0)
        return "; ".join(f"at step {step}, {text}" for step, text in findings)


def compare(first: Trace, second: Trace) -> Comparison:
    """Compare the rows of the steps that both runs logged, and the states at the steps that both saved."""
    in_rows = comparison.compare_rows(rows.shared(first.metrics, second.metrics))
    result = Comparison(in_rows.steps, [], compared=in_rows.compared, left_out=in_rows.left_out, opaque=first.opaque)
    result = dataclasses.replace(result, origin=min(first.start, second.start))
    if difference := in_rows.difference:
        values = (difference.first, difference.second)
        result = dataclasses.replace(result, row_step=difference.step, key=difference.key, values=values)
    for step in sorted(first.states.keys() & second.states.keys()):
        first_state, second_state = first.state_beside(second, step), second.state_beside(first, step)
        if first_state is None or second_state is None:
            result = dataclasses.replace(result, skipped_states=(*result.skipped_states, step))
            continue
        if pieces := differing_leaves(first_state, second_state):
            return dataclasses.replace(result, state_step=step, pieces=tuple(pieces))
        result.states.append(step)
    return result


def compare_span(original: RunFolder, rerun: RunFolder, start: int, end: int) -> Comparison:
    """Compare a run with its rerun of the steps after `start` up to `end`. A row that either lacks is a difference."""
    trace = Trace.of(rerun)
    # The checkpoint at `start` is a copy of the original's, so it would prove nothing.
    trained = {step: state for step, state in trace.states.items() if step > start}
    result = compare(Trace.of(original), dataclasses.replace(trace, states=trained))
    if result.steps >= end - start:
        return result
    in_both = {row["step"] for row, _ in rows.shared(original.metrics, rerun.metrics)}
    missing = next((step for step in range(start + 1, result.step or end + 1) if step not in in_both), None)
    return dataclasses.replace(result, row_step=missing, key=None, values=None) if missing else result
