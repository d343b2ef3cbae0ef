"""PyTorch's private names, each with the reason for using it. A test fails when one of them changes.

Two more are with the formats that they belong to: `checkpoint/foreign/formats.py` and `checkpoint/shards.py`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

# The one walk over nested containers that knows the classes that libraries register, such as transformers' outputs.
tree_map, tree_map_only, tree_leaves = _pytree.tree_map, _pytree.tree_map_only, _pytree.tree_leaves

# One kernel for a whole list of tensors. PyTorch documents them, and its own optimizers and EMA rest on them.
lerp_all, copy_all, multiply_all = torch._foreach_lerp_, torch._foreach_copy_, torch._foreach_mul_

# Its subclasses share no public base, and other libraries add their own.
BatchNorm = nn.modules.batchnorm._BatchNorm

# The attribute under which torch.compile keeps a module, which so turns up in its state's keys.
COMPILED = "_orig_mod"

# Schedulers mark their optimizer with this, to warn of being called in the wrong order. It is not state.
STEP_MARK = "_opt_called"


def has_xpu_build() -> bool:
    """The other backends have `is_built`."""
    return torch.xpu._is_compiled()


def cpu_has_bf16() -> bool:
    """`get_cpu_capability` says AVX512 with or without these instructions."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def broadcast_together(tensors: list[torch.Tensor]) -> None:
    """From rank 0, in one message for each dtype, as DDP does it. The public call takes one tensor."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 26, 0)  # type: ignore[arg-type]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values. The public calls demand coalescing first, which would change later sums."""
    return tensor._indices(), tensor._values()


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Its own that are left out of `state_dict`."""
    return {name: getattr(module, name) for name in sorted(module._non_persistent_buffers_set)}


def is_buffer(module: nn.Module, name: str) -> bool:
    """`named_buffers` leaves out one that is still None."""
    return name in module._buffers


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The live dict of its own buffers. Nothing public can take one away again without knowing its name."""
    return module._buffers


def loads_plainly(module: nn.Module) -> bool:
    """Whether loading a state dict does no more for this module than copy into its tensors."""
    hooks = module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    methods = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
    usual = isinstance(module, BatchNorm) and type(module).__module__ == BatchNorm.__module__
    return not any(hooks) and (usual or all(getattr(type(module), one) is getattr(nn.Module, one) for one in methods))


def cross_entropy_denominator(loss: torch.Tensor) -> torch.Tensor | None:
    """What the loss is a mean over, if it is a cross-entropy's: the number of labels, or the sum of their weights."""
    node: Any = loss.grad_fn
    if type(node).__name__ == "AddBackward0":  # label smoothing adds a second mean over the same
        plain, smooth = (branch and next(iter(branch.next_functions), [None])[0] for branch, _ in node.next_functions)
        node = plain if type(smooth).__name__ == "DivBackward0" else None
    is_mean = type(node).__name__.startswith("NllLoss") and node._saved_reduction == 1
    return node._saved_total_weight if is_mean else None


def hide_worker() -> None:
    """Make `get_worker_info` say that this is no worker. Streams shard and seed themselves by it."""
    torch.utils.data._utils.worker._worker_info = None


def import_lazy_parts() -> None:
    """Building an optimizer imports the first, and deterministic mode the second. Each takes a second or so."""
    import torch._dynamo
    import torch._inductor.config  # noqa: F401
