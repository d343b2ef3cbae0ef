"""How an attempt ended."""

import bdb
import signal
from dataclasses import dataclass

from harness.runtime import faults, signals
from harness.runtime.errors import HarnessError


class Paused(BaseException):
    """Leaves the loop for the setting that it names."""


@dataclass(frozen=True)
class Ending:
    state: str  # finished, stopped, failed or crashed
    cause: str
    status: int  # the command's exit status
    fault: faults.Fault | None = None


FINISHED = Ending("finished", "finished", 0)


def stopped_by(number: int) -> Ending:
    return Ending("stopped", signals.name_of(number), 128 + number)


def ending_of(error: BaseException | None) -> Ending:
    if error is None:
        return FINISHED
    if isinstance(error, Paused):
        return Ending("stopped", str(error), 0)
    if isinstance(error, signals.Stopped):
        return stopped_by(error.number)
    if isinstance(error, KeyboardInterrupt):
        return stopped_by(signal.SIGINT)
    if isinstance(error, bdb.BdbQuit):
        return Ending("failed", "the debugger quit", 1)
    text = next(iter(str(error).strip().splitlines()), "")[:300]
    if isinstance(error, HarnessError):
        return Ending("failed", text, error.status)
    if fault := faults.fault_of(error):
        return Ending("crashed", f"{fault}: {text}", 1, fault)
    if isinstance(error, RuntimeError) and "DataLoader worker (pid" in text:
        return Ending("crashed", text, 1)
    if isinstance(error, RuntimeError) and "gloo/transport" in text:
        return Ending("crashed", "another rank was lost", 1)
    return Ending("failed", f"{type(error).__name__}: {text}".removesuffix(": "), 1)
