"""When this command began."""

import os
import time
from pathlib import Path

_IMPORTED = time.time()


def command_began() -> float:
    """Under torchrun that is when the agent did, which outlives the ranks that it restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not (ticks := parent_ticks()):
        return _IMPORTED
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def parent_ticks() -> int | None:
    """When the parent process began, in clock ticks since boot. Only Linux says."""
    stat = Path(f"/proc/{os.getppid()}/stat")
    return int(stat.read_bytes().rpartition(b")")[2].split()[19]) if stat.exists() else None
