"""This module watches one attempt's process: it passes a stop on, notices a hang, and learns how the attempt ended."""

import abc
from collections.abc import Callable

from harness.record.ending import Ending, stopped_by
from harness.runtime import console
from harness.runtime.heartbeat import Heartbeat, Watchdog

POLL_SECONDS = 0.1
EXIT_SECONDS = 10.0  # a process that has lost its device may never finish exiting

PendingStop = Callable[[], int]  # returns the number of the stop signal that has arrived, or 0


def ending_before_overlap(heartbeat: Heartbeat, cause: str) -> Ending:
    """Return the clean stop of an attempt that had saved, and then died or hung in its unsaved extra step."""
    console.warn(f"The run is saved. The extra step after its stop failed ({cause}), so a resume will not repeat it.")
    if heartbeat.stopping.obeyed:
        return stopped_by(heartbeat.stopping.obeyed)
    return Ending("stopped", "trainer.stop_at", 0)


class Child(abc.ABC):
    """A child is a started attempt that shares a heartbeat with this process. It is forked, or is a command."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        heartbeat.begun = False
        heartbeat.stopping.overlapping = False

    def wait(self, hang_seconds: float | None, pending_stop: PendingStop) -> Ending:
        """Watch the attempt until it ends, or makes no progress for `hang_seconds`. Its process is gone afterwards."""
        try:
            ending = self._watch(hang_seconds, pending_stop)
        finally:
            self._close()
        if ending.state == "crashed" and self._heartbeat.stopping.overlapping:
            return ending_before_overlap(self._heartbeat, ending.cause)
        return ending

    def _watch(self, hang_seconds: float | None, pending_stop: PendingStop) -> Ending:
        heartbeat = self._heartbeat
        watchdog = Watchdog(heartbeat, hang_seconds)
        while self._is_still_running():
            heartbeat.stopping.requested = pending_stop()
            if heartbeat.stopping.requested:
                self._stop_unless_saving(heartbeat.stopping.requested)
            if not self._owes_progress():
                watchdog = Watchdog(heartbeat, hang_seconds)
            if watchdog.too_long():
                self._dump_stacks()
                return Ending("crashed", f"hang: no progress for {console.duration(watchdog.seconds)}", 1)
        return self._ending(pending_stop())

    @abc.abstractmethod
    def kill(self) -> None:
        """End the process at once."""

    @abc.abstractmethod
    def _is_still_running(self) -> bool:
        """Wait up to POLL_SECONDS for the attempt to end, and return whether it goes on."""

    @abc.abstractmethod
    def _stop_unless_saving(self, number: int) -> None:
        """End the process for signal `number`, unless it is training, and so will save and stop by itself."""

    def _owes_progress(self) -> bool:
        """Return whether a silent heartbeat now means a hang."""
        return True

    @abc.abstractmethod
    def _dump_stacks(self) -> None:
        """Have the hung process write out its threads' stacks."""

    @abc.abstractmethod
    def _ending(self, stop_signal: int) -> Ending:
        """Return how the attempt ended, from what it reported or else from its exit status."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Kill the process if it is still there, and release what was shared with it."""
