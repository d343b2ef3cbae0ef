"""For the drill: noting a run's state after each step, and what changes beside it."""

import json
import os
import pickle
import random
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint import modules, state, tree
from harness.run.core import RunCore
from harness.runtime import torch_private
from harness.runtime.errors import InputError

FEWEST_STEPS = 6
SECONDS = 20.0
STATEFUL = "state "  # begins the fingerprint of an object that has a state_dict


@dataclass
class Witness:
    kills: Iterable[int] = ()  # the steps after which the process dies, once each
    limit: int | None = None  # pause after so many steps, or sooner if they are slow
    began: float | None = None
    epoch_batches: int | None = None

    def of_script(self, run: RunCore, variables: Mapping[str, Any], resumed: bool) -> None:
        self(run, dict(_of_script(run, variables)), resumed)

    def __call__(self, run: RunCore, loose: Mapping[str, str], resumed: bool = False) -> None:
        seen = {"state": run.state.leaves(), "loose": loose}
        path = path_of(run.options.folder.path, run.step, resumed)
        first_time = not path.exists()
        path.write_text(json.dumps(seen))
        if resumed:
            return
        self.began, done = self.began or time.monotonic(), run.step - run.origin.step
        if first_time and run.step in self.kills:
            kill(run)
        if self.limit and (done >= self.limit or (done >= FEWEST_STEPS and time.monotonic() - self.began > SECONDS)):
            run.pause()


def path_of(folder: Path, step: int, resumed: bool = False) -> Path:
    return folder / f"{'resumed' if resumed else 'state'}-{step}.json"


def kill(run: RunCore) -> None:
    """Die as from `kill -9`, once the rows are written that a resume will repeat."""
    run.flush()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def attributes(owners: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The plain attributes of the user's objects: where state that is not saved usually hides."""
    for owner, one in owners.items():
        for name, value in getattr(one, "__dict__", {}).items():
            if name != torch_private.STEP_MARK and (text := _fingerprint(value)) is not None:
                yield f"{owner}.{name}", text


def _of_script(run: RunCore, variables: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The variables of the script's own frames that are not tracked, and the attributes of the modules that are."""
    tracked = {id(one) for one in run.state.objects.values()}
    for name, module in run.state.of_kind("module").items():
        tracked.update(map(id, module.modules()))
        yield from attributes(dict(module.named_modules(prefix=name)))
    for name, value in variables.items():
        if id(modules.unwrapped(value)) not in tracked and (text := _fingerprint(value)) is not None:
            yield name, text


def _fingerprint(value: Any) -> str | None:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        small = value.numel() < 1 << 20 and value.layout == torch.strided and not value.is_complex()
        return tree.describe(value.detach())["checksum"] if small else None
    if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        return STATEFUL + xxhash.xxh3_64_hexdigest(pickle.dumps(value))
    if hasattr(type(value), "state_dict") and not isinstance(value, torch.utils.data.IterableDataset):
        return _of_state_dict(value)
    if isinstance(value, list):
        return f"{len(value)} items"
    return repr(value) if isinstance(value, bool | int | float | str) else None


def _of_state_dict(value: Any) -> str | None:
    try:
        return STATEFUL + state.digest_of(value.state_dict())
    except InputError:
        return None
