"""List the devices and versions on this machine, and what to install for those that are missing."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator

from harness import __version__
from harness.cli import heavy_imports
from harness.runtime import console

_PACKAGES = ("torch", "torchvision", "hydra-core", "tensorboard", "safetensors")
_PLUGINS = ("hydra-joblib-launcher", "hydra-optuna-sweeper", "hydra-submitit-launcher")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    with heavy_imports():
        from harness.runtime import devices

    console.say(f"harness {__version__}, Python {platform.python_version()}, {platform.platform()}")
    console.say(", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    console.say("Sweep plugins: " + ", ".join(f"{name} {_version(name)}" for name in _PLUGINS))
    console.say(f"\ndevice=auto chooses {devices.resolve('auto')}.")
    for line in _survey():
        console.say(line)
    return 0


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _survey() -> Iterator[str]:
    """For each kind of device, what is there or how to get it."""
    import torch

    from harness.runtime import devices, ipex

    instructions = torch.backends.cpu.get_cpu_capability()
    yield f"cpu: {devices.hardware(devices.CPU)}, {devices.cores()} cores, {instructions}"
    for kind in dict.fromkeys([*devices.INSTALL, devices.resolve("auto").type]):
        if reason := devices.why_absent(kind):
            yield f"{kind}: not available: {reason}.\n  {devices.INSTALL[kind]}"
        elif kind != "cpu":
            for index in range(torch.get_device_module(kind).device_count()):
                yield f"{kind}:{index}: {devices.hardware(torch.device(kind, index))}"
    reason = ipex.why_unusable(devices.CPU)
    yield f"\nipex: {reason.splitlines()[0] if reason else f'{ipex.version()} is ready.'}"
    yield "  Intel has retired IPEX, and device=xpu needs only PyTorch. For ipex=true all the same:"
    yield f"  On cpu: {ipex.INSTALL_CPU}\n  On xpu: {ipex.INSTALL_XPU}"
