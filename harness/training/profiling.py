"""This module implements `trainer.profile`, which writes a `torch.profiler` trace of a few steps."""

from pathlib import Path

import torch
from torch import profiler

from harness.runtime import console

WARM_UP_STEPS = 3  # these choose kernels, compile, and fill the allocator's pools
RECORDED_STEPS = 5
_LISTED_OPERATORS = 5


class StepProfiler:
    """A StepProfiler records the steps that follow an attempt's first few, and writes their trace to `path`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path = path
        activities = [profiler.ProfilerActivity.CPU]
        on_device = getattr(profiler.ProfilerActivity, device.type.upper(), None)
        self._times_device = device.type != "cpu" and on_device in profiler.supported_activities()
        if on_device and self._times_device:
            activities.append(on_device)
        self._profile = profiler.profile(activities=activities, record_shapes=True)
        self._steps = 0

    def after_step(self) -> None:
        """Count a step, and begin or end the recording if it is time to."""
        self._steps += 1
        if self._steps == WARM_UP_STEPS:
            self._profile.start()
        elif self._steps == WARM_UP_STEPS + RECORDED_STEPS:
            self._write()

    def close(self) -> None:
        """Write what has been recorded, if training has ended before the recording did."""
        if WARM_UP_STEPS < self._steps < WARM_UP_STEPS + RECORDED_STEPS:
            self._write()
        elif self._steps <= WARM_UP_STEPS:
            if self._steps == WARM_UP_STEPS:
                self._profile.stop()
            console.warn(f"trainer.profile wrote no trace, since it skips {WARM_UP_STEPS} steps. Train for longer.")

    def _write(self) -> None:
        self._profile.stop()
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(self._path))
        except (OSError, RuntimeError) as problem:
            console.warn(f"Could not write the trace {self._path}: {problem}")
            return
        steps = console.count(self._steps - WARM_UP_STEPS, "step")
        console.say(f"Wrote a trace of {steps} to {self._path}. Of the operators' time: {self._dearest_operators()}")

    def _dearest_operators(self) -> str:
        """Return the operators that took the most time, each with its share."""
        times = {
            event.key: event.self_device_time_total if self._times_device else event.self_cpu_time_total
            for event in self._profile.key_averages()
            if event.device_type == torch.autograd.DeviceType.CPU  # a kernel's time is counted with its operator
        }
        total = sum(times.values()) or 1
        dearest = sorted(times, key=times.__getitem__, reverse=True)[:_LISTED_OPERATORS]
        return ", ".join(f"{name} {times[name] / total:.0%}" for name in dearest)
