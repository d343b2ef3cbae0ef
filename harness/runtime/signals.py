"""Handle the signals that ask a run to stop, and decide which processes die of them and which must not."""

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
    """Return a signal's name for messages, such as SIGTERM."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Stopped(SystemExit):
    """Stopped leaves a loop that a signal has ended, so that no code after it takes the model for finished."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    return "ipykernel" in sys.modules


def stop_for(number: int) -> BaseException:
    """Return the exception that ends a loop after a signal. An interrupt in a notebook must not end its kernel."""
    return KeyboardInterrupt() if number == signal.SIGINT and in_notebook() else Stopped(number)


def _quit() -> None:
    """Leave at once, without saving."""
    if in_notebook():
        raise KeyboardInterrupt
    os._exit(128 + signal.SIGINT)


class StopSignals:
    """StopSignals is a context in which a stop signal is only noted, so that the loop can finish its step and save.

    A second Ctrl-C calls `impatient`, which by default leaves at once.
    """

    def __init__(self, impatient: Callable[[], object] = _quit) -> None:
        self.received = 0  # the first stop signal's number
        self.seen: set[int] = set()  # the numbers of all that have come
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
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 1:
            self._impatient()


def stop_at_once() -> None:
    """Unblock the stop signals, and make each raise `Stopped`. This suits a process with nothing to save yet."""

    def leave(number: int, frame: object) -> None:
        raise Stopped(number)

    handle_all(leave)
    if sys.platform == "win32":
        windows.ignore_ctrl_c(False)
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def handle_all(handler: Callable[[int, Any], object]) -> dict[int, Any]:
    """Install a handler for the stop signals, and return their earlier handlers. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    earlier = {}
    for number in STOP_SIGNALS:
        is_under_nohup = name_of(number) == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:  # nohup asks for a run that outlives its terminal
            earlier[number] = signal.signal(number, handler)
    return earlier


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
    """Make this process ignore every stop signal that its parent did not send.

    Data workers need that: a signal to the whole job must not end them before the step is finished.
    """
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
