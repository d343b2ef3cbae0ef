"""Forward passes that train nothing, to find out early what would otherwise fail late."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from harness.data import order
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.seeding import Seeder
from harness.training import tasks
from harness.training.inputs.micro_batches import MicroBatching


@contextlib.contextmanager
def traceless(task_module: tasks.TaskModule) -> Iterator[None]:
    """Eval mode, after which all is as it was. Some layers change their buffers in any mode, a few their weights."""
    roots = [one for one in (task_module, task_module.task) if isinstance(one, nn.Module)]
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
                module.train()  # LoRA layers, for one, take their update out of the weight again
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for module, name, tensor, before in kept:
            setattr(module, name, tensor)
            if tensor.shape == before.shape:
                tensor.detach().copy_(before)
            else:
                tensor.data = before


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def _at_risk(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    named: list[Any] = list(module.named_buffers(recurse=False, remove_duplicate=False))
    if _has_own_train(module) or getattr(module, "max_norm", None):
        named += module.named_parameters(recurse=False)
    return ((name, one) for name, one in named if not nn.parameter.is_lazy(one) and 0 not in one.stride())


def try_out(task_module: tasks.TaskModule, split: Any, samples: int, seed: int, device: torch.device) -> None:
    Seeder(seed, "rehearsal", devices=devices.seeders([device])).reseed()
    with traceless(task_module):
        for objective in task_module.objectives:
            task_module(split.first(samples), objective)


def has_single_sample(batching: order.Batching, sharing: MicroBatching) -> bool:
    """Whether any rank's micro-batch will hold just one sample."""
    sizes = {min(batching.size, batching.samples), 0 if batching.drop_last else batching.samples % batching.size} - {0}
    shares = (sharing.cutter(rank)(slice(0, size)) for size in sizes for rank in range(sharing.ranks.size))
    return any(span.stop - span.start == 1 for share in shares for span, _ in share)


def require_room_for_batch_norm(task_module: tasks.TaskModule, split: Any, seed: int, device: torch.device) -> None:
    """BatchNorm can do with one sample only where that has several positions."""

    def look(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs[0].numel() == inputs[0].shape[1]:
            raise InputError(
                "BatchNorm would be given a single sample. Choose data.batch_size, trainer.micro_batches and the "
                "number of ranks so that no micro-batch has just one, or add data.drop_last=true."
            )

    layers = [one for one in task_module.modules() if isinstance(one, torch_private.BatchNorm) and one.training]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(look))
        if layers:
            try_out(task_module, split, 1, seed, device)
