"""What a device can do. It is asked or tried, since one kind of device covers very different hardware."""

import contextlib
import inspect
from typing import Any

import torch

from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.hardware.faults import fault_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_REFUSALS = (RuntimeError, TypeError, AssertionError)  # how the backends say that they lack a dtype or a kernel


def precisions(device: torch.device) -> list[str]:
    """Those that the device trains in, and does not emulate."""
    return [one for one in DTYPES if not _why_not(device, one) and not (one == "bf16" and _emulates_bf16(device))]


def choose_precision(device: torch.device, wanted: str) -> str:
    """What `precision=` comes to on the device."""
    if wanted == "auto":
        usable = precisions(device) if device != devices.CPU else ["fp32", *["bf16"] * torch_private.cpu_has_bf16()]
        return next(one for one in ("bf16", "fp16", "fp32") if one in usable)
    if reason := _why_not(device, wanted):
        raise InputError(f"{reason}. Use precision={choose_precision(device, 'auto')}.")
    if wanted == "bf16" and _emulates_bf16(device):
        better = choose_precision(device, "auto")
        console.warn(f"{devices.hardware(device)} only emulates bf16, which is slow. Use precision={better}.")
    return wanted


def _why_not(device: torch.device, precision: str) -> str | None:
    if precision == "fp32":
        return None
    if not torch.amp.is_autocast_available(device.type):
        return f"{device} has no mixed precision"
    if precision == "fp16" and _lacks_fp64_kernels(device):
        return f"fp16 loss scaling needs fp64, which {devices.hardware(device)} lacks"
    try:
        torch.ones(1, dtype=DTYPES[precision], device=device)
    except _REFUSALS as problem:
        if fault_of(problem):
            raise
        return f"{devices.hardware(device)} has no {precision}"
    return None


def _emulates_bf16(device: torch.device) -> bool:
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if ask is None or "including_emulation" not in inspect.signature(ask).parameters:
        return False
    return not ask(including_emulation=False)


def _lacks_fp64_kernels(device: torch.device) -> bool:
    """True of Arc A-series cards. They take fp64 tensors, and fail at any kernel that mentions a double."""
    return not getattr(devices.properties(device), "has_fp64", True)


def can_fuse(kind: type[torch.optim.Optimizer], device: torch.device, precision: str) -> bool:
    """Whether the optimizer's fused step works, and undoes fp16's loss scale, which some versions of MPS do not."""
    if _lacks_fp64_kernels(device):  # the kernels take their hyperparameters as doubles
        return False
    weight = torch.zeros(1, device=device)
    weight.grad = torch.ones_like(weight)
    scale = 2.0 if precision == "fp16" else 1.0
    try:
        optimizer: Any = kind([weight], fused=True)  # type: ignore[call-arg]
        if precision == "fp16":  # as GradScaler hands them over
            optimizer.grad_scale = torch.full((), scale, device=device)
            optimizer.found_inf = torch.zeros((), device=device)
        inspect.unwrap(kind.step)(optimizer)  # out of sight of the user's optimizer hooks
    except _REFUSALS as problem:
        if fault_of(problem):
            raise
        return False
    return weight.grad.item() == 1 / scale


def pins_memory(device: torch.device) -> bool:
    """Pinned memory pays where a copy can be queued on a stream."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


def likes_channels_last(device: torch.device) -> bool:
    return device.type != "mps"  # a matter of speed, which no device can be asked about


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])
