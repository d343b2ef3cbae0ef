"""These measurements say what a step, a save and a crash cost on the device. They are reported, and not judged."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.checkpoint import store
from harness.evidence.doctor import selftest, throughput
from harness.evidence.doctor.bench import Bench, resnet50
from harness.evidence.doctor.results import Finding
from harness.evidence.doctor.throughput import PlainLoop, Steps
from harness.runtime.errors import RunError
from harness.runtime.hardware import devices
from harness.training.trainer import Trainer

TURNS = 3
TURN_SECONDS = 0.7
LONGEST_WRITE_SECONDS = 60.0
_SAVED_LAYERS = 9
_ENDLESS = "trainer.max_steps=100000000"


def _measured(recipe: Sequence[str], bench: Bench, measurement: Callable[[Trainer], Steps[Finding]]) -> Finding:
    return throughput.beside_trainer(bench.rerun("run", *recipe, _ENDLESS), measurement)


def step_times(recipe: Sequence[str], bench: Bench) -> Finding:
    """Time the trainer's step beside a tuned script's, and beside that script's under deterministic algorithms.

    The script has the trainer's memory format, autocast and fused optimizer, lets cuDNN search for its fastest
    kernels, and neither loads nor logs anything.
    """
    return _measured(recipe, bench, _take_turns)


def graph_step_times(bench: Bench) -> Finding:
    """Time ResNet-20 as `step_times` does, with the trainer's step replayed as a CUDA graph and the script's not."""
    if bench.kind != "cuda":
        return Finding("not applicable", f"{bench.kind} has no CUDA graphs")
    return step_times([*selftest.MODELS["ResNet-20"], "data.batch_size=128", "trainer.cuda_graph=true"], bench)


def _take_turns(trainer: Trainer) -> Steps[Finding]:
    script = PlainLoop(trainer)
    turns = []
    for _ in range(TURNS):
        in_trainer = yield from throughput.seconds_per_step(trainer.device, TURN_SECONDS)
        deterministic = script.seconds_per_step(TURN_SECONDS)
        with devices.numerics(deterministic=False, threads=None):
            turns.append((in_trainer, script.seconds_per_step(TURN_SECONDS), deterministic))
    ours, tuned, deterministic = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    detail = f"{ours:,.2f} ms, which is {ours / tuned:.2f} times a tuned script's {tuned:,.2f} ms"
    detail += f"; that script takes {deterministic:,.2f} ms under determinism"
    figures = {"step_ms": ours, "tuned_script_ms": tuned, "deterministic_script_ms": deterministic}
    return Finding("measured", detail, figures)


def large_save(bench: Bench) -> Finding:
    """Time how long a save of a large MLP with AdamW stalls the loop, and the steps that run while it is written."""
    widths = [bench.sizes.saved_width] * _SAVED_LAYERS
    recipe = [f"model.hidden={widths}", "optimizer=adamw", "optimizer.lr=1e-6", "data.val_samples=0"]
    return _measured(recipe, bench, _save_twice)


def _save_twice(trainer: Trainer) -> Steps[Finding]:
    trainer.run.flush()  # the checkpoint of step 0
    usual = yield from throughput.seconds_per_step(trainer.device, TURNS * TURN_SECONDS)
    first_stall, _, _ = yield from _save(trainer)  # this one also allocates the host's buffers
    stall, writing, steps = yield from _save(trainer)
    size = sum(path.stat().st_size for path in trainer.run.options.folder.checkpoints.rglob("*.safetensors"))
    slowdown = writing / steps / usual
    detail = (
        f"{size / 2**20:,.0f} MiB stall the loop for {1e3 * stall:,.0f} ms, and {1e3 * first_stall:,.0f} ms at first"
    )
    detail += f"; for the next {writing:.1f} s a step takes {slowdown:.2f} times its usual {1e3 * usual:,.2f} ms"
    figures = {"bytes": size, "stall_ms": 1e3 * stall, "first_stall_ms": 1e3 * first_stall}
    figures |= {"write_seconds": writing, "step_ms": 1e3 * usual, "slowdown": slowdown}
    return Finding("measured", detail, figures)


def _save(trainer: Trainer) -> Steps[tuple[float, float, int]]:
    """Save, and train until that is committed. Return the stall, and the seconds and the number of those steps."""
    run = trainer.run
    saved_step = run.step
    checkpoint = store.path_of(run.options.folder.checkpoints, saved_step)
    devices.synchronize(trainer.device)
    began = time.perf_counter()
    run.save()
    stall_ended = time.perf_counter()
    while run.step == saved_step or not checkpoint.exists():
        if time.perf_counter() - stall_ended > LONGEST_WRITE_SECONDS:
            raise RunError(f"the checkpoint was not written within {LONGEST_WRITE_SECONDS:.0f} s")
        yield
    devices.synchronize(trainer.device)
    writing = time.perf_counter() - stall_ended
    run.flush()
    return stall_ended - began, writing, run.step - saved_step


def crash_to_next_step(bench: Bench) -> Finding:
    """Time ResNet-50 from a kill until the attempt that the supervisor starts has finished its first step."""
    rerun = bench.rerun("run", *resnet50(bench.sizes), f"trainer.max_steps={selftest.KILL_AFTER + 1}")
    killed = bench.folder / "killed"
    stepped = bench.folder / "stepped"
    ending = bench.supervise(rerun, functools.partial(_note_times, killed, stepped))
    if ending.state != "finished":
        raise RunError(ending.cause)
    seconds = float(stepped.read_text()) - float(killed.read_text())
    detail = f"{seconds:.1f} s from the kill to the end of the next attempt's first step"
    return Finding("measured", detail, {"seconds": seconds})


def _note_times(killed: Path, stepped: Path, trainer: Trainer) -> None:
    if killed.exists() and not stepped.exists():
        devices.synchronize(trainer.device)
        stepped.write_text(str(time.time()))
    elif trainer.run.step == selftest.KILL_AFTER and not killed.exists():
        trainer.run.flush()
        killed.write_text(str(time.time()))
        selftest.kill(trainer)
