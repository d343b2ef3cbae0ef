"""The trainer: one attempt from a config, in the order that makes a restore exact."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.data.order import Batching
from harness.metrics.progress import scores_text
from harness.run.attempt import Attempt
from harness.run.folder import RunFolder
from harness.run.loop import Loop
from harness.runtime import console, devices, ipex
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, dry_run, evaluation, fork, preflight, schedules, splits, step, strategies, tasks
from harness.training.schedules import Plan

FOREVER = float("inf")


def train(
    config: Config,
    folder: RunFolder,
    heartbeat: Heartbeat,
    ranks: Ranks,
    after_step: Callable[["Trainer"], object] | None = None,
) -> None:
    """Make one attempt at the run in a folder that is locked."""
    device = preflight.device_for(config, ranks, heartbeat)
    asked, config = config, preflight.with_precision(config, device)
    devices.keep_freed_memory()
    with devices.numerics(config.trainer.deterministic, preflight.threads_for(config, folder, ranks)):
        with heartbeat.patient():
            attempt = Attempt(preflight.options(asked, config.precision, folder, heartbeat, ranks))
        attempt.stop_at = config.trainer.stop_at
        try:
            with heartbeat.patient():
                trainer = Trainer(config, attempt, device)
            if after_step:
                attempt.after_step = functools.partial(after_step, trainer)
            trainer.run()
        except BaseException as error:
            attempt.close(error)
            raise
        attempt.close(None)


class Trainer:
    def __init__(self, config: Config, attempt: Attempt, device: torch.device) -> None:
        self.config, self.attempt, self.device = config, attempt, device
        self.ranks, self.heartbeat = attempt.options.ranks, attempt.options.heartbeat
        parent = None if attempt.restored else fork.open_parent(config)
        start = parent.step if parent else attempt.step
        console.say(f"Run {attempt.options.folder} on {device}, from step {start}")
        with self.heartbeat.patient(FOREVER):  # nothing tells a download from a hang
            self.data = splits.load(config, device)
            self.task = build.task(config, self.data, device)
            self.task_module = self._model()
        batching = Batching(len(self.data.train), config.data["batch_size"], config.data["drop_last"])
        if parent:
            attempt.start_from(parent.position(batching))
        self.plan = Plan.of(config.trainer.epochs, config.trainer.max_steps, batching, attempt.origin)
        preflight.check(config, attempt, self.plan, self.data)
        self._seen: set[tuple[float, ...]] = set()
        self._assemble(parent)
        self._rehearse()
        attempt.begin(device, self.plan.total)

    def _model(self) -> tasks.TaskModule:
        task_module = tasks.TaskModule(build.model(self.config, self.data, self.device), self.task)
        build.place(task_module, self.config, self.data, self.device)
        if self.config.strategy == "fsdp":
            strategies.shard(task_module, self.device, self.ranks)
        return task_module

    def _assemble(self, parent: fork.Parent | None) -> None:
        """Build each part only once the part that it rests on is restored."""
        config, model, device = self.config, self.task_module.model, self.device

        def track(**objects: Any) -> None:
            self.attempt.track(**objects)
            if parent:
                parent.hand_down(self.attempt.state, *objects)

        track(model=model)
        self.ema = self._model() if config.trainer.ema else None
        if self.ema:
            track(ema=self.ema.model.requires_grad_(False))
        if hasattr(self.task, "state_dict"):
            track(task=self.task)

        objectives, self.schedulers = [], []
        for name, module in self.task_module.objectives.items():
            suffix = "" if name is None else f"_{name}"
            optimizer = build.optimizer(config, module, device)
            track(**{f"optimizer{suffix}": optimizer})
            if not self.attempt.restored:
                build.start_momentum(optimizer)
            if config.ipex:  # it may copy the optimizer, so the scheduler comes after it
                optimizer = ipex.optimize(module, optimizer, config.precision)
                self.attempt.state.objects[f"optimizer{suffix}"] = optimizer
            if scheduler := schedules.build(config, optimizer, self.plan):
                track(**{f"scheduler{suffix}": scheduler})
                if parent and not parent.keeps_schedule:
                    for done in range(1, self.attempt.step + 1):
                        schedules.tick(config, [scheduler], self.plan, done)
                self.schedulers.append(scheduler)
            objectives.append(step.Objective(name, optimizer))
        self.plateau: dict[str, Any] = {"total": torch.zeros((), device=device), "steps": 0}
        if kind_of(config.scheduler) == "plateau":
            track(plateau=self.plateau)
        scaler = torch.amp.GradScaler(device.type) if config.precision == "fp16" else None
        if scaler:
            track(scaler=scaler)
        if parent:
            self.attempt.notes["parent"] = parent.report()

        forward: Any = strategies.replicate(self.task_module) if config.strategy == "ddp" else self.task_module
        if config.trainer.compile:
            forward = torch.compile(forward, dynamic=False)
        modules = [one for one in (model, self.task) if isinstance(one, torch.nn.Module)]
        self.update = step.TrainStep(forward, modules, objectives, scaler, config, device, self.ranks)

    def _rehearse(self) -> None:
        config, ranks = self.config, self.ranks
        if dry_run.has_single_sample(self.plan.batching, ranks.size, step.largest_micro_batch(config, ranks)):
            dry_run.require_room_for_batch_norm(self.task_module, self.data.train, config.seed, self.device)
        if watched := preflight.watched_scores(config):
            scores = self._score("val", most=config.data["batch_size"])
            for setting, key in watched.items():
                _require(setting, key, scores)

    def run(self) -> None:
        config, attempt, plan = self.config, self.attempt, self.plan
        loop = Loop(attempt, [self.device], plan.total)
        load = functools.partial(step.micro_batches, self.data.train, config, self.ranks)
        for _ in loop.epochs(None):
            for batch in loop.steps(plan.batching, load):
                values = self._update(batch)
                if self.ema:
                    step.average(self.ema.model, self.task_module.model, config.trainer.ema or 0)
                done = attempt.step + 1
                schedules.tick(config, self.schedulers, plan, done)
                if done == plan.total or plan.is_tick(done, config.eval.every_steps):
                    values.update(self._scores(last=done == plan.total))
                if kind_of(config.scheduler) == "plateau":
                    self._watch_plateau(done, values)
                loop.log(values)
        scores = attempt.scores
        attempt.finish()
        console.say(f"Finished at step {attempt.step}.  {scores_text(scores)}".rstrip())

    def _update(self, batch: step.MicroBatches) -> dict[str, Any]:
        shape = (batch[0][1], len(batch), self.plan.is_tick(self.attempt.step + 1, None))
        if shape in self._seen:
            return self.update(batch)
        self._seen.add(shape)  # kernels are chosen, or compiled, for the first batch of each shape
        try:
            with self.heartbeat.patient(FOREVER) if self.config.trainer.compile else self.heartbeat.patient():
                return self.update(batch)
        except RuntimeError as problem:
            if "does not have a deterministic implementation" not in str(problem):
                raise
            cause = str(problem).partition(", but")[0]
            raise InputError(f"{cause}. To train without equal bits: trainer.deterministic=false") from None

    def _score(self, split: str, most: int | None = None) -> dict[str, float]:
        whole, scores = self.data.named[split], {}
        data = splits.Split(whole.source, whole.indices[:most])
        for prefix, task_module in {split: self.task_module, f"{split}_ema": self.ema}.items():
            if task_module:
                found = evaluation.score(task_module, data, self.config, self.device, self.ranks, self.heartbeat)
                scores.update({f"{prefix}/{key}": value for key, value in found.items()})
        return scores

    def _scores(self, last: bool) -> dict[str, float]:
        """Validation scores. The test split is scored at the end, or throughout if there is no other."""
        named = self.data.named
        scores = self._score("val") if "val" in named else {}
        if "test" in named and self.config.eval.test and (last or "val" not in named):
            scores.update(self._score("test"))
        return scores

    def _watch_plateau(self, done: int, values: dict[str, Any]) -> None:
        key, plateau = schedules.plateau_monitor(self.config), self.plateau
        if key.startswith("train/"):
            total = plateau["total"] + _require("scheduler.monitor", key, values)
            plateau.update(total=total, steps=plateau["steps"] + 1)
        if not self.plan.is_tick(done, self.config.scheduler["every_steps"]):
            return
        if key.startswith("train/"):
            measured = float(plateau["total"]) / plateau["steps"]
            plateau.update(total=torch.zeros_like(plateau["total"]), steps=0)
        else:
            measured = (values if key in values else self._score("val"))[key]
        for scheduler in self.schedulers:
            scheduler.step(measured)


def _require(setting: str, key: str, values: dict[str, Any]) -> Any:
    if key not in values:
        known = [name for name in values if not name.startswith("test")]
        raise InputError(f"{setting}={key} is not among the scores. Choose from: {', '.join(known)}.")
    return values[key]
