"""This module runs the worker processes that copy a run to its mirror and its trackers while its folder is locked."""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import in_mirror, store
from harness.config.schema import CheckpointConfig, LogConfig
from harness.record.folder import RunFolder
from harness.remote.records import DamagedMirror
from harness.runtime import console, errors, signals
from harness.runtime.errors import HarnessError, InputError, RunError, Superseded
from harness.runtime.heartbeat import Heartbeat

# A worker's exit status, beside 0 for "all is sent". After any other, it was killed, and is started again.
GAVE_UP = 1
SUPERSEDED = 3

# What a worker is told on its standard input, a byte each.
FINISH = b"f"  # the command is over: send what is left, and exit
HURRY = b"h"  # a stop signal has come: leave out whatever can wait
FAILED = b"x"  # the command has failed: claim nothing that is not claimed yet

TRACKER_SECONDS = 120.0  # for which the end of a command waits for a tracker
HURRIED_SECONDS = 20.0  # for which it does after a stop signal, the mirror's time included


@contextlib.contextmanager
def running(
    folder: RunFolder,
    url: str | None,
    log: LogConfig,
    rules: CheckpointConfig,
    heartbeat: Heartbeat,
    leave_shards: bool = False,
) -> Iterator[None]:
    """Copy the run to the mirror at `url` and to the trackers in `log`, for as long as the block lasts.

    On entering, the folder is mended and brought up to date from the mirror. The mirror is claimed only once an attempt
    records its start. On leaving, what is left is sent. `leave_shards` is for ranks that fetch their own.
    """
    places = {kind: place for kind, place in {"mlflow": log.mlflow, "wandb": log.wandb}.items() if place}
    for kind in places:
        _require(f"log.{kind}", kind, kind)
    if not (url or places):
        yield
        return
    path = str(folder.path.absolute())
    mirror = None
    trackers = {}
    with contextlib.ExitStack() as stack:
        if url:
            _require("A mirror", "obstore", "mirror")
            writer = secrets.token_hex(8)
            mirror = _Uploader(
                "mirror", url=url, path=path, writer=writer, rules=vars(rules), leave_shards=leave_shards
            )
            stack.callback(mirror.end)
            mirror.wait_until_prepared()
            mirror.watch(heartbeat)
        for kind, place in places.items():
            trackers[kind] = _Uploader("tracker", kind=kind, place=place, path=path, is_mirrored=bool(url))
            stack.callback(trackers[kind].end)
            trackers[kind].watch(heartbeat)
        handled_before = sys.exc_info()[1]
        try:
            yield
        except BaseException as error:
            problem = _finish(folder, mirror, trackers, heartbeat, error)
            if problem and isinstance(error, SystemExit):  # a pause or a stop is no success without its checkpoint
                raise problem from None
            if problem and not isinstance(error, Superseded):
                console.error(str(problem))
            raise
        # A script's `Run` closes this block from its own `__exit__`, while the script's exception is on its way.
        passing = sys.exc_info()[1]
        if problem := _finish(folder, mirror, trackers, heartbeat, None if passing is handled_before else passing):
            raise problem


def before_restart(folder: RunFolder, url: str | None) -> None:
    """Take the newest checkpoint from the mirror if the folder's is damaged. Call this between two attempts."""
    if not url or not folder.newest_good(skip_mirrored=True).damaged:
        return
    try:
        ask("mend", url=url, path=str(folder.path.absolute()))
    except HarnessError as problem:  # the attempt falls back on an older one, and the mirror keeps its own
        console.warn(f"The newest checkpoint is damaged, and could not be taken from the mirror. {problem}")


def ask(job: str, **arguments: Any) -> Any:
    """Have a worker do one job with a store, and return its result or raise its error."""
    _require("A URL", "obstore", "mirror")
    with _start(job, arguments) as process:
        try:
            return _answer_of(process)
        finally:
            process.kill()


def _require(setting: str, module: str, extra: str) -> None:
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin):  # a folder named wandb is no package
        raise InputError(f'{setting} needs {module}. Install it with: pip install "resumable-harness[{extra}]"')


def _start(job: str, arguments: dict[str, Any]) -> "subprocess.Popen[bytes]":
    search_path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "OMP_NUM_THREADS": "1"}
    argv = [sys.executable, "-m", "harness.remote.worker", job, json.dumps(arguments)]
    with signals.deferred():
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0)


def _answer_of(process: "subprocess.Popen[bytes]") -> Any:
    """Wait for a worker's next line, and return the result in it or raise the error in it."""
    assert process.stdout
    line = process.stdout.readline()
    if not line:
        raise RunError("The process that talks to the store has died. Check the free memory, and try again.")
    answer = json.loads(line)
    if "error" in answer:
        kind = (
            DamagedMirror if answer["error"] == DamagedMirror.__name__ else getattr(errors, answer["error"], RunError)
        )
        raise kind(answer["text"])
    return answer["result"]


class _Uploader:
    """An `_Uploader` is one worker process, which is started again if it is killed."""

    def __init__(self, job: str, **arguments: Any) -> None:
        self.arguments = arguments
        self._job = job
        self._process = _start(job, arguments)
        self._told = b""  # all of it, for a worker that is started again
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None

    def wait_until_prepared(self) -> None:
        """Wait until a mirror's worker has brought the folder up to date, and raise its error if it refuses."""
        self.arguments["stage"] = _answer_of(self._process)

    def watch(self, heartbeat: Heartbeat) -> None:
        """Keep the worker alive from a thread, and tell the attempt if another machine takes the mirror over."""
        self._watcher = threading.Thread(target=self._keep_alive, args=(heartbeat,), daemon=True)
        self._watcher.start()

    def _keep_alive(self, heartbeat: Heartbeat) -> None:
        while self._wait_for_exit() not in (0, GAVE_UP, SUPERSEDED) and not self._ended.wait(1):
            self._close()
            self._process = _start(self._job, self.arguments)
            self._write(self._told)
        if self._process.returncode == SUPERSEDED:
            heartbeat.stopping.superseded = True

    def _wait_for_exit(self) -> int:
        """Return the worker's exit status. A mirror's worker reports its claim meanwhile, which the next must know."""
        with contextlib.suppress(HarnessError, OSError, ValueError):  # the pipe's end
            while self._job == "mirror":
                self.arguments["stage"] = _answer_of(self._process)
        return self._process.wait()

    def tell(self, order: bytes) -> None:
        if order not in self._told:
            self._told += order
            self._write(order)

    def _write(self, orders: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(orders)

    def finish(self, keep_waiting: Callable[[], bool]) -> int | None:
        """Have the worker send what is left. Return its exit status, or None if `keep_waiting` says no before."""
        assert self._watcher
        self.tell(FINISH)
        while self._watcher.is_alive() and keep_waiting():
            self._watcher.join(0.2)
        return self._process.returncode

    def end(self) -> None:
        self._ended.set()
        self._process.kill()
        self._close()

    def _close(self) -> None:
        self._process.__exit__(None, None, None)


def _finish(
    folder: RunFolder,
    mirror: _Uploader | None,
    trackers: dict[str, _Uploader],
    heartbeat: Heartbeat,
    error: BaseException | None,
) -> RunError | None:
    """Wait until the workers have sent what is left, and return the error to raise if the mirror lacks something."""
    began = time.monotonic()
    is_stop = isinstance(error, signals.Stopped | KeyboardInterrupt) or bool(heartbeat.stopping.requested)
    has_failed = error is not None and not isinstance(error, SystemExit)
    with signals.StopSignals() as stop:

        def keep_waiting_for_mirror() -> bool:
            if mirror and (is_stop or stop.received):
                mirror.tell(HURRY)
            return True  # its worker gives up by itself if the store does not answer

        def keep_waiting_for_tracker() -> bool:
            if is_stop or stop.received:
                return time.monotonic() - began < HURRIED_SECONDS
            return time.monotonic() - mirror_ended < TRACKER_SECONDS

        if mirror and has_failed:
            mirror.tell(FAILED)
        keep_waiting_for_mirror()
        status = mirror.finish(keep_waiting_for_mirror) if mirror else 0
        if status == SUPERSEDED:
            return Superseded()
        mirror_ended = time.monotonic()
        for tracker in trackers.values():
            tracker.tell(FINISH)
        for kind, tracker in trackers.items():
            if tracker.finish(keep_waiting_for_tracker) != 0:
                console.warn(f"log.{kind} lacks the last steps. Run the same command later, and it catches up.")
    return _not_sent(folder, mirror.arguments["url"]) if mirror and status else None


def _not_sent(folder: RunFolder, url: str) -> RunError:
    """Return the error for a last checkpoint that the mirror lacks, which says where that checkpoint is."""
    last_step = max(store.steps(folder.checkpoints), default=0)
    if in_mirror.applies(store.path_of(folder.checkpoints, last_step)):
        return RunError(
            f"The last checkpoint could not be confirmed in {url}, and {folder} has only its manifest. Keep the run's "
            "folder on every host, since the ranks leave their last shards there. Once the store is within reach, the "
            "same command, with resume=auto for the trainer, completes the upload, or trains the last steps again if a "
            "shard is lost."
        )
    return RunError(
        f"The last checkpoint is in {folder}, and could not be sent to {url}. Keep that folder. Once the store is "
        "within reach, the same command, with resume=auto for the trainer, completes the upload."
    )
