"""These checks kill and resume runs of many kinds, and compare their bits with those of a straight run."""

import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.evidence.doctor import own_script as script
from harness.evidence.doctor import selftest
from harness.evidence.doctor.bench import SMALL_MLP, Bench
from harness.evidence.doctor.results import Finding
from harness.evidence.doctor.selftest import Job
from harness.launch.rerun import Rerun, Script
from harness.runtime.errors import InputError, RunError
from harness.runtime.hardware import devices
from harness.training.trainer import Trainer

WORKERS = 2


def killed_and_resumed(
    recipe: Sequence[str], bench: Bench, as_rank: bool = False, if_killed: Sequence[str] = ()
) -> Finding:
    """Train the recipe straight, and again with a kill. The resume has a process of its own.

    `if_killed` lists overrides that only the killed run gets, and that must change no bit.
    """
    straight = bench.rerun("straight", *recipe)
    killed = bench.rerun("killed", *recipe, *if_killed)
    bench.train(Job(straight), Job(killed, after_step=selftest.kill), as_rank=as_rank)
    bench.train(Job(killed), as_rank=as_rank)
    return compared(straight, killed)


def compared(straight: Rerun, interrupted: Rerun) -> Finding:
    """Require an exact seam of the interrupted run, and the straight run's curve and final state."""
    return Finding.of(selftest.check_resumed("", "", straight.folder, interrupted.folder))


def with_workers(recipe: Sequence[str], bench: Bench) -> Finding:
    """Compare a run that loads its own samples with a killed one whose workers load and augment them."""
    straight = bench.rerun("straight", *recipe)
    killed = bench.rerun("killed", *recipe, f"data.workers={WORKERS}")
    bench.train(Job(straight), Job(killed, after_step=selftest.kill))
    bench.train(Job(killed, after_step=_require_workers))
    return compared(straight, killed)


def _require_workers(trainer: Trainer) -> None:
    if trainer.run.step == selftest.KILL_AFTER and len(multiprocessing.active_children()) < WORKERS:
        raise RunError("the loader's workers are not running")


def as_a_graph(bench: Bench) -> Finding:
    """Compare an eager run with a killed one whose steps are replayed as a CUDA graph."""
    if bench.kind != "cuda":
        return Finding("not applicable", f"{bench.kind} has no CUDA graphs")
    return killed_and_resumed(selftest.MODELS["ResNet-20"], bench, if_killed=["trainer.cuda_graph=true"])


def compiled(bench: Bench) -> Finding:
    """Resume a compiled run as a new machine would, with nothing in the caches of Inductor and Triton."""
    if bench.kind not in ("cpu", *devices.KINDS):
        return Finding("not applicable", f"torch.compile generates no code for {bench.kind}")
    recipe = (*SMALL_MLP, "model.batch_norm=true", "trainer.compile=true")
    straight = bench.rerun("straight", *recipe)
    killed = bench.rerun("killed", *recipe)
    with straight.own_compile_cache():
        bench.train(Job(straight), Job(killed, after_step=selftest.kill))
    with killed.own_compile_cache():
        bench.train(Job(killed))
        if not any(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.py")):
            return Finding("failed", "the resume generated no code into its new cache, so it was not compiled afresh")
    return compared(straight, killed)


def on_one_rank(strategy: str, bench: Bench) -> Finding:
    """Kill and resume under DDP or FSDP, in a process group of one with the device's own backend."""
    device = torch.device(bench.machine.device)
    if not torch.distributed.is_available():
        return Finding("not applicable", "this PyTorch was built without torch.distributed")
    try:
        backend = devices.backend(device)
    except InputError:
        return Finding("not applicable", f"{bench.kind} has no distributed backend")
    if not torch.distributed.is_backend_available(backend):
        return Finding("not applicable", f"this PyTorch was built without {backend}")
    # The rank's local number selects its device. Port 0 is any that is free.
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(device.index or 0), LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    if sys.platform == "linux":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    recipe = (*SMALL_MLP, f"strategy={strategy}", f"device={bench.kind}", "trainer.clip_norm=1")
    finding = killed_and_resumed(recipe, bench, as_rank=True)
    return dataclasses.replace(finding, detail=f"over {backend}; {finding.detail}")


def own_script(bench: Bench) -> Finding:
    """Kill and resume a script that has its own loop, in new interpreters, as `drill` does."""
    argv = ["-m", script.__name__, str(bench.folder / "unused"), bench.machine.device, str(selftest.STEPS)]
    straight = Rerun(bench.folder / "straight", Script(argv))
    killed = Rerun(bench.folder / "killed", Script(argv))
    for rerun, kills in ((straight, []), (killed, [selftest.KILL_AFTER])):
        rerun.folder.path.parent.mkdir()
        rerun.train_to(None, every_steps=selftest.SAVE_EVERY, watch={"kills": kills})
    return compared(straight, killed)


def to_the_cpu_and_back(bench: Bench) -> Finding:
    """Move one run from the device to the CPU and back."""
    if bench.kind == "cpu":
        return Finding("not applicable", "the device is the CPU")
    on_device = bench.rerun("moved", *selftest.MODELS["MLP"])
    on_cpu = bench.rerun("moved", *selftest.MODELS["MLP"], "device=cpu")
    bench.train(Job(on_device, stop_at=2), Job(on_cpu, stop_at=4))
    bench.train(Job(on_device, after_step=selftest.require_state_on_device))
    return Finding.of(selftest.check_moved(on_device.folder))
