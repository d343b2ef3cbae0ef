"""Finding a device, and what each kind of device spells in its own way."""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import builds

CPU = torch.device("cpu")
KINDS = ("cuda", "xpu", "mps")
_DRIVERS = {
    "cuda": "NVIDIA's driver, until nvidia-smi lists the GPU",
    "xpu": "Intel's GPU driver: https://docs.pytorch.org/docs/stable/notes/get_start_xpu.html",
}


def resolve(name: str, index: int | None = None) -> torch.device:
    """The device that a `device=` value asks for. `index` is this rank's number on its host."""
    if name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        name = found.type if found else "cpu"
    try:
        device = torch.device(name)
        torch.get_device_module(device)
    except RuntimeError:
        raise InputError(
            f"device={name} is not a device. Use auto, cpu, cuda[:N], xpu[:N], mps, "
            "or the name of an installed PyTorch backend."
        ) from None
    if device.type == "cpu":
        return CPU
    if reason := why_absent(device.type):
        raise InputError(
            f"device={name} is not available: {reason}.\n{remedy(device.type)}\nTo go on without it, add device=cpu."
        )
    if index is not None and device.index is not None:
        raise InputError(f"device={name} would put all ranks on one device. Use device={device.type}.")
    device = torch.device(device.type, index or device.index or 0)
    if device.index >= (present := torch.get_device_module(device).device_count()):
        raise InputError(
            f"There is no {device}: this machine has {present}, numbered from 0. Use device={device.type}:0, "
            "and at most one rank for each device."
        )
    return device


def why_absent(kind: str) -> str | None:
    if torch.get_device_module(kind).is_available():
        return None
    built = {"cuda": torch.backends.cuda.is_built, "mps": torch.backends.mps.is_built}
    if not {**built, "xpu": torch_private.has_xpu_build}.get(kind, lambda: True)():
        return f"this PyTorch ({torch.__version__}) was built without {kind.upper()} support"
    return "PyTorch supports it, but finds no such device or no driver for it"


def remedy(kind: str) -> str | None:
    """What stands between this PyTorch and a kind of device, if anything does."""
    absent = why_absent(kind)
    if kind not in _DRIVERS:
        return absent and ("It needs a Mac with Apple silicon." if kind == "mps" else "Check its driver.")
    gpu = next((one for one in builds.gpus() if one.kind == kind), None)
    wanted = (gpu or builds.Gpu(kind, "")).builds()
    install = f"python {' '.join(builds.pip_words(wanted[0]))}"
    if builds.build_of(torch.__version__) in wanted:
        return absent and f"{f'This machine has {gpu.name}. ' if gpu else ''}Install {_DRIVERS[kind]}"
    if gpu and (absent or not _has_kernels(gpu)):
        return f"This machine has {gpu.name}, which torch {torch.__version__} cannot use. To replace it:\n{install}"
    return absent and f"Install {_DRIVERS[kind]}\nThen PyTorch's {kind.upper()} build: {install}"


def _has_kernels(gpu: builds.Gpu) -> bool:
    """CUDA code runs on its own generation of GPU, and if it was kept as PTX on any later one."""
    if gpu.capability is None:
        return True
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        float(f"{major}.{minor}") <= gpu.capability and (form == "compute" or int(major) == int(gpu.capability))
        for form, major, minor in built
    )


def select(device: torch.device) -> None:
    if device.type != "cpu" and (set_device := getattr(torch.get_device_module(device), "set_device", None)):
        set_device(device)


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        return name(device) if name else device.type
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def properties(device: torch.device) -> Any:
    ask = getattr(torch.get_device_module(device), "get_device_properties", None)
    return ask(device) if ask else None


def driver(device: torch.device) -> str | None:
    if device.type == "cuda":  # PyTorch does not say
        return next((gpu.driver for gpu in builds.nvidia_gpus()), None)
    return getattr(properties(device), "driver_version", None)


def tf32() -> dict[str, Any]:
    """Where CUDA rounds fp32 inputs to ten bits. PyTorch's default is to do so in convolutions only."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if not hasattr(cudnn, "conv"):  # before torch 2.9. Later ones raise if both kinds of switch are used
        return {"TF32 convolutions": cudnn.allow_tf32, "TF32 matmul": matmul.allow_tf32}
    return {"TF32 convolutions": cudnn.conv.fp32_precision == "tf32", "TF32 matmul": matmul.fp32_precision == "tf32"}


def backend(device: torch.device) -> str:
    """The torch.distributed backend: gloo, nccl or xccl."""
    name = torch.distributed.Backend.default_device_backend_map.get(device.type)
    if name is None or device.type == "mps":
        raise InputError(f"{device.type} has no distributed backend. Use device=cpu, or train in one process.")
    return name


def seeders(devices: Iterable[torch.device]) -> list[Callable[[int], object]]:
    modules = [torch.get_device_module(kind) for kind in sorted({d.type for d in devices} - {"cpu"})]
    return [getattr(module, "manual_seed_all", None) or module.manual_seed for module in modules]


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def peak_memory(device: torch.device) -> int | None:
    """The most bytes that this process has held on the device, where that can be known."""
    if device.type == "cpu":
        if os.name != "posix":
            return None
        import resource

        unit = 1 if platform.system() == "Darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    module = torch.get_device_module(device)
    if device.type == "mps":
        return module.driver_allocated_memory()
    return module.max_memory_allocated(device) if hasattr(module, "max_memory_allocated") else None


def can_fork() -> bool:
    """Whether a forked child could use any device."""
    return platform.system() == "Linux" and not (torch.cuda.is_initialized() or torch.xpu.is_initialized())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def numerics(deterministic: bool, threads: int | None) -> Iterator[None]:
    """Set PyTorch's process-wide switches, and put them back afterwards."""
    flags: Any = torch.utils.deterministic
    cudnn = torch.backends.cudnn
    was_deterministic, had_threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    filled, benchmarked = flags.fill_uninitialized_memory, cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.set_num_threads(threads or had_threads)
    flags.fill_uninitialized_memory = False  # a debugging aid that costs a pass over each new tensor
    cudnn.benchmark = not deterministic
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        torch.set_num_threads(had_threads)
        flags.fill_uninitialized_memory, cudnn.benchmark = filled, benchmarked


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel, only to fault them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, -1)
