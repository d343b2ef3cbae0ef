"""This module runs forward passes that train nothing, to find out early what would otherwise fail late."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from harness.data import order
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices, refusals
from harness.runtime.seeding import Seeder
from harness.training import tasks
from harness.training.inputs.micro_batches import MicroBatching


@contextlib.contextmanager
def traceless(task_module: tasks.TaskModule) -> Iterator[None]:
    """Put the model and task in eval mode without gradients, and afterwards undo whatever that changed in them.

    Some layers change their buffers in any mode, and a few change their weights.
    """
    roots = [root for root in (task_module, task_module.task) if isinstance(root, nn.Module)]
    modules = [module for root in roots for module in root.modules()]
    modes = [module.training for module in modules]
    kept = [(module, name, tensor, tensor.detach().clone()) for module in modules for name, tensor in _at_risk(module)]
    try:
        with torch.no_grad():
            for root in roots:
                root.eval()
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            if mode and _has_own_train(module):
                module.train()  # LoRA layers, for example, take their update out of the weight again
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for module, name, tensor, before in kept:
            setattr(module, name, tensor)
            if tensor.shape == before.shape:
                tensor.detach().copy_(before)
            else:
                tensor.data = before


def _has_own_train(module: nn.Module) -> bool:
    """Return whether the module's class overrides `train`, and so may do more than flip a flag in `eval()`."""
    return type(module).train is not nn.Module.train


def _at_risk(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Return the module's own named tensors that `eval()` or a forward pass might change."""
    named: list[Any] = list(module.named_buffers(recurse=False, remove_duplicate=False))
    if _has_own_train(module) or getattr(module, "max_norm", None):
        named += module.named_parameters(recurse=False)
    # A lazy tensor has no values yet, and an expanded one (stride 0) cannot be written to.
    return ((name, tensor) for name, tensor in named if not nn.parameter.is_lazy(tensor) and 0 not in tensor.stride())


def try_out(task_module: tasks.TaskModule, split: Any, samples: int, seed: int, device: torch.device) -> None:
    """Compute each objective's loss on the split's first samples, and leave the model as it was."""
    Seeder(seed, "rehearsal", devices=devices.seeders([device])).reseed()
    with traceless(task_module):
        for objective in task_module.objectives:
            try:
                task_module(split.first(samples), objective)
            except RuntimeError as problem:
                refusals.raise_for_trainer(problem, task_module)
                raise


def has_single_sample(batching: order.Batching, micro_batching: MicroBatching) -> bool:
    """Return whether any rank will get a micro-batch of just one sample, from a full batch or from an epoch's last."""
    sizes = {min(batching.size, batching.samples)}
    if not batching.drop_last:
        sizes.add(batching.samples % batching.size)
    for size in sizes - {0}:
        for rank in range(micro_batching.ranks.size):
            shares = micro_batching.cutter(rank)(slice(0, size))
            if any(span.stop - span.start == 1 for span, _ in shares):
                return True
    return False


def require_room_for_batch_norm(task_module: tasks.TaskModule, split: Any, seed: int, device: torch.device) -> None:
    """Raise an error if a single sample would leave a BatchNorm layer with only one value for each channel."""

    def check_input(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs[0].numel() == inputs[0].shape[1]:
            raise InputError(
                "BatchNorm would be given a single sample. Choose data.batch_size, trainer.micro_batches and the "
                "number of ranks so that no micro-batch has just one, or add data.drop_last=true."
            )

    layers = [layer for layer in task_module.modules() if isinstance(layer, torch_private.BatchNorm) and layer.training]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(check_input))
        if layers:
            try_out(task_module, split, 1, seed, device)
