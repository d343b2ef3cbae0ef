"""`drill`: is this configuration exactly resumable? A short run, straight and with kills, will tell."""

import functools
import json
import pickle
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint import tree
from harness.checkpoint.manifest import LeafDigests, differing_leaves
from harness.config.schema import Config
from harness.data.sources import DatasetSource
from harness.evidence import scratch
from harness.evidence.compare import Comparison, Trace, compare
from harness.metrics import keys
from harness.run.folder import RunFolder
from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.training.trainer import Trainer

STEPS = 40
FEWEST_STEPS = 6
SECONDS = 20.0


@dataclass(frozen=True)
class Result:
    verdict: str  # resumable, not repeatable, or not resumable
    comparison: Comparison
    kills: list[int]
    cause: str | None = None


@dataclass
class _Witness:
    """Notes the state after each step, and kills the process after some."""

    folder: Path
    kills: tuple[int, ...] = ()
    limit: int | None = None  # pause after so many steps, or sooner if they are slow
    began: float | None = None

    def __call__(self, trainer: Trainer) -> None:
        run = trainer.run
        seen = {"state": run.state.leaves(), "loose": dict(_loose_values(trainer))}
        path = self.folder / f"state-{run.step}.json"
        first_time = not path.exists()
        path.write_text(json.dumps(seen))
        self.began, done = self.began or time.monotonic(), run.step - run.origin.step
        if first_time and run.step in self.kills:
            scratch.kill(run)
        if self.limit and (done >= self.limit or (done >= FEWEST_STEPS and time.monotonic() - self.began > SECONDS)):
            run.pause()


def drill(config: Config, announce: bool) -> Result:
    say = console.say if announce else lambda line: None
    with tempfile.TemporaryDirectory(prefix="harness-drill-") as temporary:

        def train(name: str, stops: Sequence[int | None], every: int | None = None, **plan: Any) -> RunFolder:
            folder = scratch.new_run(Path(temporary, name), config)
            for stop_at in stops:
                witness = _Witness(folder.path, **plan)
                # A fresh interpreter has another hash seed, as the one after a real restart would.
                scratch.train(scratch.quiet(config, stop_at, every), folder, witness, fresh=name == "again")
            return folder

        say("Training straight through.")
        straight = train("straight", [config.trainer.stop_at], limit=None if config.trainer.stop_at else STEPS)
        first, last = straight.history()[0].start_step, straight.history()[-1].end_step or 0
        if (count := last - first) < 3:
            raise InputError(f"A run of {console.count(count, 'step')} is too short to drill. Give it 3 or more.")
        say(f"Training the same {count} steps again, in a new process.")
        again = train("again", [last])
        if (comparison := compare(_trace(straight), _trace(again))).step is not None:
            return Result("not repeatable", comparison, [], _why_not_repeatable(config))
        kills = sorted({first + count // 3 + 1, first + 2 * count // 3})
        pause = max(first + (5 * count) // 6, kills[-1] + 1)
        say(f"Training them once more: killed after steps {' and '.join(map(str, kills))}, paused at {pause}.")
        killed = train("killed", sorted({pause, last}), max(2, count // 5), kills=tuple(kills))
        if (comparison := compare(_trace(straight), _trace(killed))).step is not None:
            return Result("not resumable", comparison, kills, _why_not_resumable(comparison, straight, killed))
        return Result("resumable", comparison, kills)


def _noted(folder: RunFolder, step: int, part: str) -> LeafDigests:
    path = folder.path / f"state-{step}.json"
    return json.loads(path.read_text())[part] if path.exists() else {}


def _trace(folder: RunFolder) -> Trace:
    steps = (int(path.stem.removeprefix("state-")) for path in folder.path.glob("state-*.json"))
    noted = {step: functools.partial(_noted, folder, step, "state") for step in steps}
    return Trace(folder.metrics, {**Trace.of(folder).states, **noted})


def _why_not_repeatable(config: Config) -> str:
    if not config.trainer.deterministic:
        return "trainer.deterministic is false, which allows kernels whose results vary. Set it to true."
    return (
        "Something draws from a generator that the harness does not seed, such as np.random.default_rng() or "
        "random.Random(), or depends on the clock or on a set's order. Draw from the global generators of "
        "torch, NumPy or random instead."
    )


def _why_not_resumable(comparison: Comparison, straight: RunFolder, killed: RunFolder) -> str:
    step = comparison.step or 0
    if loose := differing_leaves(_noted(straight, step, "loose"), _noted(killed, step, "loose")):
        return (
            f"{console.some(loose, 3)} changes during training, and is in no state_dict. Make it a buffer, or "
            "return it from get_extra_state. A dataset must not keep state at all."
        )
    if comparison.key and keys.is_lr(comparison.key):
        return "The scheduler keeps something outside its state_dict. Add it there."
    return (
        "Something changes during training, and is in no state_dict: a global counter, a cache, or a generator "
        "of your own. Keep it in the state_dict of the model, the task or the optimizer."
    )


def _loose_values(trainer: Trainer) -> Iterator[tuple[str, str]]:
    """The plain attributes of the user's objects: where state that is not saved usually hides."""
    owners: dict[str, Any] = {
        f"model.{name}".rstrip("."): one for name, one in trainer.task_module.model.named_modules()
    }
    owners.update(task=trainer.task, **trainer.run.state.of_kind("optimizer"))
    if isinstance(source := trainer.data.train.source, DatasetSource):
        owners["data.train"] = source.dataset
    for owner, one in owners.items():
        values = {**getattr(one, "__dict__", {})}
        values.update(torch_private.unsaved_buffers(one) if isinstance(one, torch.nn.Module) else {})
        for name, value in values.items():
            if (text := _fingerprint(value)) is not None and name != torch_private.STEP_MARK:
                yield f"{owner}.{name}", text


def _fingerprint(value: Any) -> str | None:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        small = value.numel() < 1 << 20 and value.layout == torch.strided and not value.is_complex()
        return tree.describe(value.detach())["checksum"] if small else None
    if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        return xxhash.xxh3_64_hexdigest(pickle.dumps(value))
    if isinstance(value, list):
        return f"{len(value)} items"
    return repr(value) if isinstance(value, bool | int | float | str) else None
