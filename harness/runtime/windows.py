"""Handle what Windows has in place of signals: console events and exception codes."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32")
_CTRL_C_EVENT = 0
_SEM_NOGPFAULTERRORBOX = 2
_STATUSES = {
    0xC0000005: "access violation",
    0xC0000017: "no memory",
    0xC000001D: "illegal instruction",
    0xC00000FD: "stack overflow",
    0xC000013A: "Ctrl-C or Ctrl-Break",
    0xC0000374: "heap corruption",
    0xC0000409: "abort",
}


def name_of_status(code: int) -> str:
    """Return a crashed process's exit code in words, such as "access violation 0xC0000005"."""
    return f"{_STATUSES.get(code, 'exit status')} 0x{code:08X}"


@contextlib.contextmanager
def taking_ctrl_c(action: Callable[[], object]) -> Iterator[None]:
    """Within a block, have Ctrl-C call `action` in another thread, in place of Python's own handler.

    With Python's handler, a wait for a pipe or a process raises InterruptedError, even one in a DataLoader.
    """

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)
    def handler(event: int) -> bool:
        if event == _CTRL_C_EVENT:
            action()
        return event == _CTRL_C_EVENT

    _kernel.SetConsoleCtrlHandler(handler, True)
    try:
        yield
    finally:
        _kernel.SetConsoleCtrlHandler(handler, False)


def ignore_ctrl_c(ignore: bool) -> None:
    """Make this process ignore Ctrl-C, or heed it again. Processes that it starts inherit the setting."""
    _kernel.SetConsoleCtrlHandler(None, ignore)


def crash_without_dialogue() -> None:
    """Turn off Windows's crash dialogue, which keeps a crashed process alive until someone closes it."""
    _kernel.SetErrorMode(_kernel.GetErrorMode() | _SEM_NOGPFAULTERRORBOX)
