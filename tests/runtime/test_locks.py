"""On a file system without flock, such as Lustre when it is mounted so."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.record.folder import RunFolder
from harness.runtime import locks
from harness.runtime.errors import InputError

from support import wait_until

LEASE_SECONDS = 1.0
ON_ANOTHER_HOST = f"""
import errno, fcntl, pathlib, socket, sys
def flock(*arguments): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = flock, lambda: "another-host"
from harness.runtime import locks
locks.LEASE_SECONDS = {LEASE_SECONDS}
lock = locks.acquire(pathlib.Path("run/.lock"), 0)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def holder(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)
    Path("run").mkdir()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ON_ANOTHER_HOST], **pipes) as process:
        assert process.stdout.readline(), process.stderr.read()
        assert "another-host" in Path("run/.lock.lease").read_text()
        yield process
        process.kill()


def test_a_run_is_refused_while_its_writer_lives_and_free_after_a_kill(holder):
    folder = RunFolder(Path("run"))
    with pytest.raises(InputError, match="in use by another process"), folder.locked():
        pass
    assert folder.in_use()
    holder.kill()
    wait_until(lambda: not folder.in_use())
    with folder.locked():
        assert folder.in_use()
    assert not folder.in_use()


def test_a_writer_that_wakes_up_to_find_its_run_taken_stops(holder):
    os.kill(holder.pid, signal.SIGSTOP)
    lock = locks.acquire(Path("run/.lock"), 0.3)
    os.kill(holder.pid, signal.SIGCONT)
    assert holder.wait(60) == 1 and b"another process may be writing" in holder.stderr.read()
    lock.release()
