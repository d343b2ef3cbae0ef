"""The trainer: objects from a config, in the order that makes a restore exact, and then the loop."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.checkpoint.reader import EVAL_WEIGHTS
from harness.config.schema import Config
from harness.config.settings import kind_of, override, seconds_in
from harness.data.batches import BatchSource
from harness.metrics.progress import metrics_text
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.run.core import RunCore
from harness.run.stop import Stop, obey
from harness.runtime import clock, console
from harness.runtime.errors import NonFinite
from harness.runtime.hardware import devices, ipex
from harness.runtime.heartbeat import FOREVER, Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, dry_run, preflight
from harness.training.eval_weights import EvalWeights, has_modes
from harness.training.evaluation import Evaluator
from harness.training.inputs import datasets, samplers
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.metric_objects import MetricObjects
from harness.training.parallel import strategies
from harness.training.saved import fork
from harness.training.schedules import Schedules
from harness.training.step import Objective, StepOptions, TrainStep
from harness.training.tasks import TaskModule
from harness.training.time_limit import TimeLimit

AfterStep = Callable[["Trainer"], object]


def train(
    config: Config, folder: RunFolder, heartbeat: Heartbeat, ranks: Ranks, after_step: AfterStep | None = None
) -> None:
    """Make one attempt at the run in a folder that is locked."""
    device = preflight.device_for(config, ranks, heartbeat)
    settled = preflight.with_precision(config, device)
    devices.keep_freed_memory()
    code_record.use(_recorder(config, folder) if config.code == "recorded" else None)
    options = preflight.options(config, settled.precision, device, folder, heartbeat, ranks)
    try:
        with RunCore(options) as run:
            with heartbeat.patient():
                trainer = Trainer(settled, run, device)
            heartbeat.note_libraries()
            trainer.fit(after_step)
    except NonFinite as error:
        error.text += f" {_after_nan(error, folder)}"
        raise
    console.say(f"Finished at step {run.step}.  {metrics_text(run.notes.scores)}".rstrip())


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
            if self.evaluator.is_due(step):
                evaluation, last = self.evaluator.evaluate(step, run.best)
                metrics |= evaluation
            self.schedules.watch(step, metrics, self.evaluator.validate)
            obey(run.end_step(metrics, last=last))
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
        return self._time_limit.is_up(self.evaluator.batch_count(), self.run.save_seconds)

    def __init__(self, config: Config, run: RunCore, device: torch.device) -> None:
        self.config, self.run, self.device = config, run, device
        self.ranks, heartbeat = run.options.ranks, run.options.heartbeat
        self._parent = parent = None if run.resumed else fork.open_parent(config, run.options.folder)
        console.say(f"Run {run.options.folder} on {device}, from step {parent.step if parent else run.step}")
        with heartbeat.patient(FOREVER):  # nothing tells a download from a hang
            self.data = datasets.load(config, device, run.notes.data_version)
            self.task = build.task(config.task, config.model, self.data, config.seed)
            self.task_module = self._model()
        build.name_oddities(self.task_module)
        run.notes.description = dataclasses.asdict(self.data.describe(sized=kind_of(config.model) != "custom"))

        sharing = MicroBatching.of(config, self.ranks)
        batching, draw, order = samplers.training(config.data, self.data, config.seed, sharing)
        if parent:
            run.start_from(parent.position(batching))
        run.cursor.name_samples = (lambda: samplers.names(self.data, order, run.cursor)) if order else None
        self.plan = preflight.plan(config, run, batching, self.data)
        self.batches = BatchSource(run.cursor, draw)
        objects = MetricObjects(config.eval.metrics or {}, self.data.root, device, self.ranks)
        run.best.modes = objects.modes()

        # Each object is built only once the one that it rests on is restored.
        self._track(model=self.task_module.model)
        self.ema = self._model() if config.trainer.ema else None
        if self.ema:
            self._track(ema=self.ema.model.requires_grad_(False))
        if hasattr(self.task, "state_dict"):
            self._track(task=self.task)
        self.schedules = Schedules(config.scheduler, self.plan, self.data.root, device, objects.modes())
        objectives = [self._objective(name, module) for name, module in self.task_module.objectives.items()]
        self.eval_weights = self._eval_weights(objectives)
        if kind_of(config.scheduler) == "plateau":
            self._track(plateau=self.schedules.plateau)
        scaler = torch.amp.GradScaler(device.type) if config.precision == "fp16" else None
        if scaler:
            self._track(scaler=scaler)
        if parent:
            run.notes.parent, self._parent = parent.report(run.state), None

        options = StepOptions.of(config, device)
        own_labels = self.data.kind == "custom" or kind_of(config.task) == "custom"
        self.task_module.counts_labels = own_labels and sharing.largest < batching.size
        self.train_step = self._train_step(objectives, options, scaler)
        models = {"": self.task_module, **({"_ema": self.ema} if self.ema else {})}
        self.evaluator = Evaluator(
            models, self.data, config.eval, sharing, options, heartbeat, objects, self.plan, self.eval_weights
        )

        if dry_run.has_single_sample(batching, sharing):
            dry_run.require_room_for_batch_norm(self.task_module, self.data.train, config.seed, device)
        self.evaluator.require(preflight.watched_metrics(config))
        limit = seconds_in(config.trainer.max_time or 0)
        self._time_limit = TimeLimit((heartbeat.began or clock.command_began()) + limit, self.ranks) if limit else None

    def _train_step(self, objectives: list[Objective], options: StepOptions, scaler: Any) -> TrainStep:
        virtual, run = self.config.trainer.virtual_ranks, self.run
        forward = strategies.wrap(self.task_module, "single" if virtual else options.strategy, options.compiled)
        parts = forward, self.task_module, objectives, options, self.ranks, run.options.heartbeat, scaler, self.ema
        if not virtual:
            return TrainStep(*parts)
        from harness.training.parallel import virtual_ranks

        virtual_ranks.require_fit(self.task_module)
        self.ranks.broadcast(one.detach() for one in self.task_module.parameters())
        return virtual_ranks.VirtualStep(*parts, count=virtual, step=lambda: run.step + 1)

    def _model(self) -> TaskModule:
        config = self.config
        task_module = build.task_module(config, self.task, self.data)
        if config.strategy == "fsdp":
            strategies.shard(task_module, self.device, self.ranks)
        return task_module

    def _track(self, **objects: Any) -> None:
        self.run.track(**objects)
        if self._parent:
            self._parent.hand_down(self.run.state, *objects)

    def _eval_weights(self, objectives: list[Objective]) -> EvalWeights | None:
        if not (switching := [one.optimizer for one in objectives if has_modes(one.optimizer)]):
            return None
        weights = EvalWeights(self.task_module.model, switching)
        weights.train()
        if not self.run.resumed or EVAL_WEIGHTS in self.run.resumed.kinds:
            self.run.track(**{EVAL_WEIGHTS: weights})
        return weights

    def _objective(self, name: str | None, module: torch.nn.Module) -> Objective:
        config, suffix = self.config, "" if name is None else f"_{name}"
        optimizer = build.optimizer(config.optimizer, module, self.data, StepOptions.of(config, self.device))
        self._track(**{f"optimizer{suffix}": optimizer})
        if not self.run.resumed:
            build.start_momentum(optimizer)
        if config.ipex:  # it may copy the optimizer, so the scheduler comes after it
            optimizer = self.run.state.objects[f"optimizer{suffix}"] = ipex.optimize(
                module, optimizer, config.precision
            )
        if scheduler := self.schedules.add(optimizer):
            self._track(**{f"scheduler{suffix}": scheduler})
            if self._parent and not self._parent.keeps_schedule:
                self.schedules.catch_up(scheduler, self.run.step)
        return Objective(name, optimizer)
