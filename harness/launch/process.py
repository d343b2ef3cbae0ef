"""This module calls a function in a child process, which is forked where that is safe, and brings back its result."""

import bdb
import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.sharedctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from harness.record.ending import FINISHED, Ending, ending_of
from harness.run import provenance
from harness.runtime import clock, console, signals, torch_private
from harness.runtime.errors import HarnessError, RunError, Superseded
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat

if sys.platform == "win32":
    from harness.runtime import windows

T = TypeVar("T")


@functools.cache
def preload() -> None:
    """Import all that an attempt needs, without touching a device or a thread pool, so that forks are quick."""
    if devices.can_fork():
        torch_private.import_lazy_parts()
    provenance.own_source()
    provenance.git()
    gc.freeze()


def shared_heartbeat() -> Heartbeat:
    """Return a heartbeat in memory that child processes share with this one."""
    heartbeat = multiprocessing.sharedctypes.RawValue(Heartbeat)
    heartbeat.handover.began = clock.command_began()
    return heartbeat


def reported(work: Callable[[], object], log: Path | None = None) -> Ending:
    """Do the work in this process and return how it ended. An exception is shown, and copied to `log`, not raised."""
    with console.copied_to(log) if log else contextlib.nullcontext():
        try:
            work()
        except BaseException as error:
            ending = ending_of(error)
            if isinstance(error, bdb.BdbQuit):
                console.error("A debugger has no terminal under the supervisor. Add recovery.enabled=false.")
            elif isinstance(error, Superseded):
                pass  # the launcher says so, once its uploader has ended
            elif ending.replay:
                console.warn(str(error))
            elif isinstance(error, HarnessError):
                console.error(str(error))
            elif ending.state == "failed":
                console.error(f"The attempt raised an exception.\n{traceback.format_exc().rstrip()}")
            return ending
    return FINISHED


class NoResult(Exception):
    """The child process has sent no result, most likely because it died."""


class ChildCall:
    """A function is running in a child process that dies with this one. Its result comes back through a pipe."""

    def __init__(self, function: Callable[[], object], fresh: bool = False) -> None:
        """Start the function. With `fresh`, or where a fork is not safe, it gets a new interpreter."""
        context: Any = multiprocessing.get_context("fork" if devices.can_fork() and not fresh else "spawn")
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        self.process = context.Process(target=_send_result, args=(function, sender))
        self.process.start()
        sender.close()

    def is_over(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the child has sent its result or died."""
        return bool(wait([self._receiver, self.process.sentinel], seconds)) or not self.process.is_alive()

    def result(self, seconds: float | None = None) -> Any:
        """Return what the function returned, or raise NoResult if nothing comes within `seconds`."""
        with contextlib.suppress(EOFError, BrokenPipeError):  # the second is how Windows says it
            if self._receiver.poll(seconds):
                return self._receiver.recv()
        raise NoResult

    def close(self, seconds: float | None = None) -> None:
        """Kill the child, and wait up to `seconds` for it to go."""
        self.process.kill()
        self.process.join(seconds)
        self._receiver.close()


def call(function: Callable[[], T]) -> T:
    """Return `function()`, computed in a child, because a process that has done tensor arithmetic cannot fork safely.

    A HarnessError in the child is raised here.
    """
    with contextlib.closing(ChildCall(functools.partial(_result_or_error, function))) as child:
        try:
            result = child.result()
        except NoResult:
            raise RunError("A helper process died. Check the free memory, and any file that it was to read.") from None
    if isinstance(result, HarnessError):
        raise result
    return result


def _result_or_error(function: Callable[[], T]) -> T | HarnessError:
    try:
        return function()
    except HarnessError as problem:
        return problem


def _send_result(function: Callable[[], object], sender: Connection) -> None:
    _bind_to_parent()
    sender.send(function())


def _bind_to_parent() -> None:
    """Make this child process die when its parent does, on any platform."""
    parent = multiprocessing.parent_process()
    assert parent

    def exit_after_parent() -> None:
        parent.join()
        os._exit(1)

    signals.die_with_parent()
    if sys.platform == "win32":
        windows.crash_without_dialogue()
    if sys.platform != "linux":
        threading.Thread(target=exit_after_parent, daemon=True).start()
    elif os.getppid() != parent.pid:  # it died before Linux was asked to watch it
        os._exit(1)
