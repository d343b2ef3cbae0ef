"""This module lists the checks of `doctor --test --full`, and runs them within eight minutes.

Each check has a process and a folder of its own, so that no failure, crash or hang reaches the next. This process never
touches the device, so those can be forked.
"""

import contextlib
import datetime
import importlib.metadata
import math
import os
import platform
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from harness.evidence.doctor import bench as recipes
from harness.evidence.doctor import faults, resumes, selftest, timings
from harness.evidence.doctor.bench import Bench, Sizes
from harness.evidence.doctor.results import Finding, Report, Result
from harness.evidence.doctor.selftest import Machine
from harness.launch import process
from harness.record.ending import cause_of_exit, ending_of
from harness.runtime import console
from harness.runtime.errors import HarnessError, RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.version import __version__

SECONDS = 8 * 60.0
SPARE_SECONDS = 20.0  # for ending the last check and removing the scratch files
CHECK_SECONDS = 90.0
_ROOMY_BYTES = 15 << 30  # a GPU of this size holds ResNet-50's larger batch in any precision
_SHOWN_LINES = 30  # of a failed check's output


@dataclass(frozen=True)
class _Check:
    """A _Check is one row of the table, before it has run."""

    name: str
    precision: str
    find: Callable[[Bench], Finding]
    patient: bool = False  # whether it may take all the time that is left


@dataclass(frozen=True)
class _Device:
    """A _Device is what a child process has found out about the device."""

    machine: Machine
    fastest: str  # the precision that `precision=auto` chooses
    sizes: Sizes
    libraries: dict[str, str]


def _checks(device: _Device) -> list[_Check]:
    """Return the checks, in the order in which they run."""
    sizes = device.sizes
    fastest = device.fastest
    attention = recipes.language_model("Transformer", sizes)
    lstm = recipes.language_model("Lstm", sizes)
    segmentation = recipes.segmentation(sizes)
    sequences = f"batch {sizes.sequence_batch}, {sizes.tokens} tokens, width {sizes.width}"
    timed = {
        f"ResNet-50 (batch {sizes.image_batch}, {sizes.image_size} px)": (fastest, recipes.resnet50(sizes)),
        f"attention ({sequences})": (fastest, attention),
        f"the stacked LSTM ({sequences})": ("fp32", lstm),
        "the default MLP (batch 32)": ("fp32", ["data.batch_size=32", "data.samples=32000", "data.val_samples=0"]),
    }

    def resume(name: str, precision: str, recipe: list[str] | tuple[str, ...]) -> _Check:
        return _Check(f"Kill and resume: {name}", precision, partial(resumes.killed_and_resumed, recipe))

    return [
        *(
            resume(name, precision, recipe)
            for precision in capabilities.DTYPES
            for name, recipe in selftest.MODELS.items()
        ),
        # Each precision has attention kernels of its own.
        *(resume("attention", precision, attention) for precision in dict.fromkeys(["fp32", fastest])),
        resume("a stacked LSTM with dropout", "fp32", lstm),
        resume("segmentation, with pooling, padding and resizing", fastest, segmentation),
        _Check("Kill and resume: loader workers", "fp32", partial(resumes.with_workers, segmentation)),
        _Check("Kill and resume: an own script", "fp32", resumes.own_script),
        _Check("Kill and resume: DDP on one rank", "fp32", partial(resumes.on_one_rank, "ddp")),
        _Check("Kill and resume: FSDP on one rank", "fp32", partial(resumes.on_one_rank, "fsdp")),
        _Check("Kill and resume: ResNet-20 as a CUDA graph", fastest, resumes.as_a_graph),
        _Check("To the CPU and back", "fp32", resumes.to_the_cpu_and_back),
        _Check("A real out-of-memory", "fp32", faults.out_of_memory),
        _Check("A device-side assert", "fp32", faults.device_side_assert),
        *(
            _Check(f"Step time: {name}", precision, partial(timings.step_times, recipe))
            for name, (precision, recipe) in timed.items()
        ),
        _Check("Step time: ResNet-20 (batch 128) as a CUDA graph", fastest, timings.graph_step_times),
        _Check("A large save", "fp32", timings.large_save),
        _Check("Crash to next step: ResNet-50", fastest, timings.crash_to_next_step),
        # Nobody can say how long two compilations take, so they come last.
        _Check("Kill and resume: compiled, with an empty cache", "fp32", resumes.compiled, patient=True),
    ]


def run(device_name: str, show: Callable[[str], object], began: float) -> Report:
    """Run every check on the named device, and `show` each result as it comes. Time counts from `began`."""
    deadline = began + SECONDS - SPARE_SECONDS
    process.preload()
    device = _look_at(device_name)
    checks = _checks(device)
    show(f"Running {console.count(len(checks), 'check')} on {device.machine.device}: {device.machine.hardware}")
    results = []
    with tempfile.TemporaryDirectory(prefix="harness-doctor-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary)
        selftest.write_images(root, device.sizes.images_in_file)
        for number, check in enumerate(checks):
            bench = Bench(device.machine, device.sizes, root, root / str(number), check.precision)
            check_began = time.monotonic()
            limit = min(deadline - check_began, math.inf if check.patient else CHECK_SECONDS)
            finding = _finding_of(check, bench, limit)
            seconds = round(time.monotonic() - check_began, 1)
            results.append(
                Result(check.name, check.precision, finding.verdict, finding.detail, finding.figures, seconds)
            )
            show(str(results[-1]))
            if finding.verdict == "failed":
                _show_output(bench)
            shutil.rmtree(bench.folder, ignore_errors=True)
    versions = {"harness": __version__, "torch": str(torch.__version__), **device.libraries}
    versions |= {"python": platform.python_version(), "platform": platform.platform()}
    return Report(device.machine, versions, str(datetime.date.today()), round(time.monotonic() - began, 1), results)


def _look_at(name: str) -> _Device:
    """Describe the named device from a child process, since a driver that is stuck never answers."""
    with contextlib.closing(process.ChildCall(partial(_describe_or_error, name))) as child:
        try:
            described = child.result(CHECK_SECONDS)
        except process.NoResult:
            raise RunError(f"device={name} crashed or hung when it was asked for its name. Check its driver.") from None
    if isinstance(described, HarnessError):
        raise described
    return described


def _describe_or_error(name: str) -> _Device | HarnessError:
    try:
        machine = selftest.describe(name)
    except HarnessError as problem:
        return problem
    device = torch.device(machine.device)
    sizes = recipes.SMALL
    if device.type in devices.KINDS:
        is_roomy = getattr(devices.properties(device), "total_memory", 0) >= _ROOMY_BYTES
        sizes = recipes.LARGEST if is_roomy else recipes.LARGE
    return _Device(machine, capabilities.choose_precision(device, "auto"), sizes, _libraries(device))


def _libraries(device: torch.device) -> dict[str, str]:
    """Return the versions of the libraries that the device computes with, or for the CPU its threads."""
    if device.type == "cpu":
        return {"threads": str(torch.get_num_threads())}
    versions: dict[str, object] = {}
    if device.type == "cuda":
        versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "cuDNN": torch.backends.cudnn.version()}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["Triton"] = importlib.metadata.version("triton")
    return {name: str(version) for name, version in versions.items() if version}


def _finding_of(check: _Check, bench: Bench, seconds: float) -> Finding:
    """Run a check in a child process. After `seconds` that is killed, and the processes that it started die with it."""
    if check.precision not in bench.machine.precisions:
        return Finding("not applicable", f"the device cannot train in {check.precision} natively")
    if seconds <= 0:
        return Finding("not run", "the test's time was over")
    bench.folder.mkdir()
    child = process.ChildCall(partial(_find, check, bench))
    try:
        if not child.is_over(seconds):
            if seconds < CHECK_SECONDS:
                return Finding("not run", f"the test's time was over after {seconds:.0f} s of it")
            return Finding("failed", f"it was ended after {seconds:.0f} s")
        return child.result(seconds=0)
    except process.NoResult:
        child.process.join(1)
        return Finding("failed", f"its process died ({cause_of_exit(child.process.exitcode or 0)})")
    finally:
        child.close(seconds=5)


def _find(check: _Check, bench: Bench) -> Finding:
    """Run a check in this process, with its output and its temporary files in the scratch folder."""
    with open(bench.folder / "output", "ab") as output:
        for descriptor in (1, 2):  # the errors that the checks provoke would alarm, and drivers print them too
            os.dup2(output.fileno(), descriptor)
    # In a Windows console, the old streams can write to nothing but a console.
    sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
    tempfile.tempdir = str(bench.images)
    os.environ["XDG_CACHE_HOME"] = str(bench.images)  # or the decoded images would stay in the user's cache
    try:
        return check.find(bench)
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(error, HarnessError):
            traceback.print_exc()
        return Finding("failed", ending_of(error).cause)
    finally:
        sys.stdout.flush()


def _show_output(bench: Bench) -> None:
    """Show the end of what a failed check printed."""
    with contextlib.suppress(OSError):
        lines = (bench.folder / "output").read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
        if lines:
            console.warn("That check's output ended with:\n" + "\n".join(f"    {line}" for line in lines))
