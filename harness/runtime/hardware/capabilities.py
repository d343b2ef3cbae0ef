"""Find out what a device can do. It is asked or tried, since one kind of device covers very different hardware."""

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
    """Return the precisions that the device can train in without emulating them."""
    usable = [precision for precision in DTYPES if not _why_not(device, precision)]
    if "bf16" in usable and _emulates_bf16(device):
        usable.remove("bf16")
    return usable


def choose_precision(device: torch.device, wanted: str) -> str:
    """Return the precision that a `precision=` value means on the device. Raise InputError if the device lacks it."""
    if wanted == "auto" and device == devices.CPU:
        return "bf16" if torch_private.cpu_has_bf16() else "fp32"
    if wanted == "auto":
        usable = precisions(device)
        return next(precision for precision in ("bf16", "fp16", "fp32") if precision in usable)
    if reason := _why_not(device, wanted):
        raise InputError(f"{reason}. Use precision={choose_precision(device, 'auto')}.")
    if wanted == "bf16" and _emulates_bf16(device):
        better = choose_precision(device, "auto")
        console.warn(f"{devices.hardware(device)} only emulates bf16, which is slow. Use precision={better}.")
    return wanted


def _why_not(device: torch.device, precision: str) -> str | None:
    """Return why the device cannot train in a precision, or None if it can."""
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
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if is_supported is None or "including_emulation" not in inspect.signature(is_supported).parameters:
        return False
    return not is_supported(including_emulation=False)


def _lacks_fp64_kernels(device: torch.device) -> bool:
    """Return whether the device fails at any kernel that mentions a double, as Arc A-series cards do."""
    return not getattr(devices.properties(device), "has_fp64", True)


def can_fuse(kind: type[torch.optim.Optimizer], device: torch.device, precision: str) -> bool:
    """Return whether a trial of the optimizer's fused step works on the device.

    With fp16 it must also undo the loss scale, which some versions of MPS do not.
    """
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
    """Return whether to use pinned memory with the device. It pays where a copy can be queued on a stream."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


def likes_channels_last(device: torch.device) -> bool:
    """Return whether convolutions are faster on the device in channels_last. No device can be asked that."""
    return device.type != "mps"


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which a forward pass runs in this precision."""
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])
