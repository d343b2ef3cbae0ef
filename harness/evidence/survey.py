"""This module does `doctor`: it says which devices this machine has, and how to get the others working."""

from collections.abc import Iterator

import torch

from harness.runtime.hardware import devices, ipex


def lines() -> Iterator[str]:
    """Yield the lines of the survey: the CPU, each kind of accelerator, and IPEX."""
    yield f"device=auto chooses {devices.resolve('auto')}."
    yield f"cpu: {devices.hardware(devices.CPU)}, {devices.cores()} cores, {torch.backends.cpu.get_cpu_capability()}"
    for kind in dict.fromkeys([*devices.KINDS, devices.resolve("auto").type]):
        if kind == "cpu":
            continue
        if reason := devices.why_absent(kind):
            yield f"{kind}: not available: {reason}."
        else:
            for index in range(torch.get_device_module(kind).device_count()):
                yield f"{kind}:{index}: {devices.hardware(torch.device(kind, index))}"
        if remedy := devices.remedy(kind):
            yield "  " + remedy.replace("\n", "\n  ")
    reason = ipex.why_unusable(devices.CPU)
    state = reason.splitlines()[0] if reason else f"{ipex.version()} is ready."
    yield f"\nipex: {state}"
    yield "  Intel has retired IPEX, and device=xpu needs only PyTorch. For ipex=true all the same:"
    yield f"  On cpu: {ipex.INSTALL_CPU}\n  On xpu: {ipex.INSTALL_XPU}"
