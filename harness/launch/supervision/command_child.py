"""This module runs a user's script as a watched child process. The script's `Run` reports through a control folder."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from harness.launch.supervision.child import EXIT_SECONDS, POLL_SECONDS, Child
from harness.record import history
from harness.record.ending import FINISHED, Ending, cause_of_exit
from harness.runtime import signals
from harness.runtime.heartbeat import Heartbeat, Watchdog
from harness.script.control import Control


class CommandChild(Child):
    """This child is a command. It is held to the heartbeat only while it has a run open and is training."""

    def __init__(
        self,
        argv: Sequence[str],
        control: Control,
        heartbeat: Heartbeat,
        *,
        environment: Mapping[str, str],
        cwd: str | None,
        output: IO[bytes] | None,
        while_no_run: Callable[[], object],
    ) -> None:
        """Start the command. `output` takes what it prints. `while_no_run` is called until it opens a run."""
        super().__init__(heartbeat)
        heartbeat.stopping.requested = 0
        heartbeat.patience = 0
        control.report(None)
        self._control = control
        self._while_no_run = while_no_run
        self._reported: Ending | None = None  # how the script's latest run ended, if it has
        self._exit_watchdog = Watchdog(heartbeat, EXIT_SECONDS)
        self._process = subprocess.Popen(
            argv,
            env=environment,
            cwd=cwd,
            stdout=output,
            stderr=output,
            preexec_fn=signals.die_with_parent if sys.platform == "linux" else None,
        )

    def kill(self) -> None:
        self._process.kill()

    def _is_still_running(self) -> bool:
        has_exited = self._wait_for_exit(POLL_SECONDS)
        run_path, self._reported = self._control.reported()
        if has_exited:
            return False
        if run_path is None:
            self._while_no_run()
        is_stuck_exiting = self._reported and self._reported.fault and self._exit_watchdog.too_long()
        return not is_stuck_exiting

    def _wait_for_exit(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _is_training(self) -> bool:
        return self._heartbeat.begun and not self._reported

    def _stop_unless_saving(self, number: int) -> None:
        is_leaving = self._reported and self._reported.state == "stopped"
        if not self._is_training() and not is_leaving:
            self._process.terminate()

    def _owes_progress(self) -> bool:
        return self._is_training()  # what the script does before and after its run may take any time

    def _dump_stacks(self) -> None:
        self._process.send_signal(signal.SIGABRT if os.name == "posix" else signal.SIGTERM)
        self._wait_for_exit(1.0)

    def _ending(self, stop_signal: int) -> Ending:
        reported = self._reported
        code = self._process.returncode
        # A script that caught its run's exception and exited with 0 has dealt with it.
        if reported and reported.state != "finished" and (code != 0 or reported.state == "stopped"):
            return reported
        if stop_signal and code:
            return Ending("stopped", history.UNSAVED, 128 + stop_signal)
        if code == 0 and not self._is_training():
            return FINISHED
        was_killed = code < 0 or code > 0xFFFF  # by a signal, or on Windows by an exception's status
        if was_killed or self._is_training():
            return Ending("crashed", cause_of_exit(code), 1)
        return Ending("failed", cause_of_exit(code), code)

    def _close(self) -> None:
        self._process.kill()
        self._process.wait()
