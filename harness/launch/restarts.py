"""When to try again after a crash, and when to give up."""

import time
from collections.abc import Callable

from harness.checkpoint import store
from harness.record import history
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.heartbeat import Heartbeat

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0


def newest_step(folder: RunFolder | None) -> int:
    """That of the newest checkpoint, or -1 if there is none but the one that the run began with."""
    if folder is None:
        return -1
    first = next((attempt.start_step for attempt in folder.history()), 0)
    return max(set(store.steps(folder.checkpoints)) - {first}, default=-1)


def record(folder: RunFolder, ending: Ending, heartbeat: Heartbeat) -> None:
    """Close the record of an attempt that could not."""
    last = next(reversed(folder.history()), None)
    if last and last.state is None and heartbeat.begun:
        details = {"state": ending.state, "cause": ending.cause}
        history.append(folder.attempts, history.event("end", last.number, heartbeat.step, **details))


def pause_after(fruitless: int) -> float:
    """The first restart is immediate. `fruitless` attempts in a row have made no new checkpoint."""
    return min(FIRST_PAUSE_SECONDS * 2 ** min(fruitless - 2, 20), LONGEST_PAUSE_SECONDS) if fruitless > 1 else 0.0


def wait(fruitless: int, stop: Callable[[], int]) -> None:
    pause = pause_after(fruitless)
    console.say(f"Restarting in {console.duration(pause)}." if pause else "Restarting.")
    until = time.monotonic() + pause
    while time.monotonic() < until and not stop():
        time.sleep(0.1)
