"""Keep PyTorch's private names in one place, each with the reason for using it. A test fails when one changes.

Others are with the formats that they belong to, in `checkpoint/foreign/formats.py`.
"""

import datetime
import functools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

# The one walk over nested containers that knows the classes that libraries register, such as transformers' outputs.
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
tree_structure = _pytree.tree_structure

# One kernel for a whole list of tensors. PyTorch documents them, and its own optimizers and EMA rest on them.
lerp_all = torch._foreach_lerp_
copy_all = torch._foreach_copy_
multiply_all = torch._foreach_mul_

# The batch normalization classes share no public base, and other libraries add their own.
BatchNorm = nn.modules.batchnorm._BatchNorm

# The attribute under which torch.compile keeps a module, and which therefore turns up in its state's keys.
COMPILED = "_orig_mod"

# Attention and transformer modules have their `reset_parameters` under this name alone.
RESET = "_reset_parameters"

# Schedulers mark their optimizer with this, to warn of being called in the wrong order. It is not state.
STEP_MARK = "_opt_called"


def has_xpu_build() -> bool:
    """Return whether PyTorch was built with XPU support. Only the other backends have a public `is_built`."""
    return torch.xpu._is_compiled()


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. The public `get_cpu_capability` says AVX512 either way."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def broadcast_together(tensors: list[torch.Tensor]) -> None:
    """Broadcast tensors from rank 0 in one message for each dtype, as DDP does. The public call takes one tensor."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 26, 0)  # type: ignore[arg-type]


def default_group_timeout() -> datetime.timedelta | None:
    """Return the time-out that `init_process_group` was given, if its backend tells. New groups do not inherit it."""
    group: Any = dist.group.WORLD
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


def count_changes(tensors: Iterable[torch.Tensor]) -> int:
    """Return how often the tensors were written to in place, in all. Nothing public shows a write as cheaply."""
    return sum(tensor._version for tensor in tensors)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse tensor's indices and values. The public calls need it coalesced, which changes later sums."""
    return tensor._indices(), tensor._values()


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers that are not persistent, and that `state_dict` therefore leaves out."""
    return {name: getattr(module, name) for name in sorted(module._non_persistent_buffers_set)}


def is_buffer(module: nn.Module, name: str) -> bool:
    """Return whether the module has a buffer of this name. `named_buffers` leaves out one that is still None."""
    return name in module._buffers


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's own buffers. Nothing public removes a buffer without knowing its name."""
    return module._buffers


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after a module's own forward pass. Nothing public lists them."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def loads_plainly(module: nn.Module) -> bool:
    """Return whether loading a state dict does no more for this module than copy into its tensors."""
    if module._state_dict_hooks or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return False
    if isinstance(module, BatchNorm) and type(module).__module__ == BatchNorm.__module__:
        return True  # its own loading only upgrades very old checkpoints
    methods = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
    return all(getattr(type(module), method) is getattr(nn.Module, method) for method in methods)


def cross_entropy_denominator(loss: torch.Tensor) -> torch.Tensor | None:
    """Return what a mean cross-entropy was divided by: the number of labels, or the sum of their weights.

    It is read from the autograd graph. Any other loss gives None.
    """
    node: Any = loss.grad_fn
    if type(node).__name__ == "AddBackward0":  # label smoothing adds a second mean over the same labels
        plain, smooth = (_first_input(branch) for branch, _ in node.next_functions)
        node = plain if type(smooth).__name__ == "DivBackward0" else None
    is_mean = type(node).__name__.startswith("NllLoss") and node._saved_reduction == 1
    return node._saved_total_weight if is_mean else None


def _first_input(node: Any) -> Any:
    """Return the autograd node that produced a node's first input, if there is one."""
    return node.next_functions[0][0] if node and node.next_functions else None


def intercept_kernels(handlers: Mapping[str, Callable[..., Any]]) -> object:
    """Have `handler(kernel, *arguments)` called in place of each named ATen operator's kernel, while the result lives.

    To replace a device's kernel is public, but then nothing in torch 2.8 can call the original. So the handlers sit at
    the last dispatch key above the devices' own, which these operators otherwise skip.
    """
    devices_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def call(handler: Callable[..., Any], operator: Any, keys: Any, *arguments: Any) -> Any:
        return handler(functools.partial(operator.redispatch, keys & devices_keys), *arguments)

    library = torch.library.Library("aten", "IMPL")
    for name, handler in handlers.items():
        base, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        library.impl(operator, functools.partial(call, handler, operator), "BackendSelect", with_keyset=True)
    return library


def hide_worker() -> None:
    """Make `get_worker_info` say that this is no worker. Streams shard and seed themselves by it."""
    torch.utils.data._utils.worker._worker_info = None


def set_recompile_limit(limit: int) -> None:
    """Let Dynamo compile one function so many times before it runs it eagerly. Torch 2.8 has no public name for it."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = limit
    torch._dynamo.config.accumulated_recompile_limit = limit


def failed_guards() -> dict[CodeType, list[str]]:
    """Return, for each function, why Dynamo could not reuse its compilations. In public, that is only logged."""
    return torch._dynamo.utils.guard_failures


def inductor_options() -> list[str]:
    """Return the names that `torch.compile` takes in `options`. Its own manual points to this call."""
    import torch._inductor

    return torch._inductor.list_options()


def import_lazy_parts() -> None:
    """Import ahead of time what building an optimizer and deterministic mode import. Each takes a second or so."""
    import torch._dynamo
    import torch._inductor.config  # noqa: F401
