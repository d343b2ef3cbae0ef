"""Spreading a model over the ranks."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from harness.checkpoint import shards
from harness.runtime.ranks import Ranks
from harness.training.tasks import TaskModule


def shard(task_module: TaskModule, device: torch.device, ranks: Ranks) -> None:
    """FSDP2, in place. Each item of a Sequential or ModuleList is gathered by itself; the rest together."""
    shards.require_support()
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    everywhere = _uses(task_module)
    for block in _blocks(task_module):
        inside = _uses(block)
        if inside and all(count == everywhere[one] for one, count in inside.items()):  # none is tied outside
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(task_module, mesh=mesh, reshard_after_forward=True)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        listed = isinstance(module, nn.Sequential | nn.ModuleList)
        if listed and not isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


def wrap(task_module: TaskModule, strategy: str, compiled: bool) -> Any:
    forward = _replicate(task_module) if strategy == "ddp" else task_module
    return torch.compile(forward, dynamic=False) if compiled else forward


def _replicate(task_module: TaskModule) -> nn.Module:
    ddp = nn.parallel.DistributedDataParallel
    # The step shares the buffers itself. The option that tells DDP so has been renamed.
    renamed = "forward_sync_buffers" in inspect.signature(ddp).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # Without find_unused_parameters, DDP regroups its buckets after the first step of each attempt. That
    # changes the order in which three or more ranks are summed, so a resumed run would have other bits.
    return ddp(task_module, find_unused_parameters=True, **options)
