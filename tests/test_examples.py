import difflib
import os
import shutil
import signal
from pathlib import Path

import pytest

from support import (
    ROOT,
    Command,
    assert_same,
    column,
    harness,
    only_run,
    python,
    rows,
    wait_until,
)


def test_the_own_loop_example_is_at_most_six_lines_from_the_plain_one_and_the_readme_shows_them():
    plain, own = ((ROOT / "examples" / name).read_text().splitlines() for name in ("plain_loop.py", "own_loop.py"))
    changes = [one for one in difflib.SequenceMatcher(None, plain, own).get_opcodes() if one[0] != "equal"]
    assert sum(max(len([*filter(None, plain[a:b])]), len([*filter(None, own[c:d])])) for _, a, b, c, d in changes) <= 6
    added = [line.strip() for _, _, _, c, d in changes for line in own[c:d]]
    assert all(line in (ROOT / "README.md").read_text() for line in added)
    assert "epoch 19: accuracy 0.9" in harness(ROOT / "examples/plain_loop.py").text


def kill_after(command, run, step):
    wait_until(lambda: len(rows(run())) > step)
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)


@pytest.mark.slow
def test_the_own_loop_example_survives_a_kill():
    harness(ROOT / "examples/own_loop.py")
    shutil.move("runs/own_loop", "straight")
    kill_after(Command(ROOT / "examples/own_loop.py"), lambda: "runs/own_loop", 300)
    assert "repeated steps identical" in harness(ROOT / "examples/own_loop.py").text
    assert_same("runs/own_loop", "straight")


@pytest.mark.slow
def test_the_own_project_example_survives_a_kill():
    shutil.copytree(ROOT / "examples/own_project", ".", dirs_exist_ok=True)
    train = ("train", "--config-dir", "conf", "experiment=spirals")
    harness(*train, "run.dir=straight")
    kill_after(Command(*train), lambda: next(Path().glob("runs/*/*"), "nowhere"), 300)
    python("-m", "harness", *train, "resume=true")
    assert_same(only_run(), "straight")
    assert column("straight", "val/accuracy")[-1] > 0.95
