"""The devices that a test can ask for: simulated ones, and the GPUs of this machine."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from harness.runtime.hardware import builds

from support import with_gpus

_CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
needs_sim = pytest.mark.skipif(not _CAN_SIMULATE, reason="this torch cannot define a device in Python")


def _accelerator():
    if not builds.gpus() and sys.platform != "darwin":
        return None
    ask = "import torch; print(torch.accelerator.current_accelerator(check_available=True))"
    return subprocess.check_output([sys.executable, "-c", ask], env=with_gpus(os.environ), text=True).strip()


_present = _accelerator()
SIM = pytest.param("sim", marks=needs_sim)
REAL = [
    pytest.param(name, marks=pytest.mark.skipif(name != _present, reason=f"no {name} here"))
    for name in ("cuda", "xpu", "mps")
]


def having(device, profile="cuda"):
    """The options that give a command the device."""
    if device == "sim":
        return {"plant": [("sim_device.install", profile)]}
    return {} if device == "cpu" else {"WITH_GPUS": "1"}


def write_cifar10(each=4, root="data"):
    """Six files of noise."""
    (folder := Path(root, "cifar-10-batches-bin")).mkdir(parents=True)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = (bytes([index % 10]) + random.randbytes(3072) for index in range(each))
        (folder / f"{name}.bin").write_bytes(b"".join(records))
