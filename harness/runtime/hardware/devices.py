"""Find the device that a run asks for, and hide the differences between the APIs of PyTorch's backends."""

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
from harness.runtime.hardware import builds, refusals

CPU = torch.device("cpu")
KINDS = ("cuda", "xpu", "mps")
_DRIVERS = {
    "cuda": "NVIDIA's driver, until nvidia-smi lists the GPU",
    "xpu": "Intel's GPU driver: https://docs.pytorch.org/docs/stable/notes/get_start_xpu.html",
}


def resolve(name: str, index: int | None = None) -> torch.device:
    """Return the device that a `device=` value asks for, or raise InputError. `index` is a rank's local number."""
    if name == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator else "cpu"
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
    present = torch.get_device_module(device).device_count()
    if device.index >= present:
        raise InputError(
            f"There is no {device}: this machine has {present}, numbered from 0. Use device={device.type}:0, "
            "and at most one rank for each device."
        )
    return device


def why_absent(kind: str) -> str | None:
    """Return why PyTorch has no device of this kind, or None if it has one."""
    if torch.get_device_module(kind).is_available():
        return None
    is_built = {
        "cuda": torch.backends.cuda.is_built,
        "mps": torch.backends.mps.is_built,
        "xpu": torch_private.has_xpu_build,
    }
    if kind in is_built and not is_built[kind]():
        return f"this PyTorch ({torch.__version__}) was built without {kind.upper()} support"
    return "PyTorch supports it, but finds no such device or no driver for it"


def remedy(kind: str) -> str | None:
    """Return what to install so that a kind of device can be used, or None if nothing stands in the way."""
    absent = why_absent(kind) is not None
    if kind not in _DRIVERS:
        if not absent:
            return None
        return "It needs a Mac with Apple silicon." if kind == "mps" else "Check its driver."
    if kind == "cuda" and torch.version.hip:  # ROCm's builds call AMD's GPUs cuda
        return "Install AMD's ROCm driver, until rocm-smi lists the GPU" if absent else None

    kinds = (kind, "rocm") if kind == "cuda" else (kind,)
    gpu = next((gpu for gpu in builds.gpus() if gpu.kind in kinds), None)
    if not absent and (gpu is None or _has_kernels(gpu)):
        return None
    wanted = gpu or builds.Gpu(kind, "")
    usable = wanted.builds()
    if not usable:
        return builds.why_no_build(wanted)
    build = builds.build_of(torch.__version__)
    is_for_kind = build in usable or (kind == "cuda" and bool(torch.version.cuda) and not wanted.rules_out(build))
    if absent and is_for_kind:
        seen = f"This machine has {gpu.name}. " if gpu else ""
        return f"{seen}Install {_DRIVERS[kind]}"
    install = f"python {' '.join(builds.pip_words(usable[0]))}"
    if gpu:
        return f"This machine has {gpu.name}, which torch {torch.__version__} cannot use. To replace it:\n{install}"
    return f"Install {_DRIVERS[kind]}\nThen PyTorch's {kind.upper()} build: {install}"


def _has_kernels(gpu: builds.Gpu) -> bool:
    """Return whether this PyTorch has code for the GPU.

    Compiled code (sm) runs on its own generation of GPU, and PTX (compute) on any later one too.
    """
    if gpu.capability is None:
        return True
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        float(f"{major}.{minor}") <= gpu.capability and (form == "compute" or int(major) == int(gpu.capability))
        for form, major, minor in architectures
    )


def select(device: torch.device) -> None:
    """Make the device this thread's current one, if its backend has such a thing."""
    if device.type == "cpu":
        return
    module = torch.get_device_module(device)
    if hasattr(module, "set_device"):
        module.set_device(device)


def hardware(device: torch.device) -> str:
    """Return the product name of the GPU or processor."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def properties(device: torch.device) -> Any:
    """Return the backend's record of the device's properties, or None if it keeps none."""
    module = torch.get_device_module(device)
    return module.get_device_properties(device) if hasattr(module, "get_device_properties") else None


def driver(device: torch.device) -> str | None:
    """Return the version of the device's driver, where that can be known."""
    if device.type == "cuda":  # PyTorch does not say
        return next((gpu.driver for gpu in builds.nvidia_gpus()), None)
    return getattr(properties(device), "driver_version", None)


def tf32() -> dict[str, Any]:
    """Return whether CUDA rounds fp32 inputs to TF32 in convolutions (PyTorch's default), and in matmuls."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    if not hasattr(cudnn, "conv"):  # before torch 2.9. Later ones raise if both kinds of switch are used
        return {"TF32 convolutions": cudnn.allow_tf32, "TF32 matmul": matmul.allow_tf32}
    return {"TF32 convolutions": cudnn.conv.fp32_precision == "tf32", "TF32 matmul": matmul.fp32_precision == "tf32"}


def backend(device: torch.device) -> str:
    """Return the torch.distributed backend for the device: gloo, nccl or xccl."""
    name = torch.distributed.Backend.default_device_backend_map.get(device.type)
    if name is None or device.type == "mps":
        raise InputError(f"{device.type} has no distributed backend. Use device=cpu, or train in one process.")
    return name


def seeders(devices: Iterable[torch.device]) -> list[Callable[[int], object]]:
    """Return the function that seeds the global generators for each kind of accelerator among the devices."""
    kinds = {device.type for device in devices} - {"cpu"}
    modules = [torch.get_device_module(kind) for kind in sorted(kinds)]
    return [getattr(module, "manual_seed_all", None) or module.manual_seed for module in modules]


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished all the work that is queued on it."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def peak_memory(device: torch.device) -> int | None:
    """Return the most bytes that this process has held on the device, where that can be known."""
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
    """Return whether a forked child could use any device, which it cannot once this process has touched one."""
    return platform.system() == "Linux" and not (torch.cuda.is_initialized() or torch.xpu.is_initialized())


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def numerics(deterministic: bool, threads: int | None, device: torch.device | None = None) -> Iterator[None]:
    """Set PyTorch's process-wide determinism and thread count for a block, and put them back afterwards.

    `device` is the one that the block computes on, if that is known.
    """
    flags: Any = torch.utils.deterministic
    cudnn = torch.backends.cudnn
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warning_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_threads = torch.get_num_threads()
    was_filling = flags.fill_uninitialized_memory
    was_benchmarking = cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if (device or resolve("auto")) != CPU:
            refusals.intercept()
    torch.use_deterministic_algorithms(deterministic)
    torch.set_num_threads(threads or had_threads)
    flags.fill_uninitialized_memory = False  # a debugging aid that costs a pass over each new tensor
    cudnn.benchmark = not deterministic
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warning_only)
        torch.set_num_threads(had_threads)
        flags.fill_uninitialized_memory = was_filling
        cudnn.benchmark = was_benchmarking


def keep_freed_memory(is_sharded: bool = False) -> None:
    """Stop glibc from returning activations to the kernel, only to fault them in again next step.

    Under FSDP large buffers do go back. The gathered blocks would leave holes of several times the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(*((m_mmap_threshold, 1 << 20) if is_sharded else (m_mmap_max, 0)))
        mallopt(m_trim_threshold, -1)
