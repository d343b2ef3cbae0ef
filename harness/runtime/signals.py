"""Stop signals, and the processes that must or must not die of them."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

if sys.platform == "win32":
    from harness.runtime import windows

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Stopped(SystemExit):
    """Leaves a loop that a signal stopped, so that no code after it takes the model for finished."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def stop_for(number: int) -> BaseException:
    """A notebook's kernel is to live on."""
    return KeyboardInterrupt() if number == signal.SIGINT and in_notebook() else Stopped(number)


def _quit() -> None:
    if in_notebook():
        raise KeyboardInterrupt
    os._exit(128 + signal.SIGINT)


class StopSignals:
    """While entered, a stop signal only sets `received`. A second Ctrl-C calls `impatient`."""

    def __init__(self, impatient: Callable[[], object] = _quit) -> None:
        self.received = 0
        self.seen: set[int] = set()
        self._impatient = impatient
        self._interrupts = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "StopSignals":
        for number, handler in handle_all(self._handle).items():
            self._undo.callback(signal.signal, number, signal.SIG_DFL if handler is None else handler)
        if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
            self._undo.enter_context(windows.taking_ctrl_c(lambda: self._handle(signal.SIGINT, None)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or number
        self.seen.add(number)
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._impatient()


def stop_at_once() -> None:
    """Until a process has something to save, a stop signal just leaves."""

    def leave(number: int, frame: object) -> None:
        raise Stopped(number)

    handle_all(leave)
    if sys.platform == "win32":
        windows.ignore_ctrl_c(False)
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def handle_all(handler: Callable[[int, Any], object]) -> dict[int, Any]:
    """Give the stop signals a handler, and return those that they had."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    # nohup asks for a run that outlives its terminal.
    wanted = [n for n in STOP_SIGNALS if name_of(n) != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) for number in wanted}


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Block the stop signals in this thread. A process started meanwhile is born with them blocked.

    Windows can only ignore, and only Ctrl-C.
    """
    if sys.platform == "win32":
        windows.ignore_ctrl_c(True)
        try:
            yield
        finally:
            windows.ignore_ctrl_c(False)
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """Have Linux kill this process the moment its parent dies, even inside a stuck driver call."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


def obey_only_parent() -> None:
    """For data workers, which must outlive a signal to the whole job until the step is finished."""
    die_with_parent()
    if sys.platform != "linux":
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=wait, daemon=True).start()
