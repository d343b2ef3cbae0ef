"""This is the program that talks to one store or tracker. `uploads.py` starts it, and reads its answers.

Each job imports what it needs itself, so that the program starts quickly.
"""

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from harness.record import mirror_progress
from harness.record.folder import RunFolder
from harness.remote import mirrored, uploads
from harness.runtime import console, signals, urls
from harness.runtime.errors import HarnessError, Superseded

POLL_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 15.0  # between two tries
FINAL_TRIES = 3
SILENT_SECONDS = 10.0  # for which the end of a command waits for a store that answers nothing at all

_orders = {order: threading.Event() for order in (uploads.FINISH, uploads.HURRY, uploads.FAILED)}
_finishing = _orders[uploads.FINISH]


class Upload(Protocol):
    """An `Upload` copies a run to a mirror or to a tracker, round by round."""

    def send(self, final: bool) -> bool:
        """Do one round, and return whether there is more to send. `final` says that the command is over."""

    def note(self, problem: str) -> None:
        """Take note that a round has failed."""


def fetch(url: str, home: str, wanted: dict[str, Any], inside: bool) -> int:
    """Make a temporary copy of the run at a URL, or of each run under it, and answer with their URLs."""
    from harness.remote import fetch
    from harness.remote.mirror import Mirror
    from harness.remote.records import DamagedMirror

    fetched = []
    for run_url in Mirror(url).mirrors_inside() if inside else [url]:
        mirror = Mirror(run_url)
        mirror.read()
        try:
            if not mirror.holds_run():
                continue
        except DamagedMirror as problem:
            if run_url == url:
                raise
            console.warn(f"Passing over {run_url}. {problem}")
            continue
        folder = RunFolder(mirrored.place_for(home, run_url, mirrored.Wanted(**wanted)))
        fetch.fetch(mirror, folder, mirrored.Wanted(**wanted))
        if mirror.damage:
            console.warn(mirror.damage)
        whole_steps = [step for step in mirror.record.steps() if not mirror.is_damaged(step)]
        damage = fetch.known_damage(mirror)
        newest = max(whole_steps if damage else mirror.record.steps(), default=None)
        mirror_progress.write(folder, run_url, newest, mirror.record.time, damage)
        fetched.append(run_url)
    _answer(result=fetched)
    return 0


def mend(url: str, path: str, damaged_step: int | None = None) -> int:
    """Bring a folder up to its mirror between two attempts, while the mirror's own worker goes on.

    With `damaged_step`, only fetch a checkpoint to go back to from that one.
    """
    from harness.remote.catch_up import catch_up, fetch_fallback
    from harness.remote.mirror import Mirror

    mirror = Mirror(url)
    mirror.read()
    if damaged_step is not None:
        fetch_fallback(mirror, RunFolder(Path(path)), damaged_step)
    elif mirror.holds_run():
        catch_up(mirror, RunFolder(Path(path)))
    _answer(result=None)
    return 0


def mirror(
    url: str, path: str, writer: str, rules: dict[str, Any], leave_shards: bool, stage: dict[str, Any] | None = None
) -> int:
    """Keep a mirror up to date. `stage` is the last answer of an earlier worker of this command, if there was one."""
    from harness.remote import shard_transfer
    from harness.remote.mirror_upload import MirrorUpload
    from harness.remote.mirror_writer import MirrorWriter
    from harness.remote.takeover import Stage, Takeover

    folder = RunFolder(Path(path))
    destination = MirrorWriter(url, writer, functools.partial(shard_transfer.awaited, folder))
    takeover = Takeover(
        destination, folder, Stage(**(stage or {})), lambda reached: _answer(result=vars(reached)), leave_shards
    )
    if stage is None:
        takeover.prepare()
    upload = MirrorUpload(
        destination,
        folder,
        takeover,
        rules,
        is_hurried=_orders[uploads.HURRY].is_set,
        has_failed=_orders[uploads.FAILED].is_set,
    )
    threading.Thread(target=_give_up_on_silence, args=(destination.is_current, upload, url), daemon=True).start()
    return _follow(upload, folder, "the mirror")


def shards(task: str, **arguments: Any) -> int:
    """Do one of `shard_transfer.TASKS` for a rank, and answer with its result."""
    from harness.remote import shard_transfer

    _answer(result=shard_transfer.TASKS[task](**arguments))
    return 0


def tracker(kind: str, place: str, path: str, is_mirrored: bool) -> int:
    """Keep a tracker up to date."""
    from harness.remote.trackers.upload import TrackerUpload

    folder = RunFolder(Path(path))
    return _follow(TrackerUpload(kind, place, folder, is_mirrored), folder, f"log.{kind}={place}")


def _follow(upload: Upload, folder: RunFolder, name: str) -> int:
    """Send until the command is over and all is sent, and return the exit status. Whatever fails is tried again."""
    failures = 0
    final_failures = 0
    lock = _lock_of(folder)
    while lock == _lock_of(folder):  # or else the folder was replaced, and is another run's
        final = _finishing.is_set()
        try:
            has_more = upload.send(final)
        except Superseded as problem:
            upload.note(str(problem))
            return uploads.SUPERSEDED
        except Exception as problem:  # a tracker's client raises whatever it likes
            text = _one_line(problem, name)
            upload.note(text)
            if not failures:
                _tell(folder, console.warn, f"{text} Training does not wait, and it is tried again.")
            failures += 1
            if final:
                final_failures += 1
                if final_failures == FINAL_TRIES:
                    return uploads.GAVE_UP
                time.sleep(1)
            else:
                _finishing.wait(min(2 ** min(failures - 1, 9), LONGEST_PAUSE_SECONDS))
            continue
        if failures:
            _tell(folder, console.say, f"{name.replace('the ', 'The ', 1)} is within reach again, and catches up.")
        failures = 0
        if not has_more:
            if final:
                return 0
            _finishing.wait(POLL_SECONDS)
    return uploads.GAVE_UP


def _give_up_on_silence(ping: Callable[[], object], upload: Upload, url: str) -> None:
    """Once the command is over, end this process if the store stops answering small requests.

    A large upload on a slow link cannot be told from a frozen store in any other way.
    """
    _finishing.wait()
    answered = threading.Event()

    def keep_asking() -> None:
        while True:
            time.sleep(2)
            with contextlib.suppress(HarnessError):
                ping()
                answered.set()

    threading.Thread(target=keep_asking, daemon=True).start()
    while answered.wait(SILENT_SECONDS):
        answered.clear()
    upload.note(f"Cannot reach {url}: it has not answered for {SILENT_SECONDS:.0f} s.")
    os._exit(uploads.GAVE_UP)


def _one_line(problem: Exception, name: str) -> str:
    """Return a failure as one short sentence without secrets."""
    text = str(problem) if isinstance(problem, HarnessError) else f"Cannot send to {name}: {problem}"
    return urls.redacted(text.splitlines()[0])[:400].rstrip(".") + "."


def _lock_of(folder: RunFolder) -> int | None:
    """Return the inode of the folder's lock file, which changes if the folder is replaced."""
    return os.stat(folder.lock).st_ino if folder.lock.exists() else None


def _tell(folder: RunFolder, show: Callable[[str], None], text: str) -> None:
    with console.copied_to(folder.log):
        show(text)


def _answer(**content: Any) -> None:
    print(json.dumps(content), file=_answers, flush=True)


def _obey(pipe: int) -> None:
    """Take orders from the command. The end of the pipe means that the command has died."""
    while order := os.read(pipe, 1):
        _orders[order].set()
    os._exit(uploads.GAVE_UP)


def main(job: str, arguments: str) -> int:
    """Do a job, given its arguments as JSON, and return the exit status."""
    signals.die_with_parent()
    for number in signals.STOP_SIGNALS:  # they reach every process of a job, and the last checkpoint is yet to come
        signal.signal(number, signal.SIG_IGN)
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a read of standard input can block the loading of a DLL
    threading.Thread(target=_obey, args=(pipe,), daemon=True).start()
    jobs: dict[str, Callable[..., int]] = {each.__name__: each for each in (fetch, mend, mirror, shards, tracker)}
    try:
        return jobs[job](**json.loads(arguments))
    except HarnessError as problem:
        _answer(error=type(problem).__name__, text=str(problem))
    except OSError as problem:
        _answer(error="RunError", text=f"{problem}. Check the path, its permissions and the free space.")
    return uploads.GAVE_UP


if __name__ == "__main__":
    _answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is not an answer
    sys.exit(main(*sys.argv[1:]))
