"""This module does the drill: it trains a few steps straight and again with kills, to see whether resumes are exact."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.checkpoint.manifest import LeafDigests, differing_leaves
from harness.config.schema import Config
from harness.data.sources import DatasetSource
from harness.evidence.compare import Comparison, Trace, compare
from harness.launch.rerun import Rerun, Script, workspace
from harness.metrics import keys
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.script import witness
from harness.script.witness import Witness
from harness.training.trainer import Trainer

STEPS = 40


@dataclass(frozen=True)
class Result:
    """A Result is a drill's verdict, with the evidence for it. Its fields are JSON keys."""

    verdict: str  # resumable, not repeatable, or not resumable
    comparison: Comparison
    kills: list[int]  # the steps after which the process was killed
    cause: str | None = None
    note: str | None = None


def drill(subject: Config | Script, announce: bool) -> Result:
    """Train a config or a script three times: straight, straight in a new process, and with two kills and a pause."""
    say = console.say if announce else lambda line: None
    stop_at = subject.trainer.stop_at if isinstance(subject, Config) else None
    with contextlib.ExitStack() as stack:

        def new_rerun() -> Rerun:
            return Rerun(stack.enter_context(workspace()), subject)

        say("Training straight through.")
        straight = _train(new_rerun(), [stop_at], watch={"limit": None if stop_at else STEPS})
        first, last = _span_of(straight)
        count = last - first

        say(f"Training the same {count} steps again, in a new process.")
        # A fresh interpreter has another hash seed, as the one after a real restart would.
        again = _train(new_rerun(), [last], watch={}, fresh=True)
        comparison = compare(_trace(straight), _trace(again))
        if not comparison.identical:
            return Result("not repeatable", comparison, [], _why_not_repeatable(straight))

        kills = sorted({first + count // 3 + 1, first + 2 * count // 3})
        pause = max(first + (5 * count) // 6, kills[-1] + 1)
        say(f"Training them once more: killed after steps {' and '.join(map(str, kills))}, paused at {pause}.")
        killed = _train(new_rerun(), sorted({pause, last}), watch={"kills": kills}, every_steps=max(2, count // 5))
        return _judge(straight, again, killed, kills)


def _train(
    rerun: Rerun,
    stops: Sequence[int | None],
    watch: dict[str, Any],
    every_steps: int | None = None,
    fresh: bool = False,
) -> RunFolder:
    """Train to each stop in turn, recording the state after every step. `watch` holds the recorder's arguments."""
    for stop in stops:
        after_step = functools.partial(_after_step, Witness(**watch))
        rerun.train_to(stop, every_steps=every_steps, after_step=after_step, watch=watch, fresh=fresh)
    return rerun.folder


def _span_of(straight: RunFolder) -> tuple[int, int]:
    """Return the steps at which the straight run began and ended, or refuse a run that is too short to drill."""
    attempts = straight.history()
    if not attempts:
        raise InputError(
            "The script took no step in a harness.Run, or in the one that --run names, so there is nothing to drill."
        )
    first = attempts[0].start_step
    last = attempts[-1].end_step or 0
    if last - first < 3:
        raise InputError(f"A run of {console.count(last - first, 'step')} is too short to drill. Give it 3 or more.")
    return first, last


def _judge(straight: RunFolder, again: RunFolder, killed: RunFolder, kills: list[int]) -> Result:
    """Return the verdict on the killed run, given two straight runs that are identical."""
    comparison = compare(_trace(straight), _trace(killed))
    forgotten = _forgotten(straight, again, killed)
    stateful = [name for name, is_stateful in forgotten.items() if is_stateful]
    if stateful:
        cause = f"{console.some(stateful)} changes in training, and is not tracked. Add it to run.track."
        return Result("not resumable", comparison, kills, cause)
    note = None
    if forgotten:
        note = (
            f"{console.some(forgotten)} starts anew at a resume. If it should not, keep it in a dict, and track that."
        )
    if not comparison.identical:
        return Result("not resumable", comparison, kills, note or _why_not_resumable(comparison, straight, killed))
    return Result("resumable", comparison, kills, note=note)


def _noted(folder: RunFolder, step: int, part: str, resumed: bool = False) -> LeafDigests:
    """Return the digests that were recorded at a step: of the tracked "state", or of the untracked "loose" values."""
    path = witness.path_of(folder.path, step, resumed)
    return json.loads(path.read_text())[part] if path.exists() else {}


def _forgotten(straight: RunFolder, again: RunFolder, killed: RunFolder) -> dict[str, bool]:
    """Find the script's variables that a resume did not bring back. Return, by name, whether each has a state_dict."""
    forgotten = {}
    for attempt in killed.history()[1:]:
        in_straight = _noted(straight, attempt.start_step, "loose")
        in_again = _noted(again, attempt.start_step, "loose")
        for name, fingerprint in _noted(killed, attempt.start_step, "loose", resumed=True).items():
            # A variable that differs between the two straight runs, such as a time, says nothing.
            is_repeatable = name in in_straight and in_straight[name] == in_again.get(name)
            if is_repeatable and fingerprint != in_straight[name]:
                forgotten[name] = fingerprint.startswith(witness.STATEFUL)
    return forgotten


def _trace(folder: RunFolder) -> Trace:
    """Return a run's trace with the state that was recorded after each step, besides that of its checkpoints."""
    steps = (int(path.stem.removeprefix("state-")) for path in folder.path.glob("state-*.json"))
    recorded = {step: functools.partial(_noted, folder, step, "state") for step in steps}
    trace = Trace.of(folder)
    return dataclasses.replace(trace, states={**trace.states, **recorded})


def _why_not_repeatable(folder: RunFolder) -> str:
    """Return the likely reason why two uninterrupted runs differ, with its remedy."""
    if not folder.numerics()["trainer.deterministic"]:
        return "trainer.deterministic is false, which allows kernels whose results vary. Set it to true."
    return (
        "Something draws from a generator that the harness does not seed, such as np.random.default_rng() or "
        "random.Random(), or depends on the clock or on a set's order. Draw from the global generators of "
        "torch, NumPy or random instead. In a script, seed what is drawn before its Run is entered."
    )


def _why_not_resumable(comparison: Comparison, straight: RunFolder, killed: RunFolder) -> str:
    """Return the likely reason why only the killed run differs, with its remedy."""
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


def _after_step(recorder: Witness, trainer: Trainer) -> None:
    """Record the trainer's state, and the plain attributes of its model, task, optimizers and dataset."""
    owners: dict[str, Any] = dict(trainer.task_module.model.named_modules(prefix="model"))
    owners.update(task=trainer.task, **trainer.run.state.of_kind("optimizer"))
    source = getattr(trainer.data.train, "source", None)
    if isinstance(source, DatasetSource):
        owners["data.train"] = source.dataset
    recorder(trainer.run, dict(witness.attributes(owners)))
