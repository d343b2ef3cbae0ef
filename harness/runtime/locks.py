"""Lock a file against other processes, in such a way that a kill does not leave it locked."""

import contextlib
import errno
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from harness.runtime import console

if TYPE_CHECKING:
    import filelock

LEASE_SECONDS = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(path: Path, timeout: float) -> "filelock.BaseFileLock":
    """Take the lock at `path`, or raise TimeoutError.

    On a file system without flock it is a lease instead: a file that its holder keeps touching, and that expires.
    """
    import filelock  # here, because readers of a run must start quickly

    # filelock's own fallback is a marker file, which no other host can clear after a kill.
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout)
    except OSError as problem:
        if problem.errno not in _NO_FLOCK:  # as on Lustre that is mounted without it
            raise
        lock = filelock.SoftFileLease(_lease(path), lease_duration=LEASE_SECONDS, on_compromise=_give_way)
        try:
            lock.acquire(timeout=timeout)
        except TimeoutError:
            console.say(f"This file system has no locks. Waiting {LEASE_SECONDS:.0f} s for {_lease(path)} to expire.")
            lock.acquire(timeout=LEASE_SECONDS + timeout)
    return lock


def is_held(path: Path) -> bool:
    """Return whether a live process holds the lock at `path`. This needs no permission to write there."""
    with contextlib.suppress(OSError):
        if time.time() - _lease(path).stat().st_mtime < LEASE_SECONDS:
            return True
    try:
        if os.name == "posix":
            # filelock would open it for writing, which a reader may not be allowed to do.
            import fcntl

            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        elif path.exists():
            acquire(path, 0).release()
    except OSError as problem:
        return isinstance(problem, BlockingIOError | TimeoutError)
    return False


def _lease(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _give_way(loss: "filelock.LeaseCompromise") -> None:
    """End this process, which has lost its lease. Dying is safe at any moment; saving beside another writer is not."""
    console.error(f"Lost {loss.lock_file} ({loss.reason}), so another process may be writing there. Stopping.")
    os._exit(1)
