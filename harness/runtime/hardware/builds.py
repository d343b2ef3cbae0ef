"""The machine's GPUs as the system sees them, and the build of PyTorch that each needs.

install.py uses this before anything is installed, so it imports only the standard library.
"""

import functools
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

INDEX = "https://download.pytorch.org/whl"
PCI = Path("/sys/bus/pci/devices")

_NVIDIA, _INTEL = 0x10DE, 0x8086
# The first byte of the PCI ids of Arc A, Arc B, Data Center Max, and Meteor, Lunar and Panther Lake.
_XPU_FAMILIES = (0x56, 0xE2, 0x0B, 0x7D, 0x64, 0xB0)
_WINDOWS_GPUS = "Get-CimInstance Win32_VideoController | ForEach-Object { $_.PNPDeviceID + ' ' + $_.Name }"


@dataclass(frozen=True)
class Gpu:
    kind: str  # cuda or xpu
    name: str
    driver: str | None = None  # known only of NVIDIA's, as is the compute capability
    capability: float | None = None

    def builds(self) -> list[str]:
        """The builds that can use it, best first, named as in `torch.__version__` and on PyTorch's index."""
        if self.kind == "xpu":
            return ["xpu"]
        driver, capability = int((self.driver or "999").split(".")[0]), self.capability or 8.0
        fits = {"cu130": driver >= 580 and capability >= 7.5, "cu126": capability < 10, "cu128": capability >= 7.5}
        return [build for build, usable in fits.items() if usable]


@functools.cache
def gpus() -> list[Gpu]:
    """NVIDIA's come first: where there are both kinds, Intel's is nearly always the one inside the processor."""
    found = list(nvidia_gpus())
    on_bus = _on_windows() if shutil.which("powershell.exe") else _on_linux()  # WSL can ask Windows
    if not found:
        found += [Gpu("cuda", name or "an NVIDIA GPU") for vendor, _, name in on_bus if vendor == _NVIDIA]
    for vendor, device, name in on_bus:
        if vendor == _INTEL and (device >> 8 in _XPU_FAMILIES or "Arc" in name):
            found.append(Gpu("xpu", name or f"an Intel GPU (PCI id {device:04x})"))
    return found


@functools.cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    listing = _output("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"^(.+), ([\d.]+), ([\d.]+)$", listing, re.MULTILINE)
    return tuple(Gpu("cuda", name, driver, float(capability)) for name, driver, capability in rows)


def _on_windows() -> list[tuple[int, int, str]]:
    listing = _output("powershell.exe", "-NoProfile", "-Command", _WINDOWS_GPUS)
    rows = re.findall(r"VEN_(\w{4})&DEV_(\w{4})\S* (.*)", listing)
    return [(int(vendor, 16), int(device, 16), name.strip()) for vendor, device, name in rows]


def _on_linux() -> list[tuple[int, int, str]]:
    displays = [one for one in sorted(PCI.glob("*")) if (one / "class").read_text().startswith("0x03")]
    return [(int((one / "vendor").read_text(), 16), int((one / "device").read_text(), 16), "") for one in displays]


def _output(*words: str) -> str:
    try:
        return subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def build_of(torch_version: str) -> str:
    """Releases for Windows and macOS on the default index have no suffix, and are for the CPU."""
    return torch_version.partition("+")[2] or "cpu"


def pip_words(build: str, index: str = INDEX) -> list[str]:
    """What follows `python` to install a build. Unless forced, pip would keep another build of the same version."""
    return ["-m", "pip", "install", "--force-reinstall", "torch", "torchvision", "--index-url", f"{index}/{build}"]
