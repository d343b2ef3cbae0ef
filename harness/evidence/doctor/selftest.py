"""This module does `doctor --test`: it trains, kills and resumes small runs on a device, and compares their bits."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from harness.config.compose import Composer
from harness.config.schema import Config
from harness.config.settings import override
from harness.evidence.compare import Trace, compare
from harness.evidence.doctor import throughput
from harness.launch import process
from harness.launch.rerun import Rerun
from harness.launch.supervision.forked_child import ForkedChild
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime.errors import RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.script import state_recorder
from harness.training.trainer import Trainer

MODELS = {
    "MLP": ("experiment=mlp_cifar10", "optimizer=adamw", "model.dropout=0.1", "data.val_fraction=0"),
    "ResNet-20": ("experiment=resnet20_cifar10",),
}
STEPS = 8
SAVE_EVERY = 3
KILL_AFTER = 5
HANG_SECONDS = 60.0


@dataclass(frozen=True)
class Machine:
    """A Machine describes the device under test. Its fields are JSON keys."""

    device: str
    hardware: str
    driver: str | None
    precisions: list[str]


@dataclass(frozen=True)
class Check:
    """A Check is one line of the test's result. Its fields are JSON keys."""

    name: str
    precision: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Job:
    """A Job is one attempt at a scratch run."""

    rerun: Rerun
    stop_at: int | None = None
    after_step: Callable[[Trainer], object] | None = None

    def attempt(self, heartbeat: Heartbeat, ranks: Ranks | None = None) -> None:
        """Make the attempt in this process."""
        heartbeat.handover.device = b""
        self.rerun.attempt_here(heartbeat, self.stop_at, SAVE_EVERY, self.after_step, ranks)


def machine(name: str) -> Machine:
    """Describe the named device. A child process looks at it, so that this one can still fork."""
    return process.call(functools.partial(describe, name))


def describe(name: str) -> Machine:
    """Describe the named device from this process, which thereby touches it."""
    device = devices.resolve(name)
    devices.select(device)
    return Machine(str(device), devices.hardware(device), devices.driver(device), capabilities.precisions(device))


def run(tested: Machine, say: Callable[[str], object]) -> list[Check]:
    """Run every check on the machine's device, and report progress through `say`."""
    process.preload()
    with tempfile.TemporaryDirectory(prefix="harness-doctor-") as temporary:
        root = Path(temporary)
        write_images(root)
        os.environ["XDG_CACHE_HOME"] = temporary  # or the decoded images would stay in the user's cache

        def config(*overrides: str, device: str = tested.device) -> Config:
            return short_run(root, device, *overrides)

        cases = {
            (model, precision): config(*overrides, f"precision={precision}")
            for precision in tested.precisions
            for model, overrides in MODELS.items()
        }
        straight = {case: Rerun(root / f"straight {case}", settings) for case, settings in cases.items()}
        killed = {case: Rerun(root / f"killed {case}", settings) for case, settings in cases.items()}
        # These two share a folder, so that one run moves between the devices.
        moved = Rerun(root / "moved", config(*MODELS["MLP"]))
        on_cpu = Rerun(root / "moved", config(*MODELS["MLP"], device="cpu"))

        say(f"Training {len(cases)} short runs straight through.")
        _in_one_process([*map(Job, straight.values()), Job(moved, stop_at=2), Job(on_cpu, stop_at=4)], root)
        say(f"Training them again, killed after step {KILL_AFTER}.")
        for rerun in killed.values():
            _in_one_process([Job(rerun, after_step=kill)], root)
        say("Resuming them.")
        _in_one_process([*map(Job, killed.values()), Job(moved, after_step=require_state_on_device)], root)
        checks = [check_resumed(*case, straight[case].folder, killed[case].folder) for case in cases]
        checks.append(check_moved(moved.folder))
        say("Timing ResNet-50.")
        return [*checks, _timed(root, tested)]


def short_run(root: Path, device: str, *overrides: str) -> Config:
    """Return the config of a run of a few small steps, whose images lie in `root`."""
    common = [override("data.root", str(root)), f"device={device}", "data.batch_size=8", "eval.test=false"]
    return Composer().config([*common, f"trainer.max_steps={STEPS}", *overrides])


def write_images(root: Path, in_each_file: int = 64) -> None:
    """Write noise in CIFAR-10's binary format, so that the images are loaded as real ones are."""
    folder = root / "cifar-10-batches-bin"
    folder.mkdir()
    generator = np.random.RandomState(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = generator.randint(256, size=(in_each_file, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")


def _in_one_process(jobs: Sequence[Job], root: Path) -> None:
    """Do the jobs in one child, because a process that cannot be forked takes many seconds to start."""
    in_child(functools.partial(_train, jobs), root)


def in_child(work: Callable[[Heartbeat], object], root: Path) -> Ending:
    """Do the work in a child process, which is ended if it hangs, and return how it ended."""
    ending = ForkedChild(work, process.shared_heartbeat(), root / "log").wait(HANG_SECONDS, lambda: 0)
    if ending.state == "stopped":
        raise KeyboardInterrupt
    return ending


def _train(jobs: Sequence[Job], heartbeat: Heartbeat) -> None:
    for job in jobs:
        if process.reported(functools.partial(job.attempt, heartbeat)).status > 128:
            raise KeyboardInterrupt


def kill(trainer: Trainer) -> None:
    """Die as from `kill -9` after step `KILL_AFTER`."""
    if trainer.run.step == KILL_AFTER:
        state_recorder.kill(trainer.run)


def require_state_on_device(trainer: Trainer) -> None:
    """Raise if a restore has left some of an optimizer's state on another device."""
    for optimizer in trainer.run.state.of_kind("optimizer").values():
        for key, value in (item for state in optimizer.state.values() for item in state.items()):
            if key != "step" and torch.is_tensor(value) and value.device != trainer.device:
                raise RunError(f"the optimizer's {key} is on {value.device}")


def unfinished(folder: RunFolder) -> str | None:
    """Return why a run did not finish, or None if it did."""
    attempts = folder.history()
    if not attempts:
        return "it did not start"
    return None if attempts[-1].state == "finished" else attempts[-1].cause or "its process died"


def _seams(folder: RunFolder) -> list[str | None]:
    return [attempt.seam.verdict if attempt.seam else None for attempt in folder.history()]


def check_resumed(model: str, precision: str, straight: RunFolder, killed: RunFolder) -> Check:
    """Check that the killed run has an exact seam, and the same curve and final state as the straight one."""
    name = f"{model} killed and resumed"
    if problem := unfinished(straight) or unfinished(killed):
        return Check(name, precision, False, problem)
    comparison = compare(Trace.of(straight), Trace.of(killed))
    seam = _seams(killed)[-1]
    passed = comparison.identical and STEPS in comparison.states and seam == "exact"
    return Check(name, precision, passed, f"seam {seam}; {comparison}")


def check_moved(folder: RunFolder) -> Check:
    """Check that a run went from the device to the CPU and back without a broken seam."""
    name = "MLP moved to the CPU and back"
    if problem := unfinished(folder):
        return Check(name, "fp32", False, problem)
    attempts = folder.history()
    passed = [attempt.start_step for attempt in attempts] == [0, 2, 4] and "broken" not in _seams(folder)
    route = " > ".join(f"{attempt.device} from step {attempt.start_step}" for attempt in attempts)
    return Check(name, "fp32", passed, f"{route}; the optimizer's state is on the device")


def _timed(root: Path, tested: Machine) -> Check:
    """Time ResNet-50. The check fails only if it cannot be trained."""
    try:
        speed = process.call(functools.partial(throughput.measure, root, tested.device))
    except RunError as problem:
        return Check("ResNet-50 timed", "auto", False, str(problem))
    detail = f"{speed.harness:,.1f} images/s; a plain loop {speed.plain:,.1f}; {speed.size} px, batch {speed.batch}"
    return Check("ResNet-50 timed", speed.precision, True, detail)
