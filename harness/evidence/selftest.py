"""`doctor --test`: the promise, tried on this machine's device."""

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
from harness.evidence import throughput
from harness.evidence.compare import Trace, compare
from harness.launch import process, scratch, single
from harness.record.folder import RunFolder
from harness.runtime.errors import RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.script import witness
from harness.training.trainer import Trainer

MODELS = {
    "MLP": ("experiment=mlp_cifar10", "optimizer=adamw", "model.dropout=0.1", "data.val_fraction=0"),
    "ResNet-20": ("experiment=resnet20_cifar10",),
}
STEPS, SAVE_EVERY, KILL_AFTER = 8, 3, 5
HANG_SECONDS = 60.0


@dataclass(frozen=True)
class Machine:
    device: str
    hardware: str
    driver: str | None
    precisions: list[str]


@dataclass(frozen=True)
class Check:
    name: str
    precision: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class _Job:
    config: Config
    folder: RunFolder
    after_step: Callable[[Trainer], object] | None = None


def machine(name: str) -> Machine:
    return process.call(functools.partial(_machine, name))


def _machine(name: str) -> Machine:
    devices.select(device := devices.resolve(name))
    return Machine(str(device), devices.hardware(device), devices.driver(device), capabilities.precisions(device))


def run(found: Machine, say: Callable[[str], object]) -> list[Check]:
    """Where it cannot be forked, a process takes many seconds to start, so each does all the jobs that it can."""
    process.preload()
    with tempfile.TemporaryDirectory(prefix="harness-doctor-") as temporary:
        _write_images(root := Path(temporary))
        os.environ["XDG_CACHE_HOME"] = temporary  # or the decoded images would stay in the user's cache

        def config(*overrides: str, device: str = found.device, stop_at: int | None = None) -> Config:
            common = [override("data.root", temporary), f"device={device}", "data.batch_size=8", "eval.test=false"]
            composed = Composer().config([*common, f"trainer.max_steps={STEPS}", *overrides])
            return scratch.quiet(composed, stop_at, SAVE_EVERY)

        def job(name: str, settings: Config) -> _Job:
            return _Job(settings, scratch.new_run(root / name, settings))

        cases = {
            (model, precision): config(*overrides, f"precision={precision}")
            for precision in found.precisions
            for model, overrides in MODELS.items()
        }
        straight = {case: job(f"straight {case}", settings) for case, settings in cases.items()}
        killed = {case: job(f"killed {case}", settings) for case, settings in cases.items()}
        moved = job("moved", config(*MODELS["MLP"], stop_at=2))
        on_cpu = _Job(config(*MODELS["MLP"], device="cpu", stop_at=4), moved.folder)
        back = _Job(config(*MODELS["MLP"]), moved.folder, _require_state_on_device)

        say(f"Training {len(cases)} short runs straight through.")
        _in_one_process([*straight.values(), moved, on_cpu], root)
        say(f"Training them again, killed after step {KILL_AFTER}.")
        for one in killed.values():
            _in_one_process([_Job(one.config, one.folder, _kill)], root)
        say("Resuming them.")
        _in_one_process([*killed.values(), back], root)
        checks = [_resumed(*case, straight[case].folder, killed[case].folder) for case in cases]
        checks.append(_moved(moved.folder))
        say("Timing ResNet-50.")
        return [*checks, _timed(root, found)]


def _write_images(root: Path) -> None:
    """Noise in CIFAR-10's binary format, so that the images take the path that real ones do."""
    (folder := root / "cifar-10-batches-bin").mkdir()
    draw = np.random.RandomState(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = draw.randint(256, size=(64, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")


def _in_one_process(jobs: Sequence[_Job], root: Path) -> None:
    child = process.Child(functools.partial(_train, jobs), process.shared_heartbeat(), root / "log")
    if child.wait(HANG_SECONDS, lambda: 0).state == "stopped":
        raise KeyboardInterrupt


def _train(jobs: Sequence[_Job], heartbeat: Heartbeat) -> None:
    for job in jobs:
        heartbeat.device = b""
        work = functools.partial(single.attempt, job.folder, job.config, heartbeat, job.after_step, quiet=True)
        if process.reported(work).status > 128:
            raise KeyboardInterrupt


def _kill(trainer: Trainer) -> None:
    if trainer.run.step == KILL_AFTER:
        witness.kill(trainer.run)


def _require_state_on_device(trainer: Trainer) -> None:
    for optimizer in trainer.run.state.of_kind("optimizer").values():
        for key, value in (item for state in optimizer.state.values() for item in state.items()):
            if key != "step" and torch.is_tensor(value) and value.device != trainer.device:
                raise RunError(f"the optimizer's {key} is on {value.device}")


def _unfinished(folder: RunFolder) -> str | None:
    if not (attempts := folder.history()):
        return "it did not start"
    return None if attempts[-1].state == "finished" else attempts[-1].cause or "its process died"


def _seams(folder: RunFolder) -> list[str | None]:
    return [one.seam.verdict if one.seam else None for one in folder.history()]


def _resumed(model: str, precision: str, straight: RunFolder, killed: RunFolder) -> Check:
    name = f"{model} killed and resumed"
    if problem := _unfinished(straight) or _unfinished(killed):
        return Check(name, precision, False, problem)
    comparison, seam = compare(Trace.of(straight), Trace.of(killed)), _seams(killed)[-1]
    passed = comparison.step is None and STEPS in comparison.states and seam == "exact"
    return Check(name, precision, passed, f"seam {seam}; {comparison}")


def _moved(folder: RunFolder) -> Check:
    name = "MLP moved to the CPU and back"
    if problem := _unfinished(folder):
        return Check(name, "fp32", False, problem)
    attempts = folder.history()
    passed = [one.start_step for one in attempts] == [0, 2, 4] and "broken" not in _seams(folder)
    route = " > ".join(f"{one.device} from step {one.start_step}" for one in attempts)
    return Check(name, "fp32", passed, f"{route}; the optimizer's state is on the device")


def _timed(root: Path, found: Machine) -> Check:
    try:
        speed = process.call(functools.partial(throughput.measure, root, found.device))
    except RunError as problem:
        return Check("ResNet-50 timed", "auto", False, str(problem))
    detail = f"{speed.harness:,.1f} images/s; a plain loop {speed.plain:,.1f}; {speed.size} px, batch {speed.batch}"
    return Check("ResNet-50 timed", speed.precision, True, detail)
