"""These checks make the device itself fail in a supervised run, and see what the harness makes of that."""

import dataclasses

import torch
import torch.nn.functional as F

from harness.checkpoint import store
from harness.evidence.doctor import resumes, selftest
from harness.evidence.doctor.bench import SMALL_MLP, Bench
from harness.evidence.doctor.results import Finding
from harness.evidence.doctor.selftest import Job
from harness.training.trainer import Trainer

FAULT_AFTER = selftest.KILL_AFTER
# One request that no machine can meet. To fill the memory bit by bit would starve the other programs that use it.
TOO_MANY_BYTES = 1 << 48


def out_of_memory(bench: Bench) -> Finding:
    """Have the device's allocator refuse a request. The run must go on from its checkpoint with split batches."""
    rerun = bench.rerun("run", *SMALL_MLP, "model.dropout=0")
    ending = bench.supervise(rerun, _exhaust_memory, max_micro_batches=2)
    attempts = rerun.folder.history()
    if ending.state != "finished":
        return Finding("failed", f"the run did not recover: {ending.cause}")
    if len(attempts) == 1:
        return Finding("failed", "the allocator granted 256 TiB, so nothing was tested")
    first, last = attempts[0], attempts[-1]
    seam = last.seam.verdict if last.seam else None
    parts = last.numerics["trainer.micro_batches"]
    recovered = (len(attempts), last.start_step, parts) == (2, selftest.SAVE_EVERY, 2) and seam == "close"
    fault = str(first.cause).partition(":")[0]
    detail = f"{fault} after step {first.end_step}; went on from step {last.start_step} in {parts} micro-batches"
    return Finding("passed" if recovered else "failed", f"{detail}; seam {seam}")


def _exhaust_memory(trainer: Trainer) -> None:
    if trainer.run.step == FAULT_AFTER and trainer.config.trainer.micro_batches == 1:
        trainer.run.flush()  # the rows that the next attempt is to repeat
        torch.empty(TOO_MANY_BYTES, dtype=torch.uint8, device=trainer.device)


def device_side_assert(bench: Bench) -> Finding:
    """Queue a kernel with an index out of range. Nothing may be saved after it, and the resume must be exact."""
    if bench.kind == "cpu":
        return Finding("not applicable", "the CPU has no device-side asserts")
    straight = bench.rerun("straight", *SMALL_MLP)
    hit = bench.rerun("hit", *SMALL_MLP)
    ending = bench.supervise(hit, _index_out_of_range, max_restarts=0)
    if ending.state == "finished":
        return Finding("not applicable", "the device does not check indices")
    if not (hit.folder.path / "asserted").exists():
        return Finding("failed", f"the run ended before the assert: {ending.cause}")
    if ending.cause.startswith("IndexError"):
        return Finding("not applicable", "the device raises an ordinary IndexError, and goes on working")
    saved = store.steps(hit.folder.checkpoints)
    if saved != [selftest.SAVE_EVERY]:
        return Finding("failed", f"after the assert, the checkpoints are those of steps {saved}")
    bench.train(Job(hit), Job(straight))
    finding = resumes.compared(straight, hit)
    return dataclasses.replace(finding, detail=f'the attempt ended with "{ending.cause}"; {finding.detail}')


def _index_out_of_range(trainer: Trainer) -> None:
    if trainer.run.step == FAULT_AFTER:
        trainer.run.flush()  # the rows that the resume is to repeat
        table = torch.zeros(2, 2, device=trainer.device)
        index = torch.full((1,), len(table), device=trainer.device)
        (trainer.run.options.folder.path / "asserted").touch()
        F.embedding(index, table)  # nothing waits for it, so the error comes from a later call, as in a real run
