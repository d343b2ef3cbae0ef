"""Check for Intel's Extension for PyTorch (IPEX), and apply it to a model and its optimizer."""

import importlib.metadata

import torch

INSTALL_CPU = 'In a separate environment, from a clone of harness: pip install ".[ipex]"'
INSTALL_XPU = (
    "Install Intel's GPU driver, torch 2.8 from PyTorch's xpu wheel index, then intel-extension-for-pytorch "
    "2.8.10+xpu from Intel's index: https://pytorch-extension.intel.com/installation"
)


def version() -> str | None:
    """Return the installed version of IPEX, if there is one, without importing it."""
    try:
        return importlib.metadata.version("intel-extension-for-pytorch")
    except importlib.metadata.PackageNotFoundError:
        return None


def why_unusable(device: torch.device) -> str | None:
    """Return why IPEX cannot be used on the device and how to install it, or None if it can be.

    This is judged from metadata alone: on the wrong torch, importing IPEX ends the process.
    """
    if device.type not in ("cpu", "xpu"):
        return f"IPEX works on cpu and xpu, not on {device}."
    steps = INSTALL_XPU if device.type == "xpu" else INSTALL_CPU
    installed = version()
    if installed is None:
        return f"intel-extension-for-pytorch is not installed.\n{steps}"
    needed_torch = installed.split(".")[:2]
    if needed_torch != torch.__version__.split(".")[:2]:
        return f"IPEX {installed} needs torch {'.'.join(needed_torch)}, and this is {torch.__version__}.\n{steps}"
    if device.type == "xpu" and "xpu" not in installed:
        return f"IPEX {installed} is the CPU build.\n{steps}"
    return None


def optimize(module: torch.nn.Module, optimizer: torch.optim.Optimizer, precision: str) -> torch.optim.Optimizer:
    """Let IPEX optimize the module in place, and return the optimizer that now trains it."""
    import intel_extension_for_pytorch as ipex

    # Weights stay fp32, as everywhere. Packed for fp32 and then run in bf16, they would corrupt the heap.
    packing = {} if precision == "fp32" else {"weights_prepack": False}
    return ipex.optimize(module, optimizer=optimizer, inplace=True, **packing)[1]
