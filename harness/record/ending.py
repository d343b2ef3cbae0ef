"""An attempt's exception or exit status is turned here into the `Ending` that its history records."""

import bdb
import signal
import sys
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.runtime import secrets, signals
from harness.runtime.errors import HarnessError, NonFinite

if TYPE_CHECKING:
    from harness.runtime.hardware.faults import Fault


class Paused(SystemExit):
    """This exception leaves the loop with status 0. `cause` names the setting that asked for the pause."""

    def __init__(self, cause: str) -> None:
        super().__init__(0)
        self.cause = cause


@dataclass(frozen=True)
class Ending:
    """An ending says how an attempt ended. Only one that `crashed` may be cured by a restart."""

    state: str  # finished, stopped, failed or crashed
    cause: str
    status: int  # the command's exit status
    fault: "Fault | None" = None
    non_finite: int | None = None  # the step at which a NaN or an infinity appeared
    replay: bool = False  # whether one more attempt should repeat that step, to find the cause


FINISHED = Ending("finished", "finished", 0)


def stopped_by(number: int) -> Ending:
    """Return the ending of an attempt that the signal `number` has stopped."""
    return Ending("stopped", signals.name_of(number), 128 + number)


def ending_of(error: BaseException | None) -> Ending:
    """Return the ending that an exception stands for. None means that the attempt finished."""
    if error is None:
        return FINISHED
    if isinstance(error, Paused):
        return Ending("stopped", error.cause, 0)
    if isinstance(error, signals.Stopped):
        return stopped_by(error.number)
    if isinstance(error, KeyboardInterrupt):
        return stopped_by(signal.SIGINT)
    if isinstance(error, bdb.BdbQuit):
        return Ending("failed", "the debugger quit", 1)
    text = next(iter(secrets.starred(str(error)).strip().splitlines()), "")[:300]
    if isinstance(error, NonFinite):
        return Ending("failed", text, error.status, non_finite=error.step, replay=error.replay)
    if isinstance(error, HarnessError):
        return Ending("failed", text, error.status)
    from harness.runtime.hardware import faults  # torch, which `harness run` itself does without

    if fault := faults.fault_of(error):
        return Ending("crashed", f"{fault}: {text}", 1, fault)
    if isinstance(error, RuntimeError) and "DataLoader worker (pid" in text:
        return Ending("crashed", text, 1)
    if _sender_is_gone(error):
        return Ending("crashed", "a DataLoader worker died while it handed a batch over", 1)
    if isinstance(error, RuntimeError) and "gloo/transport" in text:
        return Ending("crashed", "another rank was lost", 1)
    return Ending("failed", f"{type(error).__name__}: {text}".removesuffix(": "), 1)


def _sender_is_gone(error: BaseException) -> bool:
    """Return whether an error came from fetching a batch out of a DataLoader worker that had died.

    That can fail before torch itself learns of the death.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, OSError | EOFError) and "multiprocessing.resource_sharer" in modules


def cause_of_exit(code: int) -> str:
    """Describe a child's exit code: as a signal's name, a Windows status, or the number."""
    if code < 0:
        return signals.name_of(-code)
    if sys.platform == "win32" and code > 0xFFFF:
        from harness.runtime import windows

        return windows.name_of_status(code)
    return f"exit status {code}"
