"""Intel's extension for PyTorch."""

import importlib.metadata

import torch

INSTALL_CPU = 'In a separate environment, from a clone of harness: pip install ".[ipex]"'
INSTALL_XPU = (
    "Install Intel's GPU driver, torch 2.8 from PyTorch's xpu wheel index, then intel-extension-for-pytorch "
    "2.8.10+xpu from Intel's index: https://pytorch-extension.intel.com/installation"
)


def version() -> str | None:
    try:
        return importlib.metadata.version("intel-extension-for-pytorch")
    except importlib.metadata.PackageNotFoundError:
        return None


def why_unusable(device: torch.device) -> str | None:
    """Judged from metadata alone: on the wrong torch, importing IPEX ends the process."""
    if device.type not in ("cpu", "xpu"):
        return f"IPEX works on cpu and xpu, not on {device}."
    steps = INSTALL_XPU if device.type == "xpu" else INSTALL_CPU
    if (found := version()) is None:
        return f"intel-extension-for-pytorch is not installed.\n{steps}"
    if (wanted := found.split(".")[:2]) != torch.__version__.split(".")[:2]:
        return f"IPEX {found} needs torch {'.'.join(wanted)}, and this is {torch.__version__}.\n{steps}"
    if device.type == "xpu" and "xpu" not in found:
        return f"IPEX {found} is the CPU build.\n{steps}"
    return None


def optimize(module: torch.nn.Module, optimizer: torch.optim.Optimizer, precision: str) -> torch.optim.Optimizer:
    """Rework the module in place, and return the optimizer that now trains it."""
    import intel_extension_for_pytorch as ipex

    # Weights stay fp32, as everywhere. Packed for fp32 and then run in bf16, they would corrupt the heap.
    packing = {} if precision == "fp32" else {"weights_prepack": False}
    return ipex.optimize(module, optimizer=optimizer, inplace=True, **packing)[1]
