"""List the devices and versions on this machine, and what to install for those that are missing."""

import argparse
import importlib.metadata
import platform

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
    for line in devices.survey():
        console.say(line)
    return 0


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
