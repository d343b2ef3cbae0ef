"""`harness run`: a user's script, started again until its run is over."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.launch import restarts
from harness.record import code_record, history
from harness.record.ending import FINISHED, Ending, cause_of_exit, stopped_by
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Watchdog
from harness.script import control
from harness.script.control import Control, Orders

POLL_SECONDS = 0.1
EXIT_SECONDS = 10.0  # a process that has lost its device may never finish exiting


class ScriptSupervisor:
    def __init__(
        self,
        words: Sequence[str],
        max_restarts: int = 5,
        hang_seconds: float | None = 600,
        orders: Orders | None = None,
        cwd: str | None = None,
        code: Path | None = None,
    ) -> None:
        """`words` follow `python`. With `orders`, the script's own output is kept back unless it fails.

        `code` is the index of recorded code, to run in place of the files.
        """
        if not code and words[0] != "-m" and not Path(cwd or "", words[0]).is_file():
            raise InputError(f"There is no script {words[0]}. Correct the path.")
        self._words, self._max_restarts, self._hang_seconds = words, max_restarts, hang_seconds
        self._orders, self._cwd, self._code = orders, cwd, code
        self._process: subprocess.Popen[bytes] | None = None
        self._impatient = False
        self._signals = signals.StopSignals(self._quit)
        self.folder: RunFolder | None = None

    def _quit(self) -> None:
        self._impatient = True
        if self._process:
            self._process.kill()

    def run(self) -> Ending:
        with tempfile.TemporaryDirectory(prefix="harness-run-", ignore_cleanup_errors=True) as shared, self._signals:
            self._control = Control(Path(shared))
            self._heartbeat, fruitless, number = self._control.heartbeat(), 0, 0
            if self._orders:
                self._control.give(self._orders)
            while not self._signals.received:
                before = self.folder, restarts.newest_step(self.folder)
                ending = self._attempt(number := number + 1)
                self._pin_code()
                if ending.replay and not self._signals.received:
                    console.say("Running the script again, to see whether that comes back.")
                    continue
                if ending.state != "crashed" or self._signals.received:
                    return ending
                when = f"after step {self._heartbeat.step}" if self._heartbeat.begun else "while starting"
                console.warn(f"The script crashed {when} ({ending.cause}).")
                newest = restarts.newest_step(self.folder)
                fruitless = 0 if newest >= 0 and (self.folder, newest) != before else fruitless + 1
                if ending.fault in ("out of memory", "no kernel"):
                    console.error("A restart would not cure that. Once it is cured, run the command again.")
                    return ending
                if fruitless > self._max_restarts or not self._max_restarts:
                    restarted = console.count(self._max_restarts, "restart")
                    console.error(f"Giving up after {restarted} without a new checkpoint (--max-restarts).")
                    return ending
                restarts.wait(fruitless, lambda: self._signals.received)
            return stopped_by(self._signals.received)

    def _pin_code(self) -> None:
        """A restart runs what the command started with, whatever has been edited since."""
        if self.folder and self._heartbeat.begun and code_record.is_whole(self.folder):
            record = code_record.latest(self.folder)
            self._code = record.path.absolute() if record and "__main__" in record.modules else self._code

    def _is_edited(self) -> bool:
        sources = code_record.CodeRecord.at(self._code).sources().values() if self._code else ()
        return any(not Path(path).is_file() or Path(path).read_bytes() != content for path, content in sources)

    def _attempt(self, number: int) -> Ending:
        self._control.report(None)
        self._heartbeat.begun, self._heartbeat.stop, self._heartbeat.patience = False, 0, 0
        environment = {
            "PYTHONFAULTHANDLER": "1",
            **os.environ,
            control.VARIABLE: f"{self._control.path}{os.pathsep}{number}",
        }
        recorded = ["-m", "harness.script.recorded_script"] if self._is_edited() else []
        environment.update({code_record.VARIABLE: str(self._code)} if recorded else {})
        with tempfile.TemporaryFile() as output:
            kept = output if self._orders else None
            self._process = process = subprocess.Popen(
                [sys.executable, *recorded, *self._words],
                env=environment,
                cwd=self._cwd,
                stdout=kept,
                stderr=kept,
                preexec_fn=signals.die_with_parent if sys.platform == "linux" else None,
            )
            try:
                ending = self._watch(process)
            finally:
                process.kill()
                process.wait()
            if kept and ending.state == "failed":
                output.seek(0)
                console.error(f"The script failed:\n{output.read()[-4000:].decode(errors='replace').rstrip()}")
        if self.folder and self.folder.is_run() and not self._control.reported()[1]:
            with contextlib.suppress(InputError), self.folder.locked():
                restarts.record(self.folder, ending, self._heartbeat)
        return ending

    def _watch(self, process: "subprocess.Popen[bytes]") -> Ending:
        heartbeat, hang = self._heartbeat, None
        watchdog, exiting = Watchdog(heartbeat, self._hang_seconds), Watchdog(heartbeat, EXIT_SECONDS)
        while hang is None and _is_running(process):
            heartbeat.stop, ending = self._signals.received, self._control.reported()[1]
            training = heartbeat.begun and not ending
            if heartbeat.stop and not training and not (ending and ending.state == "stopped"):
                process.terminate()
            if not training:  # what the script does before and after its run may take any time
                watchdog = Watchdog(heartbeat, self._hang_seconds)
            if ending and ending.fault and exiting.too_long():
                break
            if watchdog.too_long():
                hang = f"hang: no progress for {console.duration(watchdog.seconds)}"
                process.send_signal(signal.SIGABRT if os.name == "posix" else signal.SIGTERM)  # it prints its stacks
                _is_running(process, 1.0)
        path, ending = self._control.reported()
        self.folder, code = RunFolder(path) if path else self.folder, process.returncode
        if hang:
            return Ending("crashed", hang, 1)
        if ending and ending.state != "finished" and (code != 0 or ending.state == "stopped"):
            return ending
        if stop := self._signals.received if code else 0:
            return Ending("stopped", history.UNSAVED, 128 + stop)
        if code == 0 and (ending or not heartbeat.begun):
            if not path and not self._orders:
                console.warn("The script opened no harness.Run, so there was nothing to supervise.")
            return FINISHED
        died = code < 0 or code > 0xFFFF or (heartbeat.begun and not ending)
        return Ending("crashed", cause_of_exit(code), 1) if died else Ending("failed", cause_of_exit(code), code)


def _is_running(process: "subprocess.Popen[bytes]", seconds: float = POLL_SECONDS) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is None
