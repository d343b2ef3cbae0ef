"""`harness.Run` in a user's own script, and the examples."""

import difflib
import os
import shutil
import signal
from pathlib import Path

import pytest

from support import (
    PROJECT,
    ROOT,
    Command,
    assert_same,
    column,
    harness,
    kept,
    only_run,
    python,
    refused,
    rows,
    seams,
    status,
    wait_until,
    waiting_process,
)

SCRIPT = PROJECT / "script.py"


@pytest.fixture
def uninterrupted():
    harness(SCRIPT, "straight")
    assert Path("straight.done").read_text() == "21 {'starts': 3, 'ends': 3}"
    return "straight"


@pytest.mark.parametrize("every", ["1", "7"])
def test_kills_anywhere_leave_the_code_around_the_batches_run_once(every, uninterrupted):
    for fault in ({"FAULTS": "kill@4"}, {"DIE_AFTER_EPOCH": "0"}, {"FAULTS": "kill@9"}, {"FAULTS": "kill@15"}):
        harness(SCRIPT, "run", EVERY=every, status=-signal.SIGKILL, **fault)
    harness(SCRIPT, "run", WORKERS="2")
    assert_same("run", uninterrupted)
    assert Path("run.done").read_text() == Path("straight.done").read_text()
    assert column("run", "val/loss") == column(uninterrupted, "val/loss") and rows("run")[-1]["test/accuracy"] == 0.5
    assert "exact" in seams("run") and status("run")["state"] == "finished"
    harness("check", "run"), harness("report", "run")


@pytest.mark.parametrize("step", [7, 9])
def test_a_signal_saves_and_skips_the_code_after_the_loop(step, uninterrupted):
    command = Command(SCRIPT, "run", FAULTS=f"wait@{step}")
    os.kill(waiting_process(), signal.SIGTERM)
    Path("go").touch()
    command.ends(143)
    assert kept("run")[-1] == step and not Path("run.done").exists()
    harness(SCRIPT, "run")
    assert_same("run", uninterrupted)


def test_break_finishes_the_run_and_running_it_again_trains_no_further(uninterrupted):
    for _ in range(2):
        harness(SCRIPT, "run", LEAVE_AT="9")
        assert kept("run")[-1] == len(rows("run")) == 9 and status("run")["state"] == "finished"
        assert rows("run")[-1]["test/accuracy"] == 0.5
    assert column("run") == column(uninterrupted)[:9]


def test_more_epochs_continue_a_finished_run(uninterrupted):
    harness(SCRIPT, "run", EPOCHS="2")
    harness(SCRIPT, "run")
    assert_same("run", uninterrupted)


def test_a_changed_recipe_or_dataset_is_refused(uninterrupted):
    assert "lr 0.05 -> 0.1" in harness(SCRIPT, uninterrupted, RATE="0.1", status=1).text
    assert "samples 54 -> 60" in harness(SCRIPT, uninterrupted, COUNT="60", EPOCHS="4", status=1).text
    assert "only that script" in refused("train", f"resume={uninterrupted}")
    assert len(rows(uninterrupted)) == 21


def test_a_logged_name_stays_text_in_a_spreadsheet(uninterrupted):
    assert ",'=1+1/x," in Path(uninterrupted, "epochs.csv").read_text()


def test_the_own_loop_example_is_at_most_eight_lines_from_the_plain_one():
    plain, own = ((ROOT / "examples" / name).read_text().splitlines() for name in ("plain_loop.py", "own_loop.py"))
    changes = [one for one in difflib.SequenceMatcher(None, plain, own).get_opcodes() if one[0] != "equal"]
    assert sum(max(len([*filter(None, plain[a:b])]), len([*filter(None, own[c:d])])) for _, a, b, c, d in changes) <= 8
    assert "epoch 19: accuracy 0.9" in harness(ROOT / "examples/plain_loop.py").text


def kill_after(command, run, step):
    wait_until(lambda: len(rows(run())) > step)
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)


def test_the_own_loop_example_survives_a_kill():
    harness(ROOT / "examples/own_loop.py")
    shutil.move("runs/own_loop", "straight")
    kill_after(Command(ROOT / "examples/own_loop.py"), lambda: "runs/own_loop", 300)
    assert "repeated steps identical" in harness(ROOT / "examples/own_loop.py").text
    assert_same("runs/own_loop", "straight")


def test_the_own_project_example_survives_a_kill():
    shutil.copytree(ROOT / "examples/own_project", ".", dirs_exist_ok=True)
    train = ("train", "--config-dir", "conf", "experiment=spirals")
    harness(*train, "run.dir=straight")
    kill_after(Command(*train), lambda: next(Path().glob("runs/*/*"), "nowhere"), 300)
    python("-m", "harness", *train, "resume=true")
    assert_same(only_run(), "straight")
    assert column("straight", "val/accuracy")[-1] > 0.95
