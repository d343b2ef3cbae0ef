"""This module wraps a model for DDP or the compiler, or shards it with FSDP."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from harness.runtime.ranks import Ranks
from harness.training.compiling import Compiled
from harness.training.tasks import TaskModule


def shard(task_module: TaskModule, device: torch.device, ranks: Ranks) -> None:
    """Shard a model in place with FSDP2. Each item of a Sequential or ModuleList is one unit, and the rest another."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    everywhere = _uses(task_module)
    for block in _blocks(task_module):
        inside = _uses(block)
        tied_outside = any(count != everywhere[parameter_id] for parameter_id, count in inside.items())
        if inside and not tied_outside:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(task_module, mesh=mesh, reshard_after_forward=True)


def _uses(module: nn.Module) -> Counter[int]:
    """Count under how many names each parameter appears in a module, by the parameter's id."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost items of Sequentials and ModuleLists that are not containers themselves."""
    for child in module.children():
        listed = isinstance(module, nn.Sequential | nn.ModuleList)
        if listed and not isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


def wrap(task_module: TaskModule, strategy: str, compiled: bool) -> Any:
    """Return what to call for a forward pass: the task module, inside DDP and the compiler if they are asked for."""
    forward = _replicate(task_module) if strategy == "ddp" else task_module
    return Compiled(forward) if compiled else forward


def _replicate(task_module: TaskModule) -> nn.Module:
    """Wrap the module in DDP, set up so that a resumed run sums its gradients in the same order."""
    ddp = nn.parallel.DistributedDataParallel
    # The step shares the buffers itself. The option that tells DDP so has been renamed.
    renamed = "forward_sync_buffers" in inspect.signature(ddp).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # Without find_unused_parameters, DDP regroups its buckets after the first step of each attempt. That
    # changes the order in which three or more ranks are summed, so a resumed run would have other bits.
    return ddp(task_module, find_unused_parameters=True, **options)
