"""When this command began."""

import os
import time
from pathlib import Path

_IMPORTED = time.time()


def command_began() -> float:
    """Under torchrun that is when the agent did, which outlives the ranks that it restarts."""
    stat = Path(f"/proc/{os.getppid()}/stat")
    if "TORCHELASTIC_RUN_ID" not in os.environ or not stat.exists():
        return _IMPORTED
    since_boot = int(stat.read_bytes().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
