"""Tell when this command began, which is what time limits count from."""

import os
import time
from pathlib import Path

_IMPORTED = time.time()


def command_began() -> float:
    """Return the time at which this command began. Under torchrun that is the agent's start, since ranks restart."""
    ticks = parent_ticks() if "TORCHELASTIC_RUN_ID" in os.environ else None
    if not ticks:
        return _IMPORTED
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + ticks / os.sysconf("SC_CLK_TCK")


def parent_ticks() -> int | None:
    """Return when the parent process began, in clock ticks since boot, or None on any system but Linux."""
    stat = Path(f"/proc/{os.getppid()}/stat")
    if not stat.exists():
        return None
    fields = stat.read_bytes().rpartition(b")")[2].split()  # those after the program's name, which may hold spaces
    return int(fields[19])
