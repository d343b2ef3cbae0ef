"""The overlap is the step that runs past a clean stop, so that the resume has a step to repeat and compare.

A crash leaves steps to repeat, and they expose whatever the checkpoint lacks. A clean stop would leave none. So after
the save, one more step is trained outside the curve, and what it gave is recorded in attempts.jsonl.
"""

import contextlib
import math
import signal
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.checkpoint import manifest
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.state import State
from harness.data import signature
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics.rows import Row
from harness.record import comparison, history
from harness.record.folder import RunFolder
from harness.run.options import RunOptions
from harness.run.stop import Stop
from harness.runtime import console, files, signals

EVENT = "overlap"
# Whoever sent a stop signal will not wait for ever. torchrun waits 30 s, and a frozen mirror takes 10 s of those.
DEADLINE_SECONDS = 12.0
# These parts of the state follow how far the data workers have read ahead, or are compared by other means.
_NOT_DIGESTED = ("_sampler/", "_leftovers/samplers/", "_leftovers/untracked/")


@dataclass(frozen=True)
class Outcome:
    """An Outcome sums up a step in a few values: which batch it took, and the state that it left."""

    batches: list[Any]  # a signature for each rank, or None where the loop draws its own batches
    state: dict[str, str]  # a digest for each tracked object

    @staticmethod
    def of_step(state: State, cursor: Cursor, options: RunOptions, after: Manifest | None = None) -> "Outcome":
        """Sum up the step that has just ended. All ranks must call this together.

        `after` is the checkpoint whose overlap the step repeats. That was summed up in the checkpoint's format.
        """
        digests = _digests(state, after.format if after else None)
        if not options.host.is_users:
            return Outcome([cursor.signature()], digests)
        own = {name: digest for name, digest in digests.items() if state.kinds.get(name) not in ("module", "optimizer")}
        of_ranks = options.ranks.gather((cursor.signature(), own))
        for rank, (_, theirs) in enumerate(of_ranks[1:], 1):
            digests |= {f"{name} on rank {rank}": digest for name, digest in theirs.items()}
        return Outcome([batch for batch, _ in of_ranks], digests)

    def has_other_batch(self, other: "Outcome") -> bool:
        """Return whether the two steps are known to have taken different batches."""
        pairs = zip(self.batches, other.batches, strict=False)
        return any(first and second and not signature.agree(first, second) for first, second in pairs)

    def differing_objects(self, other: "Outcome") -> list[str]:
        """Return the names of the tracked objects that the two steps left in different states."""
        return [name for name, digest in self.state.items() if other.state.get(name, digest) != digest]


def comparable_leaves(state: State, in_format: int | None = None) -> dict[str, str]:
    """Return a digest of each tracked value that a repeated step must give again. Times, for one, are left out."""
    comparable = {}
    for path, leaf in state.leaves(in_format=in_format).items():
        kind = state.kinds.get(path.partition("/")[0])
        is_plain = kind in ("dict", "object") and not leaf[0].isalpha()  # a tensor's leaf begins with its dtype
        is_clock = is_plain and comparison.is_measurement(path.rpartition("/")[2])
        if not is_clock and not path.startswith(_NOT_DIGESTED):
            comparable[path] = leaf
    return comparable


def _digests(state: State, in_format: int | None) -> dict[str, str]:
    """Return one digest for each tracked object."""
    by_object: dict[str, dict[str, str]] = defaultdict(dict)
    for path, leaf in comparable_leaves(state, in_format).items():
        by_object[path.partition("/")[0]][path] = leaf
    return {name: manifest.digest(leaves)[:16] for name, leaves in by_object.items()}


@dataclass(frozen=True)
class Recorded:
    """A Recorded overlap is what an earlier attempt's extra steps gave. `outcome` is that of the last of them."""

    rows: dict[int, Row]
    outcome: Outcome

    def without(self, names: Collection[str]) -> "Recorded":
        """Return the same overlap, but for the state of these tracked objects."""
        state = {name: digest for name, digest in self.outcome.state.items() if name not in names}
        return Recorded(self.rows, Outcome(self.outcome.batches, state))

    @property
    def last_step(self) -> int:
        """Return the step that `outcome` belongs to."""
        return max(self.rows)


def recorded_after(folder: RunFolder, checkpoint: Manifest) -> Recorded | None:
    """Return the latest undamaged overlap that went on from this very checkpoint, if there is one."""
    lines = folder.attempts.read_bytes().split(b"\n") if folder.attempts.is_file() else []
    overlaps = [(number, line) for number, line in enumerate(lines, 1) if b'"event": "overlap"' in line]
    damaged = history.damaged_lines(folder.attempts) if overlaps else []
    for number, line in reversed(overlaps):
        event = files.parse_record(line)
        if event and number not in damaged and event["step"] == checkpoint.step:
            if event["attempt"] < checkpoint.attempt:  # the step was saved anew since, perhaps with other bits
                return None
            return Recorded({row["step"]: row for row in event["rows"]}, Outcome(event["batches"], event["state"]))
    return None


@dataclass
class Overlap:
    """An Overlap collects the extra steps while they run, and remembers where the run really stands."""

    stop: Stop
    saved: Position
    rows: list[Row] = field(default_factory=list)
    late_values: dict[str, Any] = field(default_factory=dict)  # logged meanwhile for the saved step

    def add(self, row: Mapping[str, Any]) -> None:
        """Keep a step's row, with its values as metrics.jsonl would have them."""
        numbers = {key: value if type(value) is int else float(value) for key, value in row.items()}
        self.rows.append({key: value if math.isfinite(value) else None for key, value in numbers.items()})

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a further stop signal, or the deadline after the first, break off the step with an exception."""

        def break_off(number: int, frame: object) -> None:
            raise signals.Stopped(number)

        with contextlib.ExitStack() as undo:
            handlers = signals.handle_all(break_off)
            for number, handler in handlers.items():
                undo.callback(signal.signal, number, handler)
            if self.stop.signal in handlers and hasattr(signal, "pthread_kill"):
                deadline = threading.Timer(
                    DEADLINE_SECONDS, signal.pthread_kill, (threading.get_ident(), self.stop.signal)
                )
                deadline.start()
                undo.callback(deadline.cancel)
            yield


def warn_of_lost_proof(error: BaseException) -> None:
    """Say that the extra step did not finish. The run is saved, so that costs only the proof."""
    if isinstance(error, signals.Stopped | KeyboardInterrupt):
        cause = "it was broken off by a signal or by its deadline"
    else:
        first_line = next(iter(str(error).splitlines()), "")
        cause = f"it raised {type(error).__name__}: {first_line}".removesuffix(": ")
    console.warn(f"The resume will have no step to compare, since the extra step did not finish: {cause}.")
