"""This module implements `trainer.virtual_ranks`: the update that K ranks would make, on any number of real ones.

A batch is cut into K parts, one for each virtual rank. A real rank computes its parts one after another.
"""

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

_COUNTED = "_counted"  # the key of a part's labels per sample, if its loss is a mean over labels


def require_fit(task_module: TaskModule) -> None:
    """Refuse a model or task for which the bits would depend on the number of real ranks.

    Each part must start from the same state, and only buffers can be put back for that.
    """
    task = task_module.task
    owners: dict[str, Any] = dict(task_module.model.named_modules(prefix="model"))
    if isinstance(task, nn.Module):
        owners |= dict(task.named_modules(prefix="task"))
    elif hasattr(task, "state_dict"):
        owners = {"the task": task, **owners}
    for name, owner in owners.items():
        if reason := _why_unfit(owner):
            raise InputError(f"trainer.virtual_ranks cannot keep the bits equal: {name} {reason}. Drop one of the two.")


def _why_unfit(owner: Any) -> str | None:
    """Return why a module, or a task that has state, cannot work with virtual ranks, or None if it can."""
    if isinstance(owner, nn.SyncBatchNorm):
        return "is a SyncBatchNorm, which needs all parts of a batch at once"
    if getattr(owner, "sparse", False) is True:
        return "has sparse gradients"
    if getattr(owner, "max_norm", None):
        return "changes its weights in the forward pass"
    if not isinstance(owner, nn.Module) or type(owner).get_extra_state is not nn.Module.get_extra_state:
        return "keeps state outside buffers"
    if any(parameter.is_complex() for parameter in owner.parameters(recurse=False)):
        return "has complex weights"
    return None


class VirtualStep(TrainStep):
    """This training step computes each virtual rank's gradients apart, and sums them in a fixed order.

    Each part has its own seed, and starts from the step's buffers. The next step gets the buffers that part 0 left.
    """

    def __init__(self, *arguments: Any, count: int, step: Callable[[], int]) -> None:
        super().__init__(*arguments)
        self._step = step
        self._sum = TreeSum(count, self._ranks)
        self._own_numbers = order.virtual_ranks_of(self._ranks.rank, self._ranks.size, count)
        self._owners = [owner for module in self._modules for owner in module.modules()]
        self._shares_buffers = False  # they are shared after each objective instead
        self._seeders = devices.seeders([self._options.device])

    def _reseed(self, *labels: object) -> None:
        Seeder(self._options.seed, "virtual rank", *labels, devices=self._seeders).reseed(self._step())

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        """Compute this rank's parts, and leave the sum over all virtual ranks as the parameters' gradients."""
        trained = [parameter for parameter in optimizers.parameters(objective.optimizer) if parameter.requires_grad]
        per_part = len(batch) // len(self._own_numbers)  # micro-batches
        used = [False] * len(trained)
        # These are the buffers before any part and after this rank's first. With one part, no copy is needed.
        before = after = _Buffers(self._owners) if len(self._own_numbers) > 1 else None
        for index, number in enumerate(self._own_numbers):
            if index and before:
                if index == 1:
                    after = _Buffers(self._owners)
                before.clear_step()
            self._reseed(objective.name, number)
            values = self._backward(objective, batch[index * per_part : (index + 1) * per_part])
            used = [so_far or parameter.grad is not None for so_far, parameter in zip(used, trained, strict=True)]
            self._sum.add(number, _packed(trained, list(values.values()), self._ranks.size))
            for parameter in self._parameters:
                parameter.grad = None
        if after:
            after.clear_step()
        if not self._options.built_in:  # the built-in models never read their buffers in training
            self._ranks.broadcast(buffer for module in self._modules for buffer in module.buffers())
        self._reseed(objective.name)  # an optimizer may draw too
        return _unpacked(self._sum.total(), trained, used, list(values))

    def _backward(self, objective: Objective, part: MicroBatches) -> dict[str, Tensor]:
        """Run forward and backward on one part's micro-batches, and return its weighted share of each value."""
        sums: dict[str, Tensor] = {}
        for inputs, weight, samples in part:
            with self._autocast:
                values = self._forward(inputs, objective.name)
            denominator = values.pop(MEAN_OVER, None)
            if denominator is not None:
                factor = values[_COUNTED] = denominator.detach().float().reshape(()) / samples
                values["loss"] = torch.where(factor > 0, values["loss"] * factor, 0)  # a mean over none is NaN
            loss = values["loss"] * weight
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            for key, value in values.items():
                share = value.detach().float().mean() * weight
                sums[key] = sums[key] + share if key in sums else share
        return sums


class _Buffers:
    """This class takes a snapshot of modules' buffers, which can undo both changes in place and replacements."""

    def __init__(self, owners: Sequence[nn.Module]) -> None:
        self._tables = [(table, dict(table)) for table in map(torch_private.buffer_table, owners)]
        live = (buffer for _, table in self._tables for buffer in table.values() if buffer is not None)
        self._copies = [(buffer, buffer.clone()) for buffer in live if 0 not in buffer.stride()]

    def clear_step(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for buffer, copy in self._copies:
            buffer.detach().resize_as_(copy).copy_(copy)


def _views(vector: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Cut the start of a vector into one view for each parameter, with that parameter's shape and memory format."""
    views = []
    start = 0
    for parameter in parameters:
        end = start + parameter.numel()
        if parameter.is_contiguous():
            views.append(vector[start:end].view(parameter.shape))
        else:
            strides = torch.empty_like(parameter, device="meta").stride()
            views.append(vector[start:end].as_strided(parameter.shape, strides))
        start = end
    return views


def _packed(parameters: Sequence[Tensor], values: list[Tensor], ranks: int) -> Tensor:
    """Pack the gradients, a flag for each that exists, and the values to log, into a vector that `ranks` divides."""
    size = sum(parameter.numel() for parameter in parameters)
    has_gradient = [parameter.grad is not None for parameter in parameters]
    dtype = functools.reduce(torch.promote_types, {parameter.dtype for parameter in parameters}, torch.float32)
    length = size + len(parameters) + len(values)
    vector = values[0].new_empty(length + -length % ranks, dtype=dtype)
    vector[size:] = 1
    vector[size + len(parameters) : length] = torch.stack(values)
    views = _views(vector, parameters)
    for index, view in enumerate(views):
        if not has_gradient[index]:
            view.zero_()
            vector[size + index] = 0
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        torch_private.copy_all(list(itertools.compress(views, has_gradient)), gradients)
    return vector


def _unpacked(total: Tensor, parameters: Sequence[Tensor], used: list[bool], keys: list[str]) -> dict[str, Tensor]:
    """Give the parameters their gradients from the sum of the packed vectors, and return the values to log."""
    size = sum(parameter.numel() for parameter in parameters)
    values = dict(zip(keys, total[size + len(parameters) :].clone(), strict=False))
    counted = values.pop(_COUNTED, None)
    if counted is not None:
        counted = torch.where(counted > 0, counted, 1)
        total[:size].div_(counted)
        values["loss"] = values["loss"] / counted
    if not all(used):  # another rank may have used them. Reading the flags makes the host wait for the device
        used = (total[size : size + len(parameters)] > 0).tolist()
    for parameter, gradient, is_used in zip(parameters, _views(total, parameters), used, strict=True):
        parameter.grad = gradient.to(parameter.dtype) if is_used else None
    return values
