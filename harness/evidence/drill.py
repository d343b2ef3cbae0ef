"""`drill`: is this configuration exactly resumable? A short run, straight and with kills, will tell."""

import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.manifest import LeafDigests, differing_leaves
from harness.config.schema import Config
from harness.data.sources import DatasetSource
from harness.evidence.compare import Comparison, Trace, compare
from harness.launch import scratch
from harness.metrics import keys
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.script import witness
from harness.script.control import Orders
from harness.script.witness import Witness
from harness.training.trainer import Trainer

STEPS = 40


@dataclass(frozen=True)
class Result:
    verdict: str  # resumable, not repeatable, or not resumable
    comparison: Comparison
    kills: list[int]
    cause: str | None = None
    note: str | None = None


Train = Callable[[Path, int | None, int | None, dict[str, Any]], None]  # a folder, stop_at, every_steps, a witness


def of_config(config: Config, announce: bool) -> Result:
    def train(path: Path, stop_at: int | None, every: int | None, watch: dict[str, Any]) -> None:
        folder = RunFolder(path) if path.exists() else scratch.new_run(path, config)
        after_step = functools.partial(_after_step, Witness(**watch))
        # A fresh interpreter has another hash seed, as the one after a real restart would.
        scratch.train(scratch.quiet(config, stop_at, every), folder, after_step, fresh=path.name == "again")

    return _drill(train, config.trainer.stop_at, announce)


def of_script(words: Sequence[str], announce: bool) -> Result:
    def train(path: Path, stop_at: int | None, every: int | None, watch: dict[str, Any]) -> None:
        scratch.run_script(words, Orders(str(path), stop_at, every, watch))

    return _drill(train, None, announce)


def _drill(attempt: Train, stop_at: int | None, announce: bool) -> Result:
    say = console.say if announce else lambda line: None
    with tempfile.TemporaryDirectory(prefix="harness-drill-") as temporary:

        def train(name: str, stops: Sequence[int | None], every: int | None = None, **watch: Any) -> RunFolder:
            for stop in stops:
                attempt(Path(temporary, name), stop, every, watch)
            return RunFolder(Path(temporary, name))

        say("Training straight through.")
        straight = train("straight", [stop_at], limit=None if stop_at else STEPS)
        if not (attempts := straight.history()):
            raise InputError("The script took no step in a harness.Run, so there is nothing to drill.")
        first, last = attempts[0].start_step, attempts[-1].end_step or 0
        if (count := last - first) < 3:
            raise InputError(f"A run of {console.count(count, 'step')} is too short to drill. Give it 3 or more.")
        say(f"Training the same {count} steps again, in a new process.")
        again = train("again", [last])
        if (comparison := compare(_trace(straight), _trace(again))).step is not None:
            return Result("not repeatable", comparison, [], _why_not_repeatable(straight))
        kills = sorted({first + count // 3 + 1, first + 2 * count // 3})
        pause = max(first + (5 * count) // 6, kills[-1] + 1)
        say(f"Training them once more: killed after steps {' and '.join(map(str, kills))}, paused at {pause}.")
        killed = train("killed", sorted({pause, last}), max(2, count // 5), kills=kills)
        comparison, forgotten = compare(_trace(straight), _trace(killed)), _forgotten(straight, again, killed)
        if stateful := [name for name, is_stateful in forgotten.items() if is_stateful]:
            cause = f"{console.some(stateful)} changes in training, and is not tracked. Add it to run.track."
            return Result("not resumable", comparison, kills, cause)
        plain = (
            f"{console.some(forgotten)} starts anew at a resume. If it should not, keep it in a dict, and track that."
        )
        if comparison.step is not None:
            return Result(
                "not resumable",
                comparison,
                kills,
                plain if forgotten else _why_not_resumable(comparison, straight, killed),
            )
        return Result("resumable", comparison, kills, note=plain if forgotten else None)


def _noted(folder: RunFolder, step: int, part: str, resumed: bool = False) -> LeafDigests:
    path = witness.path_of(folder.path, step, resumed)
    return json.loads(path.read_text())[part] if path.exists() else {}


def _forgotten(straight: RunFolder, again: RunFolder, killed: RunFolder) -> dict[str, bool]:
    """A script's variables that are not on resuming as they were at that step, and whether each has a state_dict."""
    found = {}
    for attempt in killed.history()[1:]:
        there, twice = (_noted(folder, attempt.start_step, "loose") for folder in (straight, again))
        for name, text in _noted(killed, attempt.start_step, "loose", resumed=True).items():
            if there.get(name) == twice.get(name) not in (text, None):
                found[name] = text.startswith(witness.STATEFUL)
    return found


def _trace(folder: RunFolder) -> Trace:
    steps = (int(path.stem.removeprefix("state-")) for path in folder.path.glob("state-*.json"))
    noted = {step: functools.partial(_noted, folder, step, "state") for step in steps}
    return Trace(folder.metrics, {**Trace.of(folder).states, **noted})


def _why_not_repeatable(folder: RunFolder) -> str:
    if not folder.numerics()["trainer.deterministic"]:
        return "trainer.deterministic is false, which allows kernels whose results vary. Set it to true."
    return (
        "Something draws from a generator that the harness does not seed, such as np.random.default_rng() or "
        "random.Random(), or depends on the clock or on a set's order. Draw from the global generators of "
        "torch, NumPy or random instead. In a script, seed what is drawn before its Run is entered."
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


def _after_step(watching: Witness, trainer: Trainer) -> None:
    owners: dict[str, Any] = dict(trainer.task_module.model.named_modules(prefix="model"))
    owners.update(task=trainer.task, **trainer.run.state.of_kind("optimizer"))
    if isinstance(source := getattr(trainer.data.train, "source", None), DatasetSource):
        owners["data.train"] = source.dataset
    watching(trainer.run, dict(witness.attributes(owners)))
