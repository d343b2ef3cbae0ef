"""One update: precision, micro-batches, backward, clipping and the optimizers, around a task's loss."""

import contextlib
import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checkpoint import optimizers, shards
from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities
from harness.runtime.heartbeat import FOREVER, SLOW, Heartbeat
from harness.runtime.ranks import Ranks
from harness.training.denominators import Denominators
from harness.training.inputs.micro_batches import MicroBatches
from harness.training.tasks import MEAN_OVER, TaskModule

_NOTHING = contextlib.nullcontext()


@dataclass(frozen=True)
class StepOptions:
    """The part of the config that says how a step is computed."""

    device: torch.device
    precision: str
    seed: int
    strategy: str
    ipex: bool
    compiled: bool
    clip_norm: float | None
    ema_decay: float | None
    built_in: bool  # neither the model nor the task is the user's

    @staticmethod
    def of(config: Config, device: torch.device) -> "StepOptions":
        trainer, built_in = (
            config.trainer,
            not {"custom", "torchvision"} & {kind_of(config.model), kind_of(config.task)},
        )
        top = config.precision, config.seed, config.strategy, config.ipex
        return StepOptions(device, *top, trainer.compile, trainer.clip_norm, trainer.ema, built_in)


@dataclass
class Objective:
    name: str | None
    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.prefix = "train/" if self.name is None else f"train/{self.name}/"
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty  # L-BFGS

    def learning_rates(self) -> dict[str, float]:
        groups = self.optimizer.param_groups
        found = {f"{self.prefix}lr": float(groups[0]["lr"])}
        for number, group in enumerate(groups):
            if number or "name" in group:
                found[f"{self.prefix}{group.get('name', f'group{number}')}/lr"] = float(group["lr"])
        return found


class TrainStep:
    def __init__(
        self,
        forward: Any,
        task_module: TaskModule,
        objectives: list[Objective],
        options: StepOptions,
        ranks: Ranks,
        heartbeat: Heartbeat,
        scaler: torch.amp.GradScaler | None = None,
        ema: TaskModule | None = None,
    ) -> None:
        """`forward` is the task module, inside whatever DDP and the compiler have put around it."""
        self._forward, self._model, self._objectives, self._ema = forward, task_module.model, objectives, ema
        self._options, self._ranks, self._heartbeat, self._scaler = options, ranks, heartbeat, scaler
        self._autocast = capabilities.autocast(options.device, options.precision)
        self._modules = [one for one in (self._model, task_module.task) if isinstance(one, nn.Module)]
        self._parameters = [parameter for module in self._modules for parameter in module.parameters()]
        # A checkpoint holds one set of buffers, so no rank may train on others. The built-in models only write to
        # theirs while they train, and DDP saves those of rank 0.
        self._shares_buffers = ranks.size > 1 and not (options.built_in and options.strategy == "ddp")
        self._shapes: set[object] = set()
        if (scaler or ranks.size > 1) and any(one.needs_closure for one in objectives):
            raise InputError("This optimizer reruns the model, which needs one process and no fp16.")

    def __call__(self, batch: MicroBatches) -> dict[str, Any]:
        """Train on one batch, and return what to log."""
        if (shape := _shape(batch)) in self._shapes:
            return self._update(batch)
        self._shapes.add(shape)  # kernels are chosen, or compiled, for the first batch of each shape
        try:
            with self._heartbeat.patient(FOREVER if self._options.compiled else SLOW):
                return self._update(batch)
        except RuntimeError as problem:
            if "does not have a deterministic implementation" not in str(problem):
                raise
            cause = str(problem).partition(", but")[0]
            raise InputError(f"{cause}. To train without equal bits: trainer.deterministic=false") from None

    def _update(self, batch: MicroBatches) -> dict[str, Any]:
        logged: dict[str, Any] = {}
        for objective in self._objectives:
            lrs = objective.learning_rates()
            for key, value in self._train(objective, batch).items():
                logged[objective.prefix + key] = value
            logged.update(lrs)
        if self._scaler:
            self._scaler.update()
        if self._shares_buffers:
            self._ranks.broadcast(buffer for module in self._modules for buffer in module.buffers())
        if self._ema:
            average(self._ema.model, self._model, self._options.ema_decay or 0)
        if (first := self._objectives[0]).name is not None:
            total = sum(logged[f"{one.prefix}loss"] for one in self._objectives)
            logged = {"train/loss": total, "train/lr": logged[f"{first.prefix}lr"], **logged}
        return {
            key: float(one.item()) if isinstance(one, Tensor) and one.is_cpu else one for key, one in logged.items()
        }

    def _train(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        if objective.needs_closure:
            tries = []

            def closure() -> Any:
                tries.append(self._gradients(objective, batch))
                return tries[-1]["loss"]

            objective.optimizer.step(closure)
            return tries[0]
        values = self._gradients(objective, batch)
        if self._scaler:
            self._scaler.step(objective.optimizer)
        else:
            objective.optimizer.step()
        return values

    def _gradients(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        for parameter in self._parameters:  # all of them: another objective's loss reaches these too
            parameter.grad = None
        if self._options.ipex:
            objective.optimizer.zero_grad()
        means = self._accumulate(objective, batch)
        if limit := self._options.clip_norm:
            if self._scaler:
                self._scaler.unscale_(objective.optimizer)
            norm = nn.utils.clip_grad_norm_(optimizers.parameters(objective.optimizer), limit)
            means["grad_norm"] = shards.whole(norm)
        return means

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        """Leave the whole batch's gradients on the parameters."""
        means: dict[str, Tensor] = {}
        denominators = Denominators(self._ranks) if len(batch) > 1 or self._ranks.size > 1 else None
        for index, (inputs, weight, samples) in enumerate(batch, 1):
            with self._forward.no_sync() if index < len(batch) and self._options.strategy == "ddp" else _NOTHING:
                with self._autocast:
                    values = self._forward(inputs, objective.name)
                if (denominator := values.pop(MEAN_OVER, None)) is not None and denominators:
                    factor = denominators.factor(denominator, samples, weight)
                    values["loss"] = torch.where(factor > 0, values["loss"] * factor, 0)  # a mean over none is NaN
                share = weight * self._ranks.size  # DDP and FSDP take the mean over the ranks
                loss = values["loss"] if share == 1 else values["loss"] * share
                (self._scaler.scale(loss) if self._scaler else loss).backward()
            for key, value in values.items():
                part = value.detach().float().mean() * weight if weight != 1 or value.dim() else value.detach()
                part = part if part.is_cpu or key == "loss" else part.clone()  # it is read later, and may be a buffer
                means[key] = means[key] + part if key in means else part
        means = self._ranks.all_reduce(means)
        if denominators and (correction := denominators.correct(self._parameters)) is not None:
            means["loss"] = means["loss"] * correction
        return means


def _shape(batch: MicroBatches) -> object:
    first = batch[0][0]
    while isinstance(first, list | tuple | dict) and first:
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    return len(batch), first.shape[:1] if isinstance(first, Tensor) else batch[0][1]


@torch.no_grad()
def average(ema: nn.Module, model: nn.Module, decay: float) -> None:
    """Move the average towards the model's weights. Buffers are copied."""
    live = model.state_dict()  # under IPEX, only this has the plain shapes
    live = dict(model.named_parameters()) | live  # a hook may have renamed them
    names, averaged = zip(*ema.named_parameters(), strict=True)
    targets = [shards.local(live[name]) for name in names]
    torch_private.lerp_all([shards.local(one) for one in averaged], targets, 1 - decay)
    by_dtype, theirs = defaultdict(list), dict(ema.named_buffers())  # mixed dtypes are copied one tensor at a time
    for name, buffer in ((name, buffer) for name, buffer in model.named_buffers() if name in live):
        if name in theirs and theirs[name].shape == buffer.shape:
            by_dtype[buffer.dtype].append((theirs[name], live[name]))
        else:
            owner, _, last = name.rpartition(".")
            ema.get_submodule(owner).register_buffer(last, buffer.clone())
    for pairs in by_dtype.values():
        torch_private.copy_all([target for target, _ in pairs], [source for _, source in pairs])
