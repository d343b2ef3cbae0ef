"""Tell a device's faults from the program's own errors, by what the backends' messages say."""

from typing import Literal

import torch

Fault = Literal["out of memory", "out of resources", "device lost", "no kernel"]

# The first match counts: one message often has the words of several.
_SIGNS: dict[Fault | None, tuple[str, ...]] = {
    None: ("device-side assert",),  # an index out of range, which would recur
    "no kernel": ("no kernel image is available",),
    "out of resources": ("UR_RESULT_ERROR_OUT_OF_RESOURCES",),  # too little memory, or a passing state of the driver
    "out of memory": (
        "out of memory",
        "not enough memory",
        "DefaultCPUAllocator: can't allocate memory",
        "Invalid buffer size",  # MPS, for one tensor that is larger than it allows
        "_ALLOC_FAILED",  # cuBLAS
        "_ALLOCATION_FAILED",  # cuDNN
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "UR_RESULT_ERROR_OUT_OF_HOST_MEMORY",
    ),
    "device lost": (
        "UR_RESULT_ERROR_DEVICE_LOST",
        "UR_RESULT_ERROR_UNKNOWN",
        "Native API failed",
        "CL_DEVICE_NOT_FOUND",
        "could not execute a primitive",  # oneDNN
        "CUDNN_STATUS_EXECUTION_FAILED",
        "CUBLAS_STATUS_EXECUTION_FAILED",
        "unspecified launch failure",
        "uncorrectable ECC",
    ),
}


class DeviceGone(RuntimeError):
    """A device that an earlier attempt had is no longer there."""


def fault_of(error: BaseException) -> Fault | None:
    """Return the fault of the device that an exception reports, or None if the program itself is to blame."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    text = str(error) if isinstance(error, RuntimeError) else ""
    for fault, signs in _SIGNS.items():
        if any(sign in text for sign in signs):
            return fault
    return "device lost" if isinstance(error, torch.AcceleratorError | DeviceGone) else None
