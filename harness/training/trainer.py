"""This module is the trainer: it connects a config's objects to a run, and then loops over the steps."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.checkpoint.reader import EVAL_WEIGHTS
from harness.config.schema import Config
from harness.config.settings import override, seconds_in
from harness.data.batches import BatchSource, shortened
from harness.metrics.progress import best_text, metrics_text
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.run.core import RunCore
from harness.run.stop import Stop, obey
from harness.runtime import clock, console
from harness.runtime.errors import NonFinite
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import FOREVER, Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, build_model, preflight, tasks
from harness.training.inputs import samplers
from harness.training.inputs.description import Inherited
from harness.training.saved import fork
from harness.training.time_limit import TimeLimit

AfterStep = Callable[["Trainer"], object]


@dataclasses.dataclass(frozen=True)
class WithShortEpochs:
    """This `AfterStep` also cuts epochs and evaluations to so many batches, so that a drill soon crosses their ends."""

    after_step: AfterStep
    batches: int

    def __call__(self, trainer: "Trainer") -> object:
        return self.after_step(trainer)


def train(
    config: Config, folder: RunFolder, heartbeat: Heartbeat, ranks: Ranks, after_step: AfterStep | None = None
) -> None:
    """Make one attempt at the run in a folder that is locked."""
    device = preflight.device_for(config, ranks, heartbeat)
    preflight.require_cuda_for_graph(config, device)
    settled = preflight.with_precision(config, device)
    devices.keep_freed_memory(is_sharded=config.strategy == "fsdp")
    code_record.use(_recorder(config, folder) if config.code == "recorded" else None)
    options = preflight.options(config, settled.precision, device, folder, heartbeat, ranks)
    epoch_batches = after_step.batches if isinstance(after_step, WithShortEpochs) else None
    try:
        with RunCore(options) as run:
            with heartbeat.extend_deadline():
                trainer = Trainer(settled, run, device, epoch_batches)
            heartbeat.handover.note_libraries()
            if config.trainer.profile and not ranks.rank:
                _fit_with_profiler(trainer)
            else:
                trainer.fit(after_step)
    except NonFinite as error:
        error.text += f" {_after_nan(error, folder)}"
        raise
    if run.step >= trainer.plan.total:  # an early stop has given its own reason
        length = "max_steps" if config.trainer.max_steps else "epochs"
        console.say(f"Stopping as planned: {override(f'trainer.{length}', getattr(config.trainer, length))}.")
    if run.best.best:
        console.say(best_text(run.best.best, folder.metrics))
    console.say(f"Finished at step {run.step}.  {metrics_text(run.notes.scores)}".rstrip())


def _fit_with_profiler(trainer: "Trainer") -> None:
    """Train as `Trainer.fit` does, and write a trace of a few steps into the run's folder."""
    from harness.training.profiling import StepProfiler  # which other runs never import

    path = trainer.run.options.folder.profiles / f"from-step-{trainer.run.step}.pt.trace.json"
    with contextlib.closing(StepProfiler(path, trainer.device)) as profiler:
        trainer.fit(lambda _: profiler.after_step())


def _recorder(config: Config, folder: RunFolder) -> RunFolder | None:
    """Return the run whose recorded code is to be used. For a new fork, that is its parent."""
    return locate.run_around(config.fork, Wanted(code=True)) if config.fork and not folder.history() else folder


def _after_nan(error: NonFinite, folder: RunFolder) -> str:
    """Return what happens next, or what the user can do, after a loss or weight that is not finite."""
    if error.replay:
        return "It is replayed from there."
    fork_command = console.command("train", override("fork", str(folder)), f"fork_step={error.step - 1}")
    return f"To branch off just before it, with a lower optimizer.lr or with trainer.clip_norm: {fork_command}"


class Trainer:
    """A Trainer builds a config's objects in the order that makes a restore exact, and trains them."""

    def __init__(self, config: Config, run: RunCore, device: torch.device, epoch_batches: int | None = None) -> None:
        """Build and restore the run's objects. `epoch_batches` cuts each epoch and evaluation short, for a drill."""
        self.config = config
        self.run = run
        self.device = device
        self.ranks = run.options.ranks
        heartbeat = run.options.heartbeat
        parent = None if run.resumed else fork.open_parent(config, run.options.folder)
        console.say(f"Run {run.options.folder} on {device}, from step {parent.step if parent else run.step}")

        inherited = parent.inherited if parent else Inherited.of(run.notes, config)
        parts = build.parts(config, device, self.ranks, heartbeat, run.notes.data_version, inherited)
        with heartbeat.extend_deadline(FOREVER):  # nothing tells a download from a hang
            self.data = parts.data
            self.task = parts.task
            self.task_module = parts.task_module
        build_model.warn_of_surprises(self.task_module)
        if not (run.resumed or parent or config.init_from):
            build_model.warn_of_one_class_whitening(config, self.task, self.data)
        run.notes.description = dataclasses.asdict(parts.description)

        batching, draw, order, sampler_state = samplers.training(
            config.data, self.data, config.seed, parts.micro_batching
        )
        if parent:
            run.start_from(parent.position(batching))
        if order:
            run.cursor.name_samples = lambda: samplers.names(self.data, order, run.cursor)
        self.plan = preflight.plan(config, run, batching, self.data)
        if epoch_batches and batching.count() > epoch_batches:
            length = epoch_batches * batching.size
            self.plan = dataclasses.replace(self.plan, batching=dataclasses.replace(batching, samples=length))
            draw = shortened(draw, length)
        self.batches = BatchSource(run.cursor, draw)
        run.best.modes = parts.metric_objects.modes()

        restorer = _RunRestorer(run, parent)
        training = parts.for_training(
            self.plan, restorer, next_step=lambda: run.step + 1, is_probed=lambda: run.probing
        )
        if sampler_state and not restorer.predates(samplers.SAMPLER_ENTRY):
            restorer.restore(samplers.SAMPLER_ENTRY, sampler_state)
        if parent:
            run.notes.parent = parent.report(run.state)
        self.train_step = training.train_step
        self.schedules = training.schedules
        self.evaluator = training.evaluator
        self.evaluator.most_batches = epoch_batches
        self.eval_weights = training.eval_weights
        self.evaluator.require(preflight.watched_metrics(config))

        self._samples = None
        has_samples = callable(getattr(self.task, "samples", None)) or isinstance(self.task, tasks.Gan | tasks.CausalLm)
        if has_samples and config.eval.samples:
            from harness.training.evaluating.samples import Samples  # which other tasks never import

            self._samples = Samples(self.evaluator, is_sharded=config.strategy == "fsdp")

        self._time_limit = None
        if seconds := seconds_in(config.trainer.max_time or 0):
            began = heartbeat.handover.began or clock.command_began()
            self._time_limit = TimeLimit(began + seconds, self.ranks)

    def fit(self, after_step: AfterStep | None = None) -> None:
        """Train until the run is over. A stop leaves by an exception."""
        run = self.run
        obey(run.begin(self.plan.total))
        if self.eval_weights:
            self.eval_weights.train()
        for batch in self._batches_left():
            step = run.step + 1
            last = False
            metrics = self.train_step(batch)
            self.schedules.step(step)
            evaluates = self.evaluator.is_due(step)
            if evaluates:
                evaluation, last = self.evaluator.evaluate(step, run.best)
                metrics |= evaluation
            self.schedules.watch(step, metrics, self.evaluator.validate)
            media = self._samples.draw(step) if evaluates and self._samples else None
            obey(run.end_step(metrics, media=media, last=last))
            if after_step and not run.overlapping:
                after_step(self)

    def _batches_left(self) -> Iterator[Any]:
        """Yield batches until the run is as long as planned, out of patience, or out of time."""
        run = self.run
        first_step = run.step
        batches = iter(self.batches)
        patience = self.config.eval.patience or math.inf
        while run.step < self.plan.total and run.best.since_best < patience:
            if self._is_out_of_time():
                obey(run.stop(Stop(cause="trainer.max_time"), with_overlap=run.step > first_step))
                run.seed_next_step()
            yield next(batches)
        if run.step < self.plan.total:
            console.say(f"Stopping early: no new best in {console.count(run.best.since_best, 'evaluation')}.")

    def _is_out_of_time(self) -> bool:
        if self._time_limit is None or self.run.overlapping:
            return False
        steps = 1 + self.config.checkpoint.overlap
        return self._time_limit.is_up(self.evaluator.batch_count(), self.run.save_seconds, steps)


class _RunRestorer(build.Restorer):
    """This restorer tracks each object in a run, which restores it on a resume. A new run's parent may fill it."""

    def __init__(self, run: RunCore, parent: fork.Parent | None) -> None:
        self._run = run
        self._parent = parent
        self.resumed = bool(run.resumed)

    def restore(self, name: str, value: Any) -> None:
        self._run.track(**{name: value})
        if self._parent and name != EVAL_WEIGHTS:  # those follow from the model and the optimizer
            self._parent.hand_down(self._run.state, name)

    def replace(self, name: str, value: Any) -> None:
        self._run.state.objects[name] = value

    def predates(self, name: str) -> bool:
        return self._run.resumed is not None and name not in self._run.resumed.kinds

    def scheduler_lag(self) -> int:
        return self._run.step if self._parent and not self._parent.keeps_schedule else 0
