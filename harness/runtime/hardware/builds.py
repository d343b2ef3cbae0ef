"""Find the machine's GPUs without PyTorch, and tell which builds of PyTorch can use them.

install.py uses this before anything is installed, so it imports only the standard library.
"""

import functools
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

INDEX = "https://download.pytorch.org/whl"
PCI = Path("/sys/bus/pci/devices")

CUDA_BUILDS = ("cu130", "cu126", "cu128")  # those that install.py offers, best first
SAFEST_CUDA_BUILD = "cu126"  # it suits the most drivers and cards
# The oldest driver that each major version of CUDA runs on.
DRIVER_FLOORS = {11: 450, 12: 525, 13: 580}

_NVIDIA, _INTEL, _AMD = 0x10DE, 0x8086, 0x1002
# The first byte of the PCI ids of Arc A, Arc B, Data Center Max, and Meteor, Lunar and Panther Lake.
_XPU_FAMILIES = (0x56, 0xE2, 0x0B, 0x7D, 0x64, 0xB0)
_WINDOWS_GPUS = "Get-CimInstance Win32_VideoController | ForEach-Object { $_.PNPDeviceID + ' ' + $_.Name }"


@dataclass(frozen=True)
class Gpu:
    """A Gpu is one card. Builds are named as in `torch.__version__` and on PyTorch's index, such as cu126."""

    kind: str  # cuda, xpu or rocm
    name: str
    driver: str | None = None  # known only if nvidia-smi answers, as is the compute capability
    capability: float | None = None

    def rules_out(self, build: str) -> bool:
        """Return whether a CUDA build is known not to run on this card or its driver. A doubt gives False."""
        match = re.fullmatch(r"cu(\d+)(\d)", build)
        if not match:
            return False
        cuda = (int(match[1]), int(match[2]))
        if self.driver and int(self.driver.split(".")[0]) < DRIVER_FLOORS.get(cuda[0], 0):
            return True
        if self.capability is None:
            return False
        # CUDA 12.8 brought Blackwell (10.0), and its builds dropped the cards before Turing (7.5).
        return self.capability < 7.5 if cuda >= (12, 8) else self.capability >= 10

    def builds(self) -> list[str]:
        """Return the builds to offer for this card, best first. None may fit, and ROCm's are the user's choice."""
        if self.kind != "cuda":
            return ["xpu"] if self.kind == "xpu" else []
        usable = [build for build in CUDA_BUILDS if not self.rules_out(build)]
        if self.driver is None or self.capability is None:
            usable.sort(key=lambda build: build != SAFEST_CUDA_BUILD)
        return usable


class _PciDevice(NamedTuple):
    vendor: int
    device: int
    name: str  # empty on Linux


@functools.cache
def gpus() -> list[Gpu]:
    """Return the GPUs that PyTorch could use. NVIDIA's come first, since any other is often inside the processor."""
    on_bus = _on_windows() if shutil.which("powershell.exe") else _on_linux()  # WSL can ask Windows
    nvidia = list(nvidia_gpus())
    if not nvidia:
        nvidia = [Gpu("cuda", card.name or "an NVIDIA GPU") for card in on_bus if card.vendor == _NVIDIA]
    intel = [
        Gpu("xpu", card.name or f"an Intel GPU (PCI id {card.device:04x})")
        for card in on_bus
        if card.vendor == _INTEL and (card.device >> 8 in _XPU_FAMILIES or "Arc" in card.name)
    ]
    amd = [Gpu("rocm", card.name or f"an AMD GPU (PCI id {card.device:04x})") for card in on_bus if card.vendor == _AMD]
    return nvidia + intel + amd


@functools.cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs that nvidia-smi lists."""
    # Old drivers, such as 470, refuse a query that names compute_cap.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        listing = _output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
        rows = re.findall(r"^([^,\n]+), (\d[\d.]*)(?:, (?:(\d+\.\d+)|.*))?$", listing, re.MULTILINE)
        if rows:
            return tuple(Gpu("cuda", name, driver, float(cap) if cap else None) for name, driver, cap in rows)
    return ()


def _on_windows() -> list[_PciDevice]:
    listing = _output("powershell.exe", "-NoProfile", "-Command", _WINDOWS_GPUS)
    rows = re.findall(r"VEN_(\w{4})&DEV_(\w{4})\S* (.*)", listing)
    return [_PciDevice(int(vendor, 16), int(device, 16), name.strip()) for vendor, device, name in rows]


def _on_linux() -> list[_PciDevice]:
    cards = []
    for folder in sorted(PCI.glob("*")):
        pci_class, vendor, device = (int((folder / name).read_text(), 16) for name in ("class", "vendor", "device"))
        is_display = pci_class >> 16 == 0x03
        is_instinct = pci_class >> 16 == 0x12 and vendor == _AMD  # these call themselves accelerators
        if is_display or is_instinct:
            cards.append(_PciDevice(vendor, device, ""))
    return cards


def _output(*argv: str) -> str:
    """Return what a program prints, or nothing if it is absent or hangs."""
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def build_of(torch_version: str) -> str:
    """Return the build that a version's suffix names. PyPI's releases for Windows and macOS have none, and are cpu."""
    return torch_version.partition("+")[2] or "cpu"


def pip_words(build: str, index: str = INDEX) -> list[str]:
    """Return Python's arguments to install a build. Unless forced, pip would keep another of the same version."""
    return ["-m", "pip", "install", "--force-reinstall", "torch", "torchvision", "--index-url", f"{index}/{build}"]


def why_no_build(gpu: Gpu) -> str:
    """Return the cause and the remedy for a GPU whose `builds` are empty."""
    if gpu.kind == "rocm":
        return (
            f"To train on {gpu.name}, install ROCm, and then PyTorch's build for that release: "
            "python install.py --build rocmX.Y"
        )
    return (
        f"NVIDIA's driver {gpu.driver} is too old for PyTorch, which needs {DRIVER_FLOORS[12]} or later. "
        "Update it, and run install.py again."
    )
