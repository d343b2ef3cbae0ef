import os
import signal
from pathlib import Path

import pytest

from support import (
    TINY,
    Command,
    assert_same,
    harness,
    is_gone,
    kept,
    rows,
    status,
    tiny,
    wait_until,
    waiting_process,
)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("how", ["recovery.enabled=true", "recovery.enabled=false"])
def test_a_signal_to_the_whole_job_finishes_the_step_and_saves_it(name, how, straight):
    command = Command("train", *TINY, "run.dir=run", "data.workers=1", how, FAULTS="wait@9")
    waiting_process()
    os.killpg(command.pid, getattr(signal, name))
    Path("go").touch()
    assert "To continue: python -m harness train resume=run" in command.ends(128 + getattr(signal, name)).text
    assert kept("run")[-1] == len(rows("run")) == 9
    assert (status("run")["state"], status("run")["attempts"][0]["ended"]) == ("stopped", name)
    harness("train", "resume=run")
    assert_same("run", straight())


def test_under_nohup_a_run_outlives_its_terminal(straight):
    nohup = [("signal.signal", signal.SIGHUP, signal.SIG_IGN)]
    command = Command("train", *TINY, "run.dir=run", plant=nohup, FAULTS="wait@9")
    waiting_process()
    os.killpg(command.pid, signal.SIGHUP)
    Path("go").touch()
    command.ends(0)
    assert_same("run", straight())


def test_a_signal_to_the_supervisor_alone_reaches_the_attempt():
    command = Command("train", *TINY, "run.dir=run", "trainer.epochs=9999")
    wait_until(lambda: rows("run"))
    os.kill(command.pid, signal.SIGTERM)
    command.ends(143)
    assert kept("run")[-1] == len(rows("run"))


def test_a_second_ctrl_c_quits_at_once_and_is_safe(straight):
    command = Command("train", *TINY, "run.dir=run", FAULTS="wait@9")
    attempt = waiting_process()

    def press():
        os.killpg(command.pid, signal.SIGINT)
        return is_gone(attempt)

    wait_until(press)
    command.ends(130)
    tiny("run")
    assert_same("run", straight())
