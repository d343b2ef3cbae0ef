"""`drill` trains a config or a script three times: straight, straight in a new process, and with interruptions."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.config.schema import Config
from harness.data.sources import DatasetSource
from harness.evidence.compare import Comparison, Trace, compare
from harness.evidence.drill import causes
from harness.evidence.drill.coverage import Boundaries, Coverage, Interruptions
from harness.launch.rerun import Rerun, Script, workspace
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.script import state_recorder
from harness.script.state_recorder import Recording, StateRecorder
from harness.training.trainer import Trainer, WithShortEpochs

STEPS = 40
EPOCH_BATCHES = 16  # so two epochs end within the drill, and each is a whole number of the usual accumulations


@dataclass(frozen=True)
class Result:
    """A Result is a drill's verdict, with the evidence for it. Its fields are JSON keys."""

    verdict: str  # resumable, not repeatable, or not resumable
    comparison: Comparison
    kills: list[int]  # the steps after which the process was killed
    cause: str | None = None
    note: str | None = None
    coverage: Coverage | None = None


def drill(subject: Config | Script, announce: bool) -> Result:
    """Return whether the subject repeats its bits, and whether it keeps them through kills and pauses."""
    say = console.say if announce else lambda line: None
    stop_at = subject.trainer.stop_at if isinstance(subject, Config) else None
    with contextlib.ExitStack() as stack:

        def train(stops: Sequence[int | None], fresh: bool = False, **watch: Any) -> RunFolder:
            rerun = Rerun(stack.enter_context(workspace()), _with_evaluation_in_reach(subject, epoch_batches))
            return _train(rerun, stops, {**watch, "epoch_batches": epoch_batches}, fresh)

        say(f"Training straight through, with epochs of at most {EPOCH_BATCHES} batches.")
        epoch_batches = EPOCH_BATCHES
        straight = train([stop_at], limit=None if stop_at else STEPS)
        boundaries = Boundaries.of(straight)
        if boundaries.wants_shorter_epochs(STEPS):
            epoch_batches = max(2, (boundaries.count - 1) // 2 - 1)
            say(f"That crossed too few ends of epochs. Training straight through with epochs of {epoch_batches} steps.")
            straight = train([boundaries.last])
            boundaries = Boundaries.of(straight)

        say(f"Training the same {boundaries.count} steps again, in a new process.")
        # A fresh interpreter has another hash seed, as the one after a real restart would.
        again = train([boundaries.last], fresh=True)
        comparison = compare(_trace(straight), _trace(again))
        if not comparison.identical:
            return Result("not repeatable", comparison, [], causes.why_not_repeatable(straight))

        plan = Interruptions.among(boundaries)
        say(f"Training them once more: {plan}.")
        killed = train(sorted({*plan.pauses, boundaries.last}), saves=plan.saves, kills=plan.kills)
        comparison = compare(_trace(straight), _trace(killed))
        diagnosis = causes.Diagnosis(straight, again, killed, comparison, is_script=isinstance(subject, Script))
        coverage = None if causes.untracked_objects(killed) else Coverage.of(boundaries, killed, epoch_batches)
        cause = diagnosis.cause()
        if cause:
            return Result("not resumable", comparison, plan.kills, cause, coverage=coverage)
        return Result("resumable", comparison, plan.kills, note=diagnosis.note(), coverage=coverage)


def _with_evaluation_in_reach(subject: Config | Script, epoch_batches: int) -> Config | Script:
    """Return a config that evaluates after each short epoch, if its own interval would put that beyond the drill."""
    if isinstance(subject, Config) and (subject.eval.every_steps or 0) > epoch_batches:
        return dataclasses.replace(subject, eval=dataclasses.replace(subject.eval, every_steps=None))
    return subject


def _train(rerun: Rerun, stops: Sequence[int | None], watch: dict[str, Any], fresh: bool) -> RunFolder:
    """Train to each stop in turn, recording the state after every step. `watch` holds the recorder's arguments."""
    for number, stop in enumerate(stops):
        after_step = WithShortEpochs(functools.partial(_record, StateRecorder(**watch)), watch["epoch_batches"])
        # A resume on another machine compiles anew, and a warm cache would hide what that changes.
        with rerun.own_compile_cache() if number else contextlib.nullcontext():
            rerun.train_to(stop, after_step=after_step, watch=watch, fresh=fresh)
        if causes.untracked_objects(rerun.folder):  # further interruptions would only take time
            break
    return rerun.folder


def _record(recorder: StateRecorder, trainer: Trainer) -> None:
    """Record the trainer's state, and the plain attributes of its model, task, optimizers and dataset."""
    owners: dict[str, Any] = dict(trainer.task_module.model.named_modules(prefix="model"))
    owners.update(task=trainer.task, **trainer.run.state.of_kind("optimizer"))
    source = getattr(trainer.data.train, "source", None)
    if isinstance(source, DatasetSource):
        owners["data.train"] = source.dataset
    recorder(trainer.run, dict(state_recorder.attributes(owners)))


def _trace(folder: RunFolder) -> Trace:
    """Return a run's trace, with the state that was recorded after each step in place of its checkpoints'."""
    steps = (int(path.stem.removeprefix("state-")) for path in folder.path.glob("state-*.json"))
    states = {step: functools.partial(_recorded_state, folder, step) for step in steps}
    return dataclasses.replace(Trace.of(folder), states=states)


def _recorded_state(folder: RunFolder, step: int) -> dict[str, str]:
    return Recording.read(folder.path, step).state
