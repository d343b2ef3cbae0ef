"""`trainer.virtual_ranks`: the update that K ranks would make, on any number of real ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import optimizers
from harness.data import order
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.seeding import Seeder
from harness.training.inputs.micro_batches import MicroBatches
from harness.training.parallel.tree_sum import TreeSum
from harness.training.step import Objective, TrainStep
from harness.training.tasks import MEAN_OVER, TaskModule

_COUNTED = "_counted"  # among a part's values: its weight, by what its loss is a mean over


def require_fit(task_module: TaskModule) -> None:
    """Each part must start from the same state, and only buffers can be put back for that."""
    task = task_module.task
    reasons = {"the task": "keeps state outside buffers"} if hasattr(task, "state_dict") else {}
    modules = dict(task_module.model.named_modules(prefix="model"))
    if isinstance(task, nn.Module):
        reasons, modules = {}, modules | dict(task.named_modules(prefix="task"))
    for name, module in modules.items():
        if isinstance(module, nn.SyncBatchNorm):
            reasons[name] = "is a SyncBatchNorm, which needs all parts of a batch at once"
        elif getattr(module, "sparse", False) is True:
            reasons[name] = "has sparse gradients"
        elif getattr(module, "max_norm", None):
            reasons[name] = "changes its weights in the forward pass"
        elif type(module).get_extra_state is not nn.Module.get_extra_state:
            reasons[name] = "keeps state outside buffers"
        elif any(one.is_complex() for one in module.parameters(recurse=False)):
            reasons[name] = "has complex weights"
    for name, reason in reasons.items():
        raise InputError(f"trainer.virtual_ranks cannot keep the bits equal: {name} {reason}. Drop one of the two.")


class VirtualStep(TrainStep):
    """Each part has its own seed, and starts from the step's buffers. The buffers that go on are those of part 0."""

    def __init__(self, *arguments: Any, count: int, step: Callable[[], int]) -> None:
        super().__init__(*arguments)
        self._count, self._step, self._sum = count, step, TreeSum(count, self._ranks)
        self._mine = order.virtual_ranks_of(self._ranks.rank, self._ranks.size, count)
        self._owners = [owner for module in self._modules for owner in module.modules()]
        self._shares_buffers = False  # they are shared after each objective instead
        self._seeders = devices.seeders([self._options.device])

    def _reseed(self, *labels: object) -> None:
        Seeder(self._options.seed, "virtual rank", *labels, devices=self._seeders).reseed(self._step())

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        trained = [one for one in optimizers.parameters(objective.optimizer) if one.requires_grad]
        each, used = len(batch) // len(self._mine), [False] * len(trained)
        before = after = _Buffers(self._owners) if len(self._mine) > 1 else None
        for index, number in enumerate(self._mine):
            if index and before:
                after = _Buffers(self._owners) if index == 1 else after
                before.put_back()
            self._reseed(objective.name, number)
            values = self._backward(objective, batch[index * each : (index + 1) * each])
            used = [so_far or one.grad is not None for so_far, one in zip(used, trained, strict=True)]
            self._sum.add(number, _packed(trained, list(values.values()), self._ranks.size))
            for parameter in self._parameters:
                parameter.grad = None
        if after:
            after.put_back()
        if not self._options.built_in:  # the built-in models only write to theirs
            self._ranks.broadcast(buffer for module in self._modules for buffer in module.buffers())
        self._reseed(objective.name)  # an optimizer may draw too
        return _unpacked(self._sum.total(), trained, used, list(values))

    def _backward(self, objective: Objective, part: MicroBatches) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for inputs, weight, samples in part:
            with self._autocast:
                values = self._forward(inputs, objective.name)
            if (denominator := values.pop(MEAN_OVER, None)) is not None:
                factor = values[_COUNTED] = denominator.detach().float().reshape(()) / samples
                values["loss"] = torch.where(factor > 0, values["loss"] * factor, 0)  # a mean over none is NaN
            loss = values["loss"] * weight
            (self._scaler.scale(loss) if self._scaler else loss).backward()
            for key, value in values.items():
                share = value.detach().float().mean() * weight
                sums[key] = sums[key] + share if key in sums else share
        return sums


class _Buffers:
    """As they are now, although a module may change them in place or replace them."""

    def __init__(self, owners: Sequence[nn.Module]) -> None:
        self._tables = [(table, dict(table)) for table in map(torch_private.buffer_table, owners)]
        live = (one for _, table in self._tables for one in table.values() if one is not None)
        self._copies = [(one, one.clone()) for one in live if 0 not in one.stride()]

    def put_back(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for buffer, copy in self._copies:
            buffer.detach().resize_as_(copy).copy_(copy)


def _views(vector: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """In each parameter's own memory format."""
    starts = itertools.accumulate((one.numel() for one in parameters), initial=0)
    return [
        vector[start : start + one.numel()].as_strided(one.shape, torch.empty_like(one, device="meta").stride())
        if not one.is_contiguous()
        else vector[start : start + one.numel()].view(one.shape)
        for one, start in zip(parameters, starts, strict=False)
    ]


def _packed(parameters: Sequence[Tensor], values: list[Tensor], ranks: int) -> Tensor:
    """The gradients, whether each is there, and the values to log, as one vector that divides among the ranks."""
    size, there = sum(one.numel() for one in parameters), [one.grad is not None for one in parameters]
    dtype = functools.reduce(torch.promote_types, {one.dtype for one in parameters}, torch.float32)
    length = size + len(parameters) + len(values)
    vector = values[0].new_empty(length + -length % ranks, dtype=dtype)
    vector[size:] = 1
    vector[size + len(parameters) : length] = torch.stack(values)
    views = _views(vector, parameters)
    for index in (index for index in range(len(parameters)) if not there[index]):
        views[index].zero_()
        vector[size + index] = 0
    if gradients := [one.grad for one in parameters if one.grad is not None]:
        torch_private.copy_all(list(itertools.compress(views, there)), gradients)
    return vector


def _unpacked(total: Tensor, parameters: Sequence[Tensor], used: list[bool], keys: list[str]) -> dict[str, Tensor]:
    """Give the parameters their gradients, and return the values to log."""
    size = sum(one.numel() for one in parameters)
    values = dict(zip(keys, total[size + len(parameters) :].clone(), strict=False))
    if (counted := values.pop(_COUNTED, None)) is not None:
        total[:size].div_(counted := torch.where(counted > 0, counted, 1))
        values["loss"] = values["loss"] / counted
    if not all(used):  # only then need the host wait for the device
        used = (total[size : size + len(parameters)] > 0).tolist()
    for parameter, gradient, is_used in zip(parameters, _views(total, parameters), used, strict=True):
        parameter.grad = gradient.to(parameter.dtype) if is_used else None
    return values
