"""This module makes one update from a task's loss: autocast, micro-batches, backward, clipping and the optimizers."""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checkpoint import optimizers, shards
from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities, refusals
from harness.runtime.heartbeat import FOREVER, SLOW, Heartbeat
from harness.runtime.ranks import Ranks
from harness.training.denominators import Denominators
from harness.training.ema import Ema
from harness.training.inputs.micro_batches import MicroBatches
from harness.training.tasks import MEAN_OVER, TaskModule

_NO_CONTEXT = contextlib.nullcontext()


@dataclass(frozen=True)
class StepOptions:
    """This record holds the part of the config that says how a step is computed."""

    device: torch.device
    precision: str
    seed: int
    strategy: str
    ipex: bool
    compiled: bool
    clip_norm: float | None
    built_in: bool  # neither the model nor the task is the user's

    @staticmethod
    def of(config: Config, device: torch.device) -> "StepOptions":
        kinds = {kind_of(config.model), kind_of(config.task)}
        return StepOptions(
            device=device,
            precision=config.precision,
            seed=config.seed,
            strategy=config.strategy,
            ipex=config.ipex,
            compiled=config.trainer.compile,
            clip_norm=config.trainer.clip_norm,
            built_in=kinds.isdisjoint({"custom", "torchvision"}),
        )


@dataclass
class Objective:
    """An objective is one loss with the optimizer that minimises it. A task with only one leaves its name None."""

    name: str | None
    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.prefix = "train/" if self.name is None else f"train/{self.name}/"
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty  # L-BFGS

    def learning_rates(self) -> dict[str, float]:
        """Return the rates to log: the first group's as `lr`, and each further or named group's under its name."""
        groups = self.optimizer.param_groups
        rates = {f"{self.prefix}lr": float(groups[0]["lr"])}
        for number, group in enumerate(groups):
            if number or "name" in group:
                rates[f"{self.prefix}{group.get('name', f'group{number}')}/lr"] = float(group["lr"])
        return rates


class TrainStep:
    """Calling this object trains on one batch: each objective in turn gets its gradients and its optimizer step."""

    def __init__(
        self,
        forward: Any,
        task_module: TaskModule,
        objectives: list[Objective],
        options: StepOptions,
        ranks: Ranks,
        heartbeat: Heartbeat,
        scaler: torch.amp.GradScaler | None = None,
        ema: Ema | None = None,
    ) -> None:
        """`forward` is the task module, inside whatever DDP and the compiler have put around it."""
        self.scaler = scaler
        self._forward = forward
        self._task_module = task_module
        self._objectives = objectives
        self._options = options
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._ema = ema
        self._autocast = capabilities.autocast(options.device, options.precision)
        self._modules = [owner for owner in (task_module.model, task_module.task) if isinstance(owner, nn.Module)]
        self._parameters = [parameter for module in self._modules for parameter in module.parameters()]
        # A checkpoint holds one set of buffers, so no rank may train on others. The built-in models never read theirs
        # in training, so under DDP it is enough that rank 0's are saved.
        self._shares_buffers = ranks.size > 1 and not (options.built_in and options.strategy == "ddp")
        self._seen_shapes: set[object] = set()
        if (scaler or ranks.size > 1) and any(objective.needs_closure for objective in objectives):
            raise InputError("This optimizer reruns the model, which needs one process and no fp16.")

    def __call__(self, batch: MicroBatches) -> dict[str, Any]:
        """Train on one batch, and return what to log."""
        shape = _shape(batch)
        try:
            if shape in self._seen_shapes:
                return self._update(batch)
            # The first batch of each shape is slow without being a hang, since kernels are chosen or compiled for it.
            self._seen_shapes.add(shape)
            with self._heartbeat.extend_deadline(FOREVER if self._options.compiled else SLOW):
                return self._update(batch)
        except RuntimeError as problem:
            refusals.raise_for_trainer(self._uncompiled(problem, batch), self._task_module)
            raise

    def _uncompiled(self, problem: RuntimeError, batch: MicroBatches) -> RuntimeError:
        """Meet a refused operator again without the compiler, whose code does not show the layer that needs it."""
        if self._options.compiled and self._options.strategy != "fsdp" and refusals.is_refusal(problem):
            try:
                with self._autocast:
                    for objective in self._objectives:
                        self._task_module(batch[0].inputs, objective.name)
            except RuntimeError as again:
                return again if refusals.is_refusal(again) else problem
        return problem

    def _update(self, batch: MicroBatches) -> dict[str, Any]:
        """Train each objective, bring the scaler, the buffers and the EMA up to date, and return what to log."""
        logged: dict[str, Any] = {}
        for objective in self._objectives:
            lrs = objective.learning_rates()
            for key, value in self._train(objective, batch).items():
                logged[objective.prefix + key] = value
            logged.update(lrs)
        if self.scaler:
            self.scaler.update()
        if self._shares_buffers:
            self._ranks.broadcast(buffer for module in self._modules for buffer in module.buffers())
        if self._ema:
            self._ema.update()
        first = self._objectives[0]
        if first.name is not None:  # several objectives also get the usual keys: their total loss, and the first's rate
            total = sum(logged[f"{objective.prefix}loss"] for objective in self._objectives)
            logged = {"train/loss": total, "train/lr": logged[f"{first.prefix}lr"], **logged}
        for key, value in logged.items():
            if isinstance(value, Tensor) and value.is_cpu:  # reading any other would make the host wait for the device
                logged[key] = float(value.item())
        return logged

    def _train(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        """Compute one objective's gradients and step its optimizer. Return the values from before the step."""
        if objective.needs_closure:
            evaluations = []

            def closure() -> Any:
                evaluations.append(self._gradients(objective, batch))
                return evaluations[-1]["loss"]

            objective.optimizer.step(closure)
            return evaluations[0]
        values = self._gradients(objective, batch)
        if self.scaler:
            self.scaler.step(objective.optimizer)
        else:
            objective.optimizer.step()
        return values

    def _gradients(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        """Replace the gradients with this batch's, clip them, and return the task's values and the norm."""
        for parameter in self._parameters:  # all of them: another objective's loss reaches these too
            parameter.grad = None
        if self._options.ipex:
            objective.optimizer.zero_grad()
        means = self._accumulate(objective, batch)
        if limit := self._options.clip_norm:
            if self.scaler:
                self.scaler.unscale_(objective.optimizer)
            norm = nn.utils.clip_grad_norm_(optimizers.parameters(objective.optimizer), limit)
            means["grad_norm"] = shards.whole(norm)
        return means

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        """Run forward and backward on each micro-batch, and return the task's values as means over the global batch."""
        means: dict[str, Tensor] = {}
        is_split = len(batch) > 1 or self._ranks.size > 1
        denominators = Denominators(self._ranks) if is_split else None
        for number, (inputs, weight, samples) in enumerate(batch, 1):
            defer_sync = number < len(batch) and self._options.strategy == "ddp"
            with self._forward.no_sync() if defer_sync else _NO_CONTEXT:
                with self._autocast:
                    values = self._forward(inputs, objective.name)
                denominator = values.pop(MEAN_OVER, None)
                if denominator is not None and denominators:
                    factor = denominators.factor(denominator, samples, weight)
                    values["loss"] = torch.where(factor > 0, values["loss"] * factor, 0)  # a mean over none is NaN
                share = weight * self._ranks.size  # DDP and FSDP take the mean over the ranks
                loss = values["loss"] if share == 1 else values["loss"] * share
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            for key, value in values.items():
                part = value.detach()
                if weight != 1 or part.dim():
                    part = part.float().mean() * weight
                if not part.is_cpu and key != "loss":
                    part = part.clone()  # it is read later, and may be a buffer that has changed by then
                means[key] = means[key] + part if key in means else part
        means = self._ranks.all_reduce(means)
        correction = denominators.correct(self._parameters) if denominators else None
        if correction is not None:
            means["loss"] = means["loss"] * correction
        return means


def _shape(batch: MicroBatches) -> object:
    """Return a cheap key that tells a short batch from a full one: the number of micro-batches and the first's size."""
    first = batch[0].inputs
    while isinstance(first, list | tuple | dict) and first:
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    size = first.shape[:1] if isinstance(first, Tensor) else batch[0].weight
    return len(batch), size
