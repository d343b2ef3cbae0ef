"""`StateRecorder` works for the drill inside the drilled process: it notes each step's state, and interrupts."""

import collections
import json
import os
import pickle
import signal
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint import tree
from harness.run import overlap
from harness.run.core import RunCore
from harness.runtime import seeding, torch_private
from harness.script.call_site import CallSite
from harness.script.untracked import named_objects

FEWEST_STEPS = 6
SECONDS = 20.0  # after this long, a run with a `limit` pauses even if it has not reached that
MOST_VALUES = 1 << 20  # a larger tensor is data, and is not hashed


@dataclass(frozen=True)
class Recording:
    """A Recording is what was noted after one step, or on resuming from it."""

    state: dict[str, str] = field(default_factory=dict)  # a digest of each tracked value
    loose: dict[str, str] = field(default_factory=dict)  # a fingerprint of each variable or attribute that is not
    epoch: int = 0
    offset: int = 0
    counters: list[str] = field(default_factory=list)  # the variables that an `enumerate` around the step sets
    deciding: list[str] = field(default_factory=list)  # the variables that the loop's conditions go by
    replaced: list[str] = field(default_factory=list)  # the optimizers that the loop has made, and nobody tracks

    @staticmethod
    def path(folder: Path, step: int, resumed: bool = False) -> Path:
        """Return the file in a scratch run's folder that holds the recording of a step."""
        return folder / f"{'resumed' if resumed else 'state'}-{step}.json"

    @staticmethod
    def read(folder: Path, step: int, resumed: bool = False) -> "Recording":
        """Return the recording of a step, or an empty one if there is none."""
        path = Recording.path(folder, step, resumed)
        return Recording(**json.loads(path.read_text())) if path.exists() else Recording()


@dataclass
class StateRecorder:
    """A StateRecorder is called between steps. It writes a `Recording`, then saves, dies or pauses as it was told."""

    saves: Collection[int] = ()  # the steps to save
    kills: Collection[int] = ()  # the steps after which the process dies, once each
    limit: int | None = None  # the number of steps after which to pause
    epoch_batches: int | None = None  # the host cuts each epoch to this many batches
    _began: float | None = None

    def of_script(self, run: RunCore, call_site: CallSite, replaced: list[str], resumed: bool = False) -> None:
        """Record a script's state, its variables, and the plain attributes of its modules."""
        variables = call_site.variables()
        for name in call_site.epoch_variables():  # run.epochs gives these their values, also after a resume
            variables.pop(name, None)
        self.of_variables(
            run,
            variables,
            resumed,
            counters=call_site.enumerate_counters(),
            deciding=call_site.deciding_names(),
            replaced=replaced,
        )

    def of_variables(self, run: RunCore, variables: Mapping[str, Any], resumed: bool, **of_source: list[str]) -> None:
        """Record the tracked state, these untracked variables, and the plain attributes of the tracked modules."""
        loose = {name: fingerprint(value) for name, value in named_objects(variables)}
        for name, model in run.state.of_kind("module").items():
            loose.update(attributes(dict(model.named_modules(prefix=name))))
        known = {name: text for name, text in loose.items() if text is not None}
        self(run, known, resumed, **of_source)

    def __call__(self, run: RunCore, loose: Mapping[str, str], resumed: bool = False, **of_source: list[str]) -> None:
        """Record the tracked state beside `loose`. `resumed` says that the step has been restored, and not trained."""
        state = overlap.comparable_leaves(run.state)
        recording = Recording(state, dict(loose), run.cursor.epoch, run.cursor.offset, **of_source)
        path = Recording.path(run.options.folder.path, run.step, resumed)
        is_first_time = not path.exists()
        path.write_text(json.dumps(vars(recording)))
        if resumed:
            return
        if run.step in self.saves:
            run.save()
        if is_first_time and run.step in self.kills:
            kill(run)
        self._began = self._began or time.monotonic()
        done = run.step - run.origin.step
        is_out_of_time = done >= FEWEST_STEPS and time.monotonic() - self._began > SECONDS
        if self.limit and (done >= self.limit or is_out_of_time):
            run.pause()


def kill(run: RunCore) -> None:
    """Die as from `kill -9`, once the rows that a resume will repeat are written."""
    run.flush()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def attributes(owners: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a fingerprint of each plain attribute of these objects, since state that is not saved often hides there."""
    for owner_name, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            is_torchs_own = name in (torch_private.STEP_MARK, "param_groups") or isinstance(value, dict | set)
            text = None if is_torchs_own else fingerprint(value)
            if text is not None:
                yield f"{owner_name}.{name}", text


def fingerprint(value: Any) -> str | None:
    """Return a short text that changes when a value does, or None for a kind of value that is not followed."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, seeding.GENERATORS):
        return xxhash.xxh3_64_hexdigest(pickle.dumps(value)) if type(value).__name__ != "SystemRandom" else None
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not value.is_complex() and not torch.nn.parameter.is_lazy(value)
        return tree.describe(value.detach())["checksum"] if is_plain and value.numel() < MOST_VALUES else None
    if isinstance(value, np.ndarray):
        is_plain = value.dtype.kind in "biuf" and value.size < MOST_VALUES
        return xxhash.xxh3_64_hexdigest(value.tobytes()) if is_plain else None
    if isinstance(value, list | tuple | collections.deque):
        last: Iterable[Any] = torch_private.tree_leaves(value[-1])[:4] if value else ()
        return f"{len(value)} items, ending in {[fingerprint(leaf) for leaf in last]}"
    if isinstance(value, dict | set):
        return f"{len(value)} items"
    return repr(value) if value is None or isinstance(value, bool | int | float | str) else None
