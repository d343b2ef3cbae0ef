"""Run by Windows's Python: `make test-windows` under Wine, or `pytest --confcutdir tests/windows tests/windows`."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "nt", reason="run by `make test-windows`")

TESTS = Path(__file__).parents[1]
TINY = ("--config-dir", TESTS / "project/conf", "experiment=tiny")


def start(*words, cwd, flags=0, **environment):
    path = os.pathsep.join([str(TESTS.parent), str(TESTS / "project")])
    return subprocess.Popen(
        words[0] if len(words) == 1 else [sys.executable, *map(str, words)],
        shell=len(words) == 1,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        creationflags=flags,
    )


def ends(process, status=0):
    text = process.communicate(timeout=400)[0]
    assert process.returncode == status, text
    return text


def train(run, *overrides, **options):
    words = ("-m", "harness", "train", *TINY, f"run.dir={run}", "resume=auto", *overrides)
    return start(*words, cwd=run.parent, **options)


def attempts(run):
    return json.loads(ends(start("-m", "harness", "status", run, "--json", cwd=run.parent)))["attempts"]


def waiting_process(folder):
    deadline = time.monotonic() + 300
    while not ((path := folder / "waiting").exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return int(path.read_text())


def result(run):
    losses = [json.loads(line)["train/loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    return losses, (run / "checkpoints/step-00000021/state.safetensors").read_bytes()


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    ends(train(run := tmp_path_factory.mktemp("straight") / "run"))
    return run


def test_the_table_of_epochs_gets_its_columns(straight):
    with open(straight / "epochs.csv", newline="") as file:
        assert [bool(row["val/loss"]) for row in csv.DictReader(file)] == [True] * 3


def test_a_hard_crash_is_restarted(tmp_path, straight):
    assert "The attempt crashed after step" in ends(train(run := tmp_path / "run", FAULTS="abort@13"))
    assert attempts(run)[1]["seam"] == "exact" and result(run) == result(straight)


def test_a_killed_run_leaves_no_process_and_no_lock_and_resumes(tmp_path, straight):
    supervisor = train(run := tmp_path / "run", FAULTS="wait@13")
    waiting_process(tmp_path)
    supervisor.kill()
    supervisor.communicate(timeout=60)  # the pipe closes when the attempt has gone too
    ends(train(run))
    assert attempts(run)[1]["seam"] == "exact" and result(run) == result(straight)


# An event goes to every process of a console, so the run gets a console of its own, with a sender in it.
SENDER = """
import ctypes, pathlib, signal, subprocess, sys, time
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, lambda *_: None)
run = subprocess.Popen([sys.executable, *sys.argv[2:]], stdout=sys.stdout, stderr=sys.stdout, stdin=subprocess.DEVNULL)
while not (pathlib.Path("waiting").exists() and pathlib.Path("waiting").read_text()):
    time.sleep(0.05)
kernel = ctypes.windll.kernel32
if sys.argv[1] == "0" or not hasattr(ctypes.windll.ntdll, "wine_get_version"):
    kernel.GenerateConsoleCtrlEvent(int(sys.argv[1]), 0)
else:  # Wine's console passes on no Ctrl-Break, so this starts the thread that Windows would
    for pid in (run.pid, int(pathlib.Path("waiting").read_text())):
        process = ctypes.c_void_p(kernel.OpenProcess(0x1FFFFF, False, pid))
        assert kernel.CreateRemoteThread(process, None, None, ctypes.windll.kernelbase.CtrlRoutine, 1, 0, None)
time.sleep(2)  # nothing shows from outside that the event has arrived
pathlib.Path("go").touch()
sys.exit(run.wait())
"""


@pytest.mark.parametrize(("event", "name"), [(0, "SIGINT"), (1, "SIGBREAK")], ids=["Ctrl-C", "Ctrl-Break"])
def test_a_console_event_saves_and_the_printed_command_goes_on_in_cmd(tmp_path, straight, event, name):
    run = tmp_path / "a run & its (50%) ^folder"
    words = ("-m", "harness", "train", *TINY, f"run.dir={run}")
    sender = start("-c", SENDER, event, *words, cwd=tmp_path, flags=subprocess.CREATE_NEW_CONSOLE, FAULTS="wait@13")
    text = ends(sender, 128 + getattr(signal, name))
    assert f"Stopped by {name} at step 13, and saved." in text
    ends(start(re.search(r"To continue: (.*)", text)[1], cwd=tmp_path))
    assert result(run) == result(straight)


def test_a_sweep_outlives_a_crash(tmp_path):
    words = ("-m", "harness", "train", "-m", *TINY, "optimizer.lr=0.01,0.02", "trainer.epochs=1")
    ends(start(*words, cwd=tmp_path, FAULTS="abort@6"))
    runs = [path.parent for path in tmp_path.glob("runs/**/metrics.jsonl")]
    assert sorted([one["state"] for one in attempts(run)] for run in runs) == [["crashed", "finished"], ["finished"]]


def test_pruning_and_the_tables_outlast_readers(tmp_path, straight):
    training = train(run := tmp_path / "run", "checkpoint.keep_last=1", "checkpoint.keep_best=0", FAULTS="wait@7")
    waiting_process(tmp_path)
    with contextlib.ExitStack() as readers:
        for path in run.rglob("*"):
            if path.is_file() and not path.name.startswith(".") and "lock" not in path.name:
                readers.enter_context(open(path, "rb"))
        (tmp_path / "go").touch()
        assert "Traceback" not in ends(training)
    assert result(run) == result(straight)
    ends(start("-m", "harness", "check", run, cwd=tmp_path))
