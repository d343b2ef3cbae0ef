"""A user's script under `harness run`, the drill, torchrun, Jupyter and tqdm."""

import os
import pty
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from support import (
    PROJECT,
    ROOT,
    WARM_SCRIPTS,
    Command,
    assert_same,
    harness,
    kept,
    manifest,
    refused,
    rows,
    seams,
    status,
    wait_until,
    waiting_process,
)

pytestmark = pytest.mark.slow
LOOPS = PROJECT / "loops.py"


def test_run_restarts_a_script_after_a_crash_a_lost_device_and_a_hang_and_it_can_be_replayed():
    harness(LOOPS, "buckets", "straight")
    faults = "segfault@6,lost@11,hang@17"
    text = harness("run", "--hang-seconds", "4", LOOPS, "buckets", "run", FAULTS=faults, plant=WARM_SCRIPTS).text
    assert_same("run", "straight")
    endings = [one["ended"].partition(":")[0] for one in status("run")["attempts"]]
    assert endings == ["SIGSEGV", "device lost", "hang", "finished"] and "in strike" in text
    Path("done").unlink()
    assert harness("check", "run", "--replay", "--json", plant=WARM_SCRIPTS).json["replay"]["verdict"] == "exact"
    assert not Path("done").exists()


def test_run_passes_on_a_stop_and_does_not_restart_a_bug():
    command = Command("run", LOOPS, "buckets", "run", FAULTS="wait@5", plant=WARM_SCRIPTS)
    waiting_process()
    os.kill(command.pid, signal.SIGTERM)
    time.sleep(0.5)  # the supervisor looks ten times a second, and nothing shows from outside that it has
    Path("go").touch()
    command.ends(143)
    assert status("run")["state"] == "stopped" and kept("run")[-1] == len(rows("run")) < 21
    assert "ZeroDivisionError" in harness("run", LOOPS, "buckets", "other", FAULTS="bug@2!", status=1).text
    assert len(status("other")["attempts"]) == 1 and "There is no script" in refused("run", "absent.py")


def test_the_drill_passes_a_sound_script_and_names_what_another_forgot():
    result = harness("drill", "--json", LOOPS, "weighted", "run", plant=WARM_SCRIPTS).json
    assert result["verdict"] == "resumable" and result["note"] is None
    text = harness("drill", LOOPS, "weighted", "run", FORGET="1", status=1, plant=WARM_SCRIPTS).text
    assert "scheduler changes in training, and is not tracked" in text
    assert not Path("run").exists() and not Path("done").exists()


def test_run_warns_of_a_script_without_a_run_while_it_is_still_going():
    Path("plain.py").write_text("import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\n")
    command = Command("run", "--hang-seconds", "0.2", "plain.py")
    wait_until(lambda: "no harness.Run yet" in command.text, 30)
    Path("go").touch()
    text = command.ends().text
    assert text.count("no harness.Run yet") == 1 and "nothing to supervise" in text


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 3), ("fsdp", 2)])
def test_ranks_resume_exactly_each_with_its_own_totals(strategy, ranks):
    script = PROJECT / "ranks_loop.py"
    harness(script, strategy, "straight", ranks=ranks)
    harness(script, strategy, "run", ranks=ranks, FAULTS="kill@4", FAULTY_RANK="1", status=1)
    harness(script, strategy, "run", ranks=ranks, WORKERS="1")
    assert_same("run", "straight")
    state = manifest("run")["state"]
    assert seams("run") == ["exact"] and state["totals"] != state["_rank1_totals"]
    assert ("_rank1__model_buffers" in state) == (strategy == "fsdp")  # each rank's BatchNorm has statistics of its own


def test_three_ranks_with_plain_ddp_are_told_what_to_change():
    text = harness(PROJECT / "ranks_loop.py", "ddp", "run", ranks=3, PLAIN="1").text
    assert "give it find_unused_parameters=True" in text


@pytest.mark.long
def test_the_gpt_example_on_two_ranks_survives_three_kills():
    argv = (ROOT / "examples/gpt.py", ROOT / "README.md", "120")
    harness(*argv, ranks=2)
    shutil.move("runs/gpt", "straight")
    for step in (23, 54, 87):
        agent = Command(*argv, ranks=2)
        wait_until(lambda step=step: len(rows("runs/gpt")) >= step)
        agent.end_group(), agent.wait()
    harness(*argv, ranks=2)
    assert_same("runs/gpt", "straight")
    assert len(seams("runs/gpt")) == 3 and "broken" not in seams("runs/gpt")


def test_an_interrupted_cell_saves_and_running_it_again_continues():
    from jupyter_client.manager import start_new_kernel

    harness(LOOPS, "buckets", "straight")
    manager, client = start_new_kernel(env={**os.environ, "FAULTS": "wait@8"})
    try:
        client.execute(cell := "import loops; loops.main('buckets', 'run')")
        waiting_process()
        manager.interrupt_kernel()
        Path("go").touch()
        while (reply := client.get_shell_msg(timeout=60))["msg_type"] != "execute_reply":
            pass  # a slow kernel was asked more than once whether it is ready
        assert reply["content"]["ename"] == "KeyboardInterrupt" and kept("run")[-1] == 8
        wait_until(lambda: client.execute(cell, reply=True, timeout=60)["content"]["status"] == "ok")
    finally:
        client.stop_channels(), manager.shutdown_kernel(now=True)
    assert_same("run", "straight")


def test_our_lines_do_not_land_inside_a_tqdm_bar():
    Path("bar.py").write_text("""
import torch, tqdm, harness
with harness.Run("run") as run:
    run.track(model=torch.nn.Linear(1, 1))
    for _ in run.epochs(1):
        for _ in tqdm.tqdm(run.batches(range(3), 1), mininterval=0, ncols=60):
            run.log(loss=1.0)
""")
    shown = bytearray()
    pty.spawn([sys.executable, "bar.py"], lambda terminal: shown.extend(read := os.read(terminal, 4096)) or read)
    lines = [line.rpartition("\r")[2] for line in shown.decode().split("\r\n")]
    assert any(line.startswith("step 1/3") for line in lines) and "━" not in shown.decode()
    assert not any("step" in line and "it/s" in line for line in lines)
