"""This module loads data and libraries into the supervisor after a crash, so that later forks start with them."""

import contextlib
import importlib

from harness.config.schema import Config
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.training.inputs import datasets


def load(config: Config, heartbeat: Heartbeat) -> None:
    """Decode the built-in images, and import the slow libraries that the crashed attempt used.

    Errors are ignored: whatever fails here fails again in the attempt, which reports it.
    """
    if not devices.can_fork():
        return
    with contextlib.suppress(Exception):
        datasets.keep_images(config)
    for name in heartbeat.handover.libraries.decode().split():
        # The others may ask for CUDA as they are imported, after which no forked child could use it.
        if heartbeat.handover.device == b"cpu" or name == "torchvision":
            with contextlib.suppress(Exception):
                importlib.import_module(name)
