"""This module makes the attempts of a user's script, for `harness run` and for the commands that run one again."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from harness.launch.supervision.child import PendingStop
from harness.launch.supervision.command_child import CommandChild
from harness.launch.supervision.supervisor import Attempts, Recovery, restarts_are_spent
from harness.record import code_record
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.script import control
from harness.script.control import Control, ScratchRun

NO_RUN_WARNING_SECONDS = 30.0


class ScriptAttempts(Attempts):
    """Each of these attempts starts the script in a new interpreter, with the code that the first one ran."""

    def __init__(
        self,
        argv: Sequence[str],
        max_restarts: int = 5,
        hang_seconds: float | None = 600,
        scratch_run: ScratchRun | None = None,
        cwd: str | None = None,
        code: Path | None = None,
    ) -> None:
        """`argv` is what follows `python`. The output of a `scratch_run` is shown only if it fails.

        `code` is the index of a run's recorded code, which is then run in place of the files on disk.
        """
        if not code and argv[0] != "-m" and not Path(cwd or "", argv[0]).is_file():
            raise InputError(f"There is no script {argv[0]}. Correct the path.")
        self._argv = argv
        self._max_restarts = max_restarts
        self._hang_seconds = hang_seconds
        self._scratch_run = scratch_run
        self._cwd = cwd
        self._code = code
        self._count = 0  # of the attempts so far
        self._warn_of_no_run_at: float | None = None
        if not scratch_run:
            self._warn_of_no_run_at = time.monotonic() + min(NO_RUN_WARNING_SECONDS, hang_seconds or float("inf"))

    def open(self, stack: contextlib.ExitStack) -> None:
        shared = stack.enter_context(tempfile.TemporaryDirectory(prefix="harness-run-", ignore_cleanup_errors=True))
        self._control = Control(Path(shared))
        self.heartbeat = self._control.heartbeat()
        if self._scratch_run:
            self._control.send_scratch_run(self._scratch_run)

    def make(self, pending_stop: PendingStop) -> Ending:
        with tempfile.TemporaryFile() as output:
            self.child = self._start(output if self._scratch_run else None)
            ending = self.child.wait(self._hang_seconds, pending_stop)
            if self._scratch_run and ending.state == "failed":
                output.seek(0)
                console.error(f"The script failed:\n{output.read()[-4000:].decode(errors='replace').rstrip()}")
        run_path, reported_ending = self._control.reported()
        if run_path:
            self.folder = RunFolder(run_path)
        elif ending.state == "finished" and not self._scratch_run:
            console.warn("The script opened no harness.Run, so there was nothing to supervise.")
        if self.folder and self.folder.is_run() and not reported_ending:
            with contextlib.suppress(InputError), self.folder.locked():  # another process may have taken the run
                self.record_end(self.folder, ending)
        self._pin_code()
        return ending

    def prepare_replay(self) -> None:
        console.say("Running the script again, to see whether that comes back.")

    def report_crash(self, ending: Ending) -> None:
        console.warn(f"The script crashed {self.describe_crash(ending)}.")

    def recover(self, ending: Ending, fruitless: int, pending_stop: PendingStop) -> Recovery:
        if ending.fault in ("out of memory", "no kernel"):
            console.error("A restart would not cure that. Once it is cured, run the command again.")
            return Recovery.GIVE_UP
        if restarts_are_spent(fruitless, self._max_restarts):
            restarts = console.count(self._max_restarts, "restart")
            console.error(f"Giving up after {restarts} without a new checkpoint (--max-restarts).")
            return Recovery.GIVE_UP
        return Recovery.RESTART

    def _start(self, output: IO[bytes] | None) -> CommandChild:
        self._count += 1
        environment = {"PYTHONFAULTHANDLER": "1", **os.environ}
        environment[control.VARIABLE] = f"{self._control.path}{os.pathsep}{self._count}"
        interpreter = [sys.executable]
        if self._is_edited():
            interpreter += ["-m", "harness.script.recorded_script"]
            environment[code_record.VARIABLE] = str(self._code)
        return CommandChild(
            [*interpreter, *self._argv],
            self._control,
            self.heartbeat,
            environment=environment,
            cwd=self._cwd,
            output=output,
            while_no_run=self._warn_of_no_run,
        )

    def _warn_of_no_run(self) -> None:
        """Say once that the script is unprotected, if it has gone on for a while without opening a run."""
        if self.folder or self._warn_of_no_run_at is None or time.monotonic() < self._warn_of_no_run_at:
            return
        self._warn_of_no_run_at = None
        console.warn(
            "The script has opened no harness.Run yet. Until it does, nothing is saved and no hang is noticed. "
            "If it is training already, put its loop inside `with harness.Run(folder) as run:`."
        )

    def _pin_code(self) -> None:
        """Make later attempts run the code that the run recorded, whatever has been edited since."""
        if self.folder and self.heartbeat.begun and code_record.is_whole(self.folder):
            record = code_record.latest(self.folder)
            if record and "__main__" in record.modules:
                self._code = record.path.absolute()

    def _is_edited(self) -> bool:
        """Return whether a file on disk differs from the recorded code that is to run."""
        if not self._code:
            return False
        sources = code_record.CodeRecord.at(self._code).sources().values()
        return any(not Path(path).is_file() or Path(path).read_bytes() != content for path, content in sources)
