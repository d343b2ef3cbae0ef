"""This module runs a function of the trainer as a watched child process, which is forked where that is safe."""

import contextlib
import faulthandler
import functools
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.launch import process
from harness.launch.supervision.child import EXIT_SECONDS, POLL_SECONDS, Child
from harness.record.ending import Ending, cause_of_exit, stopped_by
from harness.runtime import signals, user_code
from harness.runtime.heartbeat import FOREVER, Heartbeat

_DUMP_SIGNAL = getattr(signal, "SIGQUIT", None)  # Windows has none


class ForkedChild(Child):
    """This child calls `work(heartbeat)` and returns its ending through a pipe."""

    def __init__(
        self, work: Callable[[Heartbeat], object], heartbeat: Heartbeat, log: Path, fresh: bool = False
    ) -> None:
        """Start `work`, with its messages copied to `log`. With `fresh` it gets a new interpreter, not a fork."""
        super().__init__(heartbeat)
        heartbeat.patience = FOREVER  # until the child is up
        self.stacks = ""  # after `wait`: where its threads were when it crashed or hung
        self._stopped_by = 0
        descriptor, self._stacks_path = tempfile.mkstemp(prefix="harness-stacks-")
        os.close(descriptor)
        main = functools.partial(_main, work, heartbeat, self._stacks_path, log, user_code.CONFIGS)
        with signals.deferred():
            self._call = process.ChildCall(main, fresh)
        self._process = self._call.process

    def kill(self) -> None:
        self._process.kill()

    def _is_still_running(self) -> bool:
        return not self._stopped_by and not self._call.is_over(POLL_SECONDS)

    def _stop_unless_saving(self, number: int) -> None:
        if not self._heartbeat.begun:
            self._stopped_by = number
            self.kill()

    def _dump_stacks(self) -> None:
        if _DUMP_SIGNAL:
            os.kill(self._process.pid, _DUMP_SIGNAL)
            self._process.join(0.3)

    def _ending(self, stop_signal: int) -> Ending:
        if self._stopped_by:
            return stopped_by(self._stopped_by)
        ending = None
        with contextlib.suppress(process.NoResult):
            ending = self._call.result(seconds=0)
        self._process.join(EXIT_SECONDS)
        if ending:
            return ending
        if stop_signal and not self._heartbeat.begun:  # Ctrl-Break ends a process that is still starting
            return stopped_by(stop_signal)
        return Ending("crashed", cause_of_exit(self._process.exitcode or 0), 1)

    def _close(self) -> None:
        self._call.close(EXIT_SECONDS)
        with contextlib.suppress(OSError):
            self.stacks = Path(self._stacks_path).read_text(errors="replace").strip()
            os.unlink(self._stacks_path)


def _main(
    work: Callable[[Heartbeat], object], heartbeat: Heartbeat, stacks_path: str, log: Path, configs: Any
) -> Ending:
    """Do the work, in the child. A crash or the dump signal writes the threads' stacks to `stacks_path`."""
    user_code.CONFIGS.update(configs)  # a spawned process has composed nothing
    heartbeat.patience = 0

    def attempt() -> None:
        signals.stop_at_once()
        work(heartbeat)

    with open(stacks_path, "a") as stacks_file:
        faulthandler.enable(stacks_file)
        if _DUMP_SIGNAL:
            faulthandler.register(_DUMP_SIGNAL, stacks_file)
        ending = process.reported(attempt, log)
        signals.handle_all(lambda *_: None)  # a late signal must not lose the ending
        faulthandler.disable()
    return ending
