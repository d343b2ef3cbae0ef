"""The supervisor makes attempt after attempt, until the run is over or another attempt would be pointless."""

import abc
import contextlib
import enum
import time
from collections.abc import Callable
from pathlib import Path

from harness.checkpoint import store
from harness.launch.supervision.child import POLL_SECONDS, Child, PendingStop
from harness.record import history
from harness.record.ending import Ending, stopped_by
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.heartbeat import Heartbeat

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0


class Recovery(enum.Enum):
    """A recovery says what the supervisor is to do after a crash."""

    RESTART = enum.auto()  # try the same again, after a pause
    CHANGED = enum.auto()  # a setting was changed, so try at once, and count the restarts from zero
    GIVE_UP = enum.auto()


class Attempts(abc.ABC):
    """A subclass says how the supervisor starts one kind of attempt, and what may be done about its crash."""

    heartbeat: Heartbeat
    folder: RunFolder | None = None  # a script's is unknown until it opens its run
    log: Path | None = None  # where the supervisor's own messages are copied to
    child: Child | None = None  # the process of the latest attempt
    in_this_process = False  # whether the attempts have no child, and so handle the stop signals themselves
    killed = False  # whether a second Ctrl-C has ended the attempt

    def open(self, stack: contextlib.ExitStack) -> None:  # noqa: B027
        """Set up what all the attempts share. `stack` is closed after the last of them."""

    @abc.abstractmethod
    def make(self, pending_stop: PendingStop) -> Ending:
        """Make one attempt, wait for it, and return how it ended."""

    @abc.abstractmethod
    def prepare_replay(self) -> None:
        """Get ready for the attempt that repeats the steps before a NaN, to see whether it comes back."""

    @abc.abstractmethod
    def report_crash(self, ending: Ending) -> None:
        """Tell the user that the attempt crashed, and why."""

    @abc.abstractmethod
    def recover(self, ending: Ending, fruitless: int, pending_stop: PendingStop) -> Recovery:
        """Decide what follows a crash. The last `fruitless` attempts have made no new checkpoint."""

    def report_stop(self, number: int) -> Ending:
        """Return the ending of a command that signal `number` stopped between two attempts."""
        return stopped_by(number)

    def kill(self) -> None:
        """End the running attempt at once, without a checkpoint."""
        self.killed = True
        if self.child:
            self.child.kill()

    def describe_crash(self, ending: Ending) -> str:
        """Return when and why the attempt crashed, such as "after step 12 (SIGSEGV)"."""
        when = f"after step {self.heartbeat.step}" if self.heartbeat.begun else "while starting"
        return f"{when} ({ending.cause})"

    def record_end(self, folder: RunFolder, ending: Ending) -> None:
        """Write the attempt's end to attempts.jsonl, if it died before it could do so itself."""
        attempts = folder.history()
        if attempts and attempts[-1].state is None and self.heartbeat.begun:
            end = history.event("end", attempts[-1].number, self.heartbeat.step, state=ending.state, cause=ending.cause)
            history.append(folder.attempts, end)


class Supervisor:
    """The supervisor repeats a run's attempts after a crash or a first NaN, and passes stop signals on to them."""

    def __init__(self, attempts: Attempts, also_stop: Callable[[], int] = lambda: 0) -> None:
        """`also_stop` returns the number of a stop signal that another process received, or 0."""
        self.attempts = attempts
        self._also_stop = also_stop
        self.signals = signals.StopSignals(attempts.kill)

    def run(self) -> Ending:
        """Make attempts until one needs no successor, and return how the command ends."""
        attempts = self.attempts
        fruitless = 0  # attempts in a row that made no new checkpoint
        with contextlib.ExitStack() as stack:
            attempts.open(stack)
            if not attempts.in_this_process:
                stack.enter_context(self.signals)
            while not self._pending_stop():
                known_checkpoints = _checkpoints(attempts.folder)
                ending = attempts.make(self._pending_stop)
                if ending.replay:
                    attempts.prepare_replay()
                    continue
                if ending.state != "crashed":
                    return ending
                fruitless = 0 if _has_advanced(attempts.folder, known_checkpoints) else fruitless + 1
                with console.copied_to(attempts.log) if attempts.log else contextlib.nullcontext():
                    attempts.report_crash(ending)
                    if self._pending_stop():
                        return ending
                    match attempts.recover(ending, fruitless, self._pending_stop):
                        case Recovery.GIVE_UP:
                            return ending
                        case Recovery.CHANGED:
                            fruitless = 0
                        case Recovery.RESTART:
                            self._pause(pause_after(fruitless))
            return attempts.report_stop(self._pending_stop())

    def _pending_stop(self) -> int:
        return self.signals.received or self._also_stop()

    def _pause(self, seconds: float) -> None:
        console.say(f"Restarting in {console.duration(seconds)}." if seconds else "Restarting.")
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._pending_stop():
            time.sleep(POLL_SECONDS)


def restarts_are_spent(fruitless: int, max_restarts: int) -> bool:
    """Return whether to give up after `fruitless` attempts without a new checkpoint. A limit of 0 allows no restart."""
    return max_restarts == 0 or fruitless > max_restarts


def pause_after(fruitless: int) -> float:
    """Return the seconds to wait after `fruitless` attempts without a new checkpoint: none at first, then doubling."""
    if fruitless <= 1:
        return 0.0
    doublings = min(fruitless - 2, 20)
    return min(FIRST_PAUSE_SECONDS * 2**doublings, LONGEST_PAUSE_SECONDS)


def _checkpoints(folder: RunFolder | None) -> set[Path]:
    if folder is None:
        return set()
    return {store.path_of(folder.checkpoints, step) for step in store.steps(folder.checkpoints)}


def _has_advanced(folder: RunFolder | None, known_checkpoints: set[Path]) -> bool:
    """Return whether the newest checkpoint is new. The one that a run writes before its first step does not count."""
    if folder is None:
        return False
    first_step = next((attempt.start_step for attempt in folder.history()), 0)
    steps = set(store.steps(folder.checkpoints)) - {first_step}
    return bool(steps) and store.path_of(folder.checkpoints, max(steps)) not in known_checkpoints
