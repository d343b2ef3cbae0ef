"""The processes that copy a run to its mirror and its trackers, for as long as its folder is locked."""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.config.schema import CheckpointConfig, LogConfig
from harness.record.folder import RunFolder
from harness.runtime import console, errors, signals
from harness.runtime.errors import InputError, RunError, Superseded
from harness.runtime.heartbeat import Heartbeat

SUPERSEDED = 3  # an uploader's exit status
TRACKER_SECONDS = 120.0  # for which the end of a command waits for a tracker


def _require(setting: str, module: str, extra: str) -> None:
    found = importlib.util.find_spec(module)
    if not (found and found.origin):  # a folder named wandb is no package
        raise InputError(f'{setting} needs {module}. Install it with: pip install "resumable-harness[{extra}]"')


def _start(job: str, arguments: dict[str, Any]) -> "subprocess.Popen[bytes]":
    places = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, places)), "OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-m", "harness.remote.worker", job, json.dumps(arguments)]
    with signals.deferred():
        return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0)


def _answer_of(process: "subprocess.Popen[bytes]") -> Any:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise RunError("The process that talks to the store has died. Check the free memory, and try again.")
    if "error" in (answer := json.loads(line)):
        raise getattr(errors, answer["error"])(answer["text"])
    return answer["result"]


def ask(job: str, **arguments: Any) -> Any:
    _require("A URL", "obstore", "mirror")
    with _start(job, arguments) as process:
        try:
            return _answer_of(process)
        finally:
            process.kill()


class _Uploader:
    """One process, which is started again if it is killed."""

    def __init__(self, job: str, **arguments: Any) -> None:
        self._job, self.arguments = job, arguments
        self.process, self._finishing, self._ended = _start(job, arguments), False, threading.Event()
        self._watcher: threading.Thread | None = None

    def watch(self, heartbeat: Heartbeat) -> None:
        def watch() -> None:
            while self.process.wait() not in (0, 1, SUPERSEDED) and not self._ended.wait(1):
                self._close()
                self.process = _start(self._job, self.arguments)
                if self._finishing:
                    self._tell_to_finish()
            if self.process.returncode == SUPERSEDED:
                heartbeat.superseded = True

        self._watcher = threading.Thread(target=watch, daemon=True)
        self._watcher.start()

    def _tell_to_finish(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError, ValueError):
            self.process.stdin.write(b"\n")

    def finish(self, seconds: float | None = None) -> int | None:
        """Its exit status, once it has sent all or given up."""
        assert self._watcher
        self._finishing = True
        self._tell_to_finish()
        self._watcher.join(seconds)
        return self.process.returncode

    def end(self) -> None:
        self._ended.set()
        self.process.kill()
        self._close()

    def _close(self) -> None:
        self.process.__exit__(None, None, None)


@contextlib.contextmanager
def running(
    folder: RunFolder, url: str | None, log: LogConfig, rules: CheckpointConfig, heartbeat: Heartbeat
) -> Iterator[None]:
    """On entering, the mirror is claimed, and fetched if it is ahead. On leaving, what is left is sent."""
    places = {kind: place for kind, place in {"mlflow": log.mlflow, "wandb": log.wandb}.items() if place}
    for kind in places:
        _require(f"log.{kind}", kind, kind)
    path, mirror, trackers = str(folder.path.absolute()), None, {}
    with contextlib.ExitStack() as stack:
        if url:
            _require("A mirror", "obstore", "mirror")
            mirror = _Uploader("mirror", url=url, path=path, writer=secrets.token_hex(8), rules=vars(rules))
            stack.callback(mirror.end)
            mirror.arguments["claimed"] = _answer_of(mirror.process)
            mirror.watch(heartbeat)
        for kind, place in places.items():
            trackers[kind] = _Uploader("tracker", kind=kind, place=place, path=path, is_mirrored=bool(url))
            stack.callback(trackers[kind].end)
            trackers[kind].watch(heartbeat)
        try:
            yield
        except BaseException as error:
            problem = _finish(folder, url, mirror, trackers)
            if problem and isinstance(error, SystemExit):  # a pause or a stop is no success without its checkpoint
                raise problem from None
            if problem and not isinstance(error, Superseded):
                console.error(str(problem))
            raise
        if problem := _finish(folder, url, mirror, trackers):
            raise problem


def _finish(
    folder: RunFolder, url: str | None, mirror: _Uploader | None, trackers: dict[str, _Uploader]
) -> RunError | None:
    with signals.StopSignals() if mirror or trackers else contextlib.nullcontext():
        status = mirror.finish() if mirror else 0
        if status == SUPERSEDED:
            return Superseded()
        for kind, tracker in trackers.items():
            if tracker.finish(TRACKER_SECONDS) != 0:
                console.warn(f"log.{kind} lacks the last steps. Run the same command later, and it catches up.")
    if status:
        return RunError(
            f"The last checkpoint is in {folder}, and could not be sent to {url}. Keep that folder. "
            "Once the store is within reach, the same command, with resume=auto for the trainer, completes the upload."
        )
    return None
