"""The program that talks to one store or tracker. `uploaders.py` starts it, and reads its one answer."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.record import mirror_progress
from harness.record.folder import RunFolder
from harness.remote import mirrored
from harness.remote.uploads import SUPERSEDED
from harness.runtime import console, signals, urls
from harness.runtime.errors import HarnessError, Superseded, Unreachable

POLL_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 15.0
FINAL_TRIES = 3

_finishing = threading.Event()


def _answer(**content: Any) -> None:
    print(json.dumps(content), file=_answers, flush=True)


def fetch(url: str, home: str, wanted: dict[str, Any], inside: bool) -> int:
    from harness.remote.fetch import fetch
    from harness.remote.mirror import Mirror

    found = []
    for mirror in map(Mirror, Mirror(url).mirrors_inside() if inside else [url]):
        if mirror.read().checkpoints:
            folder = RunFolder(mirrored.place_for(home, mirror.url, mirrored.Wanted(**wanted)))
            fetch(mirror, folder, mirrored.Wanted(**wanted))
            mirror_progress.write(folder, mirror.url, max(map(int, mirror.record.checkpoints)), mirror.record.time)
            found.append(mirror.url)
    _answer(result=found)
    return 0


def mirror(url: str, path: str, writer: str, rules: dict[str, Any], claimed: bool | None = None) -> int:
    """`claimed` is what an earlier process of this command answered, if there was one."""
    from harness.remote.mirror_upload import MirrorUpload

    upload = MirrorUpload(url, folder := RunFolder(Path(path)), writer, rules)
    if claimed is None:
        try:
            upload.claim(may_fetch=True)
        except Unreachable as problem:
            if (mirror_progress.read(folder) or {}).get("url") != url or not folder.is_run():
                raise Unreachable(f"{problem} Nothing is started, since the run may be there. Try again.") from None
            _answer(result=False)
        else:
            _answer(result=True)
            return _follow(upload, folder)
    return _follow(upload, folder, upload.rejoin if claimed else lambda: upload.claim(may_fetch=False))


def tracker(kind: str, place: str, path: str, is_mirrored: bool) -> int:
    from harness.remote.trackers.upload import TrackerUpload

    folder = RunFolder(Path(path))
    return _follow(TrackerUpload(kind, place, folder, is_mirrored), folder, name=f"log.{kind}={place}")


def _follow(upload: Any, folder: RunFolder, first: Callable[[], object] | None = None, name: str = "") -> int:
    """Send until the run is over and all is sent. Whatever goes wrong is tried again."""
    failures = final_failures = 0
    lock = _lock_of(folder)
    while lock == _lock_of(folder):  # or else the folder was replaced, and is another run's
        final = _finishing.is_set()
        try:
            if first:
                first()
            first, more = None, upload.send(final)
        except Superseded as problem:
            upload.note(str(problem))
            return SUPERSEDED
        except Exception as problem:  # a tracker's client raises whatever it likes
            text = (
                str(problem)
                if isinstance(problem, HarnessError)
                else f"Cannot send to {name or 'the mirror'}: {problem}"
            )
            upload.note(text := urls.redacted(text.splitlines()[0])[:400].rstrip(".") + ".")
            if not failures:
                _tell(folder, console.warn, f"{text} Training does not wait, and it is tried again.")
            failures, final_failures = failures + 1, final_failures + final
            if final_failures == FINAL_TRIES:
                return 1
            time.sleep(1) if final else _finishing.wait(min(2 ** min(failures - 1, 9), LONGEST_PAUSE_SECONDS))
            continue
        if failures:
            _tell(folder, console.say, f"{name or 'The mirror'} is within reach again, and catches up.")
        failures = 0
        if not more:
            if final:
                return 0
            _finishing.wait(POLL_SECONDS)
    return 1


def _lock_of(folder: RunFolder) -> int | None:
    return os.stat(folder.lock).st_ino if folder.lock.exists() else None


def _tell(folder: RunFolder, how: Callable[[str], None], text: str) -> None:
    with console.copied_to(folder.log):
        how(text)


def _obey(pipe: int) -> None:
    """A line means that the run is over. The pipe's end means that the command has died."""
    if os.read(pipe, 1):
        _finishing.set()
        while os.read(pipe, 1):
            pass
    os._exit(1)


def main(job: str, arguments: str) -> int:
    signals.die_with_parent()
    for number in signals.STOP_SIGNALS:  # they reach every process of a job, and the last checkpoint is yet to come
        signal.signal(number, signal.SIG_IGN)
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a read of standard input can block the loading of a DLL
    threading.Thread(target=_obey, args=(pipe,), daemon=True).start()
    try:
        return {"fetch": fetch, "mirror": mirror, "tracker": tracker}[job](**json.loads(arguments))  # type: ignore[operator]
    except HarnessError as problem:
        _answer(error=type(problem).__name__, text=str(problem))
    except OSError as problem:
        _answer(error="RunError", text=f"{problem}. Check the path, its permissions and the free space.")
    return 1


if __name__ == "__main__":
    _answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is not the answer
    sys.exit(main(*sys.argv[1:]))
