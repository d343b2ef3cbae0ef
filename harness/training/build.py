"""This module is the one place that builds objects from a config: for training, a memory trial, `eval` and `predict`.

`Parts.for_training` has the order that makes a restore exact: each object is built only after the objects that it
rests on have been restored.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.checkpoint.reader import EVAL_WEIGHTS
from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.runtime import console
from harness.runtime.hardware import ipex
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build_model, build_optimizer, dry_run, ema
from harness.training.evaluating.eval_weights import EvalWeights, has_modes
from harness.training.evaluating.evaluation import Evaluator
from harness.training.evaluating.metric_objects import MetricObjects
from harness.training.inputs import datasets
from harness.training.inputs.description import Description, Inherited
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.inputs.splits import Splits
from harness.training.parallel import strategies
from harness.training.schedules import Plan, Schedules
from harness.training.step import Objective, StepOptions, TrainStep
from harness.training.tasks import Task, TaskModule


class Restorer:
    """A restorer is given each stateful object as soon as it is built, and loads any saved state into it.

    This base class has no saved state and keeps nothing, which suits training outside a run.
    """

    resumed = False  # whether the objects get their state from the run's own checkpoint

    def restore(self, name: str, value: Any) -> None:
        """Load the state that is saved under that name, if any, and keep the object for later checkpoints."""

    def replace(self, name: str, value: Any) -> None:
        """Keep another object in the place of one that was restored."""

    def predates(self, name: str) -> bool:
        """Return whether the run is resumed from a checkpoint that lacks that name, as an older release's may."""
        return False

    def scheduler_lag(self) -> int:
        """Return how many steps a new scheduler has to be advanced, to reach the step at which a fork starts."""
        return 0


@dataclass(frozen=True)
class Training:
    """This record holds what a training loop calls at each step."""

    train_step: TrainStep
    schedules: Schedules
    evaluator: Evaluator
    eval_weights: EvalWeights | None


def parts(
    config: Config,
    device: torch.device,
    ranks: Ranks | None = None,
    heartbeat: Heartbeat | None = None,
    data_version: int | None = None,
    inherited: Inherited | None = None,
) -> "Parts":
    """Return the config's objects on a device. By default they are for one process that nothing supervises."""
    version = config.run.data_version if data_version is None else data_version
    return Parts(config, device, ranks or Ranks(), heartbeat or Heartbeat(), version, inherited)


@dataclass
class Parts:
    """This class builds each of a config's objects when it is first used, so `predict`, for one, loads no data."""

    config: Config
    device: torch.device
    ranks: Ranks
    heartbeat: Heartbeat
    data_version: int
    inherited: Inherited | None = None  # the columns, classes and preprocessing of the model that is to be loaded

    @cached_property
    def data(self) -> Splits:
        return datasets.load(self.config, self.device, self.data_version, self.inherited)

    @cached_property
    def description(self) -> Description:
        return self.data.describe(sized=kind_of(self.config.model) != "custom")

    @cached_property
    def task(self) -> Task:
        return build_model.task(self.config, self.data)

    @cached_property
    def task_module(self) -> TaskModule:
        """Return the model, bound to its task, on the device and with its initial weights."""
        return self._new_task_module()

    @cached_property
    def micro_batching(self) -> MicroBatching:
        return MicroBatching.of(self.config, self.ranks)

    @cached_property
    def step_options(self) -> StepOptions:
        return StepOptions.of(self.config, self.device)

    @cached_property
    def metric_objects(self) -> MetricObjects:
        return MetricObjects(self.config.eval.metrics or {}, self.data.root, self.device, self.ranks)

    def bare_model(self, description: Description) -> nn.Module:
        """Build the model alone, without data or task, for a caller that will load trained weights into it."""
        config = self.config
        return build_model.model(config.model, description, config.data["root"], config.seed, self.device, False)

    def evaluator(
        self, models: Mapping[str, TaskModule], plan: Plan | None = None, eval_weights: EvalWeights | None = None
    ) -> Evaluator:
        """Build an evaluator for the models, each under the suffix that its metrics get, such as "_ema"."""
        return Evaluator(
            models,
            self.data,
            self.config.eval,
            self.micro_batching,
            self.step_options,
            self.heartbeat,
            self.metric_objects,
            plan,
            eval_weights,
        )

    def for_training(
        self,
        plan: Plan,
        restorer: Restorer,
        next_step: Callable[[], int],
        is_probed: Callable[[], bool] = lambda: False,
    ) -> Training:
        """Build all that training needs beyond the model, and restore each object before the next is built.

        `next_step` returns the number of the step in progress, from which virtual ranks take their seeds.
        `is_probed` returns whether hooks are watching that step for a NaN, which a CUDA graph would not call.
        """
        config = self.config
        self._initialise(self.task_module.model, restorer)
        restorer.restore("model", self.task_module.model)
        if config.trainer.activation_checkpointing:
            from harness.training.parallel import recompute

            recompute.apply(self.task_module.model, config.trainer.activation_checkpointing)
        average = self._ema(restorer)
        if hasattr(self.task, "state_dict"):
            restorer.restore("task", self.task)
        schedules = Schedules(config.scheduler, plan, self.data.root, self.device, self.metric_objects.modes())
        objectives = [
            Objective(name, self._optimizer(name, module, schedules, restorer))
            for name, module in self.task_module.objectives.items()
        ]
        eval_weights = self._eval_weights(objectives, restorer)
        if kind_of(config.scheduler) == "plateau":
            restorer.restore("plateau", schedules.plateau)
        scaler = None
        if config.precision == "fp16":
            scaler = torch.amp.GradScaler(self.device.type)
            restorer.restore("scaler", scaler)

        # Only the user's own data or task can have a loss that is a mean over something other than the samples.
        may_count_labels = self.data.kind == "custom" or kind_of(config.task) == "custom"
        self.task_module.counts_labels = may_count_labels and self.micro_batching.largest < plan.batching.size
        train_step = self._train_step(objectives, scaler, average, next_step, is_probed)
        models = {"": self.task_module}
        if average:
            models["_ema"] = average.averaged
        if dry_run.has_single_sample(plan.batching, self.micro_batching):
            dry_run.require_room_for_batch_norm(self.task_module, self.data.train, config.seed, self.device)
        return Training(train_step, schedules, self.evaluator(models, plan, eval_weights), eval_weights)

    def _new_task_module(self) -> TaskModule:
        task_module = build_model.task_module(self.config, self.task, self.data, self.description)
        if self.config.strategy == "fsdp":
            strategies.shard(task_module, self.device, self.ranks)
            if self.config.trainer.meta_init:
                from harness.training.parallel import meta_init

                meta_init.allocate(task_module.model, self.device)
        return task_module

    def _initialise(self, model: nn.Module, restorer: Restorer) -> None:
        """Make the first weights of a model that was built without any, unless the run is resumed."""
        if self.config.trainer.meta_init and not restorer.resumed:
            with self.heartbeat.extend_deadline():
                build_model.initialise(model, self.config, self.data, self.description, self.ranks)

    def _ema(self, restorer: Restorer) -> ema.Ema | None:
        """Build and restore the moving average of the weights, if the config asks for one."""
        decay = self.config.trainer.ema
        if not decay:
            return None
        averaged = self._new_task_module()
        self._initialise(averaged.model, restorer)
        restorer.restore("ema", averaged.model.requires_grad_(False))
        in_fp32 = ema.fp32_averages(averaged.model, self.task_module.model)
        if in_fp32 is not None and restorer.predates(ema.FP32_ENTRY):
            console.warn(
                "This run began with its EMA in bf16 or fp16, where small updates round to nothing. It stays so, to "
                "keep the run's bits. A fork of it (fork=RUN) keeps the average in fp32."
            )
            in_fp32 = None
        if in_fp32 is not None:
            restorer.restore(ema.FP32_ENTRY, in_fp32)
        return ema.Ema(averaged, self.task_module.model, decay, in_fp32)

    def _optimizer(self, name: str | None, module: nn.Module, schedules: Schedules, restorer: Restorer) -> Optimizer:
        """Build and restore one objective's optimizer, and then its scheduler, which is added to `schedules`."""
        config = self.config
        suffix = "" if name is None else f"_{name}"
        optimizer = build_optimizer.optimizer(config.optimizer, module, self.data.root, self.step_options)
        restorer.restore(f"optimizer{suffix}", optimizer)
        if not restorer.resumed:
            build_optimizer.start_momentum(optimizer)
        if config.ipex:  # IPEX may copy the optimizer, so the scheduler comes after it
            optimizer = ipex.optimize(module, optimizer, config.precision)
            restorer.replace(f"optimizer{suffix}", optimizer)
        if scheduler := schedules.add(optimizer):
            restorer.restore(f"scheduler{suffix}", scheduler)
            schedules.catch_up(scheduler, restorer.scheduler_lag())
        return optimizer

    def _eval_weights(self, objectives: list[Objective], restorer: Restorer) -> EvalWeights | None:
        """Build the switch for optimizers that evaluate on other weights than they train on, if there are any."""
        switching = [objective.optimizer for objective in objectives if has_modes(objective.optimizer)]
        if not switching:
            return None
        eval_weights = EvalWeights(self.task_module.model, switching)
        eval_weights.train()
        if not restorer.predates(EVAL_WEIGHTS):
            restorer.restore(EVAL_WEIGHTS, eval_weights)
        return eval_weights

    def _train_step(
        self,
        objectives: list[Objective],
        scaler: torch.amp.GradScaler | None,
        average: ema.Ema | None,
        next_step: Callable[[], int],
        is_probed: Callable[[], bool],
    ) -> TrainStep:
        """Wrap the restored model for DDP and the compiler, and build the step around it."""
        options = self.step_options
        virtual = self.config.trainer.virtual_ranks
        # Virtual ranks sum the gradients themselves, in a fixed order, so they need no DDP.
        forward = strategies.wrap(self.task_module, "single" if virtual else options.strategy, options.compiled)
        arguments = forward, self.task_module, objectives, options, self.ranks, self.heartbeat, scaler, average
        if self.config.trainer.cuda_graph:
            from harness.training.graphs.graphed_step import GraphedStep

            return GraphedStep(*arguments, is_probed=is_probed)
        if not virtual:
            return TrainStep(*arguments)
        from harness.training.parallel import virtual_ranks

        virtual_ranks.require_fit(self.task_module)
        self.ranks.broadcast(parameter.detach() for parameter in self.task_module.parameters())
        return virtual_ranks.VirtualStep(*arguments, count=virtual, step=next_step)
