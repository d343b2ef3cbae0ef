import os
import signal
from pathlib import Path

import torch

from support import (
    assert_same,
    harness,
    own_loop,
    rows,
    status,
    tiny,
)


def test_a_torn_last_line_in_any_log_is_repaired(straight):
    tiny("run", "trainer.stop_at=12")
    logs = [Path("run", name) for name in ("metrics.jsonl", "attempts.jsonl", "epochs.csv", "train.log")]
    for path in [*logs, *Path("run/tensorboard").iterdir()]:
        path.write_bytes(path.read_bytes() + b'{"torn": 1')
    assert status("run")["step"] == 12
    tiny("run")
    assert not any('{"torn' in path.read_text() for path in logs)
    assert_same("run", straight())
    harness("check", "run")


def test_a_kill_while_a_finished_run_is_being_extended_does_not_lose_the_extension():
    tiny("run", "scheduler=constant", "trainer.epochs=1")
    options = ("scheduler=constant", "recovery.enabled=false")
    tiny("run", *options, plant=[("faults.die_while_taking_over",)], status=-signal.SIGKILL)
    tiny("run", *options)
    assert len(rows("run")) == 21


def test_a_seam_counts_even_if_its_attempts_start_was_never_recorded():
    tiny("run", "model._target_=mine.Counting", FAULTS="kill@19")
    lines = Path("run/attempts.jsonl").read_text().splitlines(keepends=True)
    Path("run/attempts.jsonl").write_text("".join(line for line in lines if '"start", "attempt": 2' not in line))
    assert "is broken" in harness("check", "run", status=1).text


def test_the_rows_are_on_the_disk_before_their_checkpoint_is_committed(monkeypatch):
    events, sync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(Path(f"/proc/self/fd/{fd}").readlink().name) or sync(fd))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(Path(new).name) or replace(old, new))
    own_loop(model := torch.nn.Linear(4, 1), torch.optim.SGD(model.parameters(), 0.1), epochs=1)
    assert "metrics.jsonl" in events[events.index("step-00000000") : events.index("step-00000002")]
