"""PyTorch's private names, each with the reason for using it. A test fails when one of them changes.

Two more are with the formats that they belong to: `checkpoint/foreign.py` and `checkpoint/shards.py`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

# The one walk over nested containers that knows the classes that libraries register, such as transformers' outputs.
tree_map, tree_map_only, tree_leaves = _pytree.tree_map, _pytree.tree_map_only, _pytree.tree_leaves

# One kernel for a whole list of tensors. PyTorch documents them, and its own optimizers and EMA rest on them.
lerp_all, copy_all = torch._foreach_lerp_, torch._foreach_copy_

# Its subclasses share no public base, and other libraries add their own.
BatchNorm = nn.modules.batchnorm._BatchNorm

# The attribute under which torch.compile keeps a module, which so turns up in its state's keys.
COMPILED = "_orig_mod"

# Schedulers mark their optimizer with this, to warn of being called in the wrong order. It is not state.
STEP_MARK = "_opt_called"


def has_xpu_build() -> bool:
    """The other backends have `is_built`."""
    return torch.xpu._is_compiled()


def broadcast_together(tensors: list[torch.Tensor]) -> None:
    """From rank 0, in one message for each dtype, as DDP does it. The public call takes one tensor."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 26, 0)  # type: ignore[arg-type]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values. The public calls demand coalescing first, which would change later sums."""
    return tensor._indices(), tensor._values()


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Its own that are left out of `state_dict`."""
    return {name: getattr(module, name) for name in module._non_persistent_buffers_set}


def import_lazy_parts() -> None:
    """Building an optimizer imports the first, and deterministic mode the second. Each takes a second or so."""
    import torch._dynamo
    import torch._inductor.config  # noqa: F401
