"""Forward passes that train nothing, to find out early what would otherwise fail late."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from harness.data import order
from harness.runtime import devices, torch_private
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import tasks
from harness.training.splits import Split


@contextlib.contextmanager
def traceless(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which the modes and the buffers are as they were. Some layers update theirs in any mode."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not nn.parameter.is_lazy(buffer) and 0 not in buffer.stride()
    ]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer)
            buffer.detach().copy_(before.detach())


def try_out(task_module: tasks.TaskModule, split: Split, samples: int, seed: int, device: torch.device) -> None:
    Seeder(seed, "rehearsal", devices=devices.seeders([device])).reseed()
    with traceless(task_module):
        for objective in task_module.objectives:
            task_module(split.first(samples), objective)


def has_single_sample(batching: order.Batching, ranks: int, most: int) -> bool:
    """Whether any rank's micro-batch will hold just one sample."""
    sizes = {min(batching.size, batching.samples), 0 if batching.drop_last else batching.samples % batching.size} - {0}
    shares = (order.shares(slice(0, size), rank, ranks, most) for size in sizes for rank in range(ranks))
    return any(span.stop - span.start == 1 for share in shares for span, _ in share)


def require_room_for_batch_norm(task_module: tasks.TaskModule, split: Split, seed: int, device: torch.device) -> None:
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
