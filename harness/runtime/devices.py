"""Everything that depends on which device, or which build of PyTorch, is in use."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from harness.runtime.errors import InputError

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INSTALL = {
    "cuda": "Install NVIDIA's driver (nvidia-smi must list the GPU), then a CUDA build of PyTorch: "
    "https://pytorch.org/get-started/locally/",
    "xpu": "Install Intel's GPU driver, then PyTorch's XPU build from its xpu wheel index: "
    "https://docs.pytorch.org/docs/stable/notes/get_start_xpu.html",
    "mps": "It needs a Mac with Apple silicon, and the macOS arm64 build of PyTorch.",
}
IPEX_CPU = 'In a separate environment, from a clone of harness: pip install ".[ipex]"'
IPEX_XPU = (
    "Install Intel's GPU driver, torch 2.8 from PyTorch's xpu wheel index, then intel-extension-for-pytorch "
    "2.8.10+xpu from Intel's index: https://pytorch-extension.intel.com/installation"
)
_OUT_OF_MEMORY = (
    "CUBLAS_STATUS_ALLOC_FAILED",
    "UR_RESULT_ERROR_OUT_OF_RESOURCES",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "DefaultCPUAllocator: can't allocate memory",
    "out of memory",
)
_LOST = (
    "UR_RESULT_ERROR_DEVICE_LOST",
    "Native API failed",
    "CL_DEVICE_NOT_FOUND",
    "unspecified launch failure",
    "uncorrectable ECC",
)


class DeviceGone(RuntimeError):
    """A device that an earlier attempt had is no longer there."""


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
            f"device={name} is not available: {reason}.\n{INSTALL.get(device.type, 'Check its driver.')}\n"
            "To go on without it, add device=cpu."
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
    if not {**built, "xpu": torch.xpu._is_compiled}.get(kind, lambda: True)():
        return f"this PyTorch ({torch.__version__}) was built without {kind.upper()} support"
    return "PyTorch supports it, but finds no such device or no driver for it"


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


def check_precision(device: torch.device, precision: str) -> None:
    if precision == "fp32":
        return
    if not torch.amp.is_autocast_available(device.type):
        raise InputError(f"{device} has no mixed precision. Use precision=fp32.")
    if precision == "fp16" and device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        raise InputError(f"fp16 loss scaling needs fp64, which {hardware(device)} lacks. Use precision=bf16.")
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError(f"{hardware(device)} has no bf16. Use precision=fp16.")


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu", "mps")


def likes_channels_last(device: torch.device) -> bool:
    return device.type != "mps"


def pins_memory(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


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
def numerics(deterministic: bool, threads: int) -> Iterator[None]:
    """Set PyTorch's process-wide switches, and put them back afterwards."""
    flags: Any = torch.utils.deterministic
    cudnn = torch.backends.cudnn
    was_deterministic, had_threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    filled, benchmarked = flags.fill_uninitialized_memory, cudnn.benchmark
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.set_num_threads(threads)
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


def fault(error: BaseException) -> Literal["out of memory", "device lost"] | None:
    """Whether an exception is the device's doing rather than the program's."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return "out of memory"
    if "device-side assert" in text:  # an index out of range: the program's fault, and it would recur
        return None
    if isinstance(error, torch.AcceleratorError | DeviceGone) or any(sign in text for sign in _LOST):
        return "device lost"
    return None


def ipex_version() -> str | None:
    try:
        return importlib.metadata.version("intel-extension-for-pytorch")
    except importlib.metadata.PackageNotFoundError:
        return None


def why_no_ipex(device: torch.device) -> str | None:
    """Judged from metadata alone: on the wrong torch, importing IPEX ends the process."""
    if device.type not in ("cpu", "xpu"):
        return f"IPEX works on cpu and xpu, not on {device}."
    steps = IPEX_XPU if device.type == "xpu" else IPEX_CPU
    if (version := ipex_version()) is None:
        return f"intel-extension-for-pytorch is not installed.\n{steps}"
    if (wanted := version.split(".")[:2]) != torch.__version__.split(".")[:2]:
        return f"IPEX {version} needs torch {'.'.join(wanted)}, and this is {torch.__version__}.\n{steps}"
    if device.type == "xpu" and "xpu" not in version:
        return f"IPEX {version} is the CPU build.\n{steps}"
    return None


def ipex_optimize(module: torch.nn.Module, optimizer: torch.optim.Optimizer, precision: str) -> torch.optim.Optimizer:
    """Rework the module in place, and return the optimizer that now trains it."""
    import intel_extension_for_pytorch as ipex

    # Weights stay fp32, as everywhere. Packed for fp32 and then run in bf16, they would corrupt the heap.
    packing = {} if precision == "fp32" else {"weights_prepack": False}
    return ipex.optimize(module, optimizer=optimizer, inplace=True, **packing)[1]


def survey() -> Iterator[str]:
    """For each kind of device, what is there or how to get it."""
    instructions = torch.backends.cpu.get_cpu_capability()
    yield f"cpu: {hardware(CPU)}, {cores()} cores, {instructions}"
    for kind in dict.fromkeys([*INSTALL, resolve("auto").type]):
        if reason := why_absent(kind):
            yield f"{kind}: not available: {reason}.\n  {INSTALL[kind]}"
        elif kind != "cpu":
            for index in range(torch.get_device_module(kind).device_count()):
                yield f"{kind}:{index}: {hardware(torch.device(kind, index))}"
    reason = why_no_ipex(CPU)
    yield f"\nipex: {reason.splitlines()[0] if reason else f'{ipex_version()} is ready.'}"
    yield "  Intel has retired IPEX, and device=xpu needs only PyTorch. For ipex=true all the same:"
    yield f"  On cpu: {IPEX_CPU}\n  On xpu: {IPEX_XPU}"
