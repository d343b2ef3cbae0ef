"""One attempt in a child process: starting it, watching it, and learning how it ended."""

import bdb
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.sharedctypes
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from harness.record.ending import Ending, cause_of_exit, ending_of, stopped_by
from harness.run import provenance
from harness.runtime import clock, console, signals, torch_private, user_code
from harness.runtime.errors import HarnessError, RunError, Superseded
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat, Watchdog

if sys.platform == "win32":
    from harness.runtime import windows

T = TypeVar("T")

POLL_SECONDS = 0.1
EXIT_SECONDS = 10.0  # a process that has lost its device may never finish exiting
_DUMP = getattr(signal, "SIGQUIT", None)


@functools.cache
def preload() -> None:
    """Import all that an attempt needs, without touching a device or a thread pool, so that forks are quick."""
    if devices.can_fork():
        torch_private.import_lazy_parts()
    provenance.own_source()
    provenance.git()
    gc.freeze()


def _context(fresh: bool = False) -> Any:
    return multiprocessing.get_context("fork" if devices.can_fork() and not fresh else "spawn")


def shared_heartbeat() -> Heartbeat:
    heartbeat = multiprocessing.sharedctypes.RawValue(Heartbeat)
    heartbeat.began = clock.command_began()
    return heartbeat


def reported(work: Callable[[], object], log: Path | None = None) -> Ending:
    """Do the work in this process, and show what went wrong."""
    with console.copied_to(log) if log else contextlib.nullcontext():
        try:
            work()
        except BaseException as error:
            ending = ending_of(error)
            if isinstance(error, bdb.BdbQuit):
                console.error("A debugger has no terminal under the supervisor. Add recovery.enabled=false.")
            elif isinstance(error, Superseded):
                pass  # the launcher says so, once its uploader has ended
            elif isinstance(error, HarnessError):
                console.error(str(error))
            elif ending.state == "failed":
                console.error(f"The attempt raised an exception.\n{traceback.format_exc().rstrip()}")
            return ending
    return ending_of(None)


def _child(
    work: Callable[[Heartbeat], object], heartbeat: Heartbeat, sender: Connection, stacks: str, log: Path, configs: Any
) -> None:
    _bind_to_parent()
    user_code.CONFIGS.update(configs)  # a spawned process has composed nothing
    heartbeat.patience = 0

    def attempt() -> None:
        signals.stop_at_once()
        work(heartbeat)

    with open(stacks, "a") as file:
        faulthandler.enable(file)
        if _DUMP:
            faulthandler.register(_DUMP, file)
        ending = reported(attempt, log)
        signals.handle_all(lambda *_: None)
        faulthandler.disable()
    sender.send(ending)


def _bind_to_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    signals.die_with_parent()
    if sys.platform == "win32":
        windows.crash_without_dialogue()
    if sys.platform != "linux":
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
    elif os.getppid() != parent.pid:
        os._exit(1)


class Child:
    def __init__(
        self, work: Callable[[Heartbeat], object], heartbeat: Heartbeat, log: Path, fresh: bool = False
    ) -> None:
        """Start `work`. Unless `fresh`, it is forked where that is safe."""
        self._heartbeat = heartbeat
        heartbeat.begun, heartbeat.patience = False, float("inf")  # until the child is up
        descriptor, self._stacks = tempfile.mkstemp(prefix="harness-stacks-")
        os.close(descriptor)
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = work, heartbeat, sender, self._stacks, log, user_code.CONFIGS
        self._process = _context(fresh).Process(target=_child, args=arguments)
        with signals.deferred():
            self._process.start()
        sender.close()
        self.stacks = ""

    def kill(self) -> None:
        self._process.kill()

    def wait(self, hang_seconds: float | None, stop: Callable[[], int]) -> Ending:
        """`stop` gives the signal that the attempt should obey, if any."""
        try:
            return self._watch(Watchdog(self._heartbeat, hang_seconds), stop)
        finally:
            self.kill()
            self._process.join(EXIT_SECONDS)
            self._receiver.close()
            with contextlib.suppress(OSError):
                self.stacks = Path(self._stacks).read_text(errors="replace").strip()
                os.unlink(self._stacks)

    def _watch(self, watchdog: Watchdog, stop: Callable[[], int]) -> Ending:
        process, heartbeat = self._process, self._heartbeat
        while not wait([self._receiver, process.sentinel], POLL_SECONDS) and process.is_alive():
            heartbeat.stop = stop()
            if heartbeat.stop and not heartbeat.begun:
                return stopped_by(heartbeat.stop)
            if watchdog.too_long():
                if _DUMP:
                    os.kill(process.pid, _DUMP)
                    process.join(0.3)
                return Ending("crashed", f"hang: no progress for {console.duration(watchdog.seconds)}", 1)
        ending = None
        with contextlib.suppress(EOFError, BrokenPipeError):  # the second is how Windows says it
            ending = self._receiver.recv() if self._receiver.poll() else None
        process.join(EXIT_SECONDS)
        if ending:
            return ending
        if stop() and not heartbeat.begun:  # Ctrl-Break ends a process that is still starting
            return stopped_by(stop())
        return Ending("crashed", cause_of_exit(process.exitcode or 0), 1)


def _answer(function: Callable[[], object], sender: Connection) -> None:
    _bind_to_parent()
    try:
        sender.send(function())
    except HarnessError as problem:
        sender.send(problem)


def call(function: Callable[[], T]) -> T:
    """Compute something in a child, because a process that has done tensor arithmetic cannot fork safely."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = _context().Process(target=_answer, args=(function, sender))
    process.start()
    sender.close()
    try:
        answer = receiver.recv()
    except (EOFError, BrokenPipeError):
        raise RunError("A helper process died. Check the free memory, and any file that it was to read.") from None
    finally:
        process.kill()
        process.join()
    if isinstance(answer, HarnessError):
        raise answer
    return answer
