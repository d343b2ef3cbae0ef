"""An attempt and its supervisor share a `Heartbeat`: signs of life go in one direction, and a stop in the other."""

import contextlib
import ctypes
import re
import sys
import time
from collections.abc import Callable, Iterator

# These factors multiply recovery.hang_seconds.
SLOW = 10.0
FOREVER = float("inf")

_SLOW_TO_IMPORT = re.compile(
    r"torchvision|timm|torchmetrics|sklearn|pandas|peft|transformers\.models\.\w+\.modeling_\w+"
)


class StopChannel(ctypes.Structure):
    """A StopChannel tells an attempt to stop, and tells its supervisor how far the stop has come."""

    _fields_ = (
        ("requested", ctypes.c_int),  # the signal that the supervisor has received
        ("superseded", ctypes.c_bool),  # another machine has claimed the mirror
        ("overlapping", ctypes.c_bool),  # the run is saved and stopped, and only its overlap step is still running
        ("obeyed", ctypes.c_int),  # the signal that the run was stopped for, or 0 for a pause
    )
    requested: int
    superseded: bool
    overlapping: bool
    obeyed: int


class Handover(ctypes.Structure):
    """A Handover holds what each attempt under one supervisor inherits from the command and from earlier attempts."""

    _fields_ = (
        ("began", ctypes.c_double),  # when the command began, or 0 if no supervisor has said
        ("device", ctypes.c_char * 64),  # the device that an earlier attempt had
        ("libraries", ctypes.c_char * 1024),  # those that it imported, and that are worth importing before a fork
    )
    began: float
    device: bytes
    libraries: bytes

    def note_libraries(self) -> None:
        """Record which slow libraries this process has imported, so that the next attempt starts sooner."""
        self.libraries = " ".join(filter(_SLOW_TO_IMPORT.fullmatch, list(sys.modules))).encode()[:1023]


class Heartbeat(ctypes.Structure):
    """A Heartbeat shows that an attempt is alive. It lies in shared memory when there is a supervisor."""

    _fields_ = (
        ("beats", ctypes.c_int64),  # this grows whenever the attempt gets something done
        ("step", ctypes.c_int64),
        ("patience", ctypes.c_double),  # this multiplies recovery.hang_seconds
        ("begun", ctypes.c_bool),  # from here on the attempt has work to lose
        ("stopping", StopChannel),
        ("handover", Handover),
    )
    beats: int
    step: int
    patience: float
    begun: bool
    stopping: StopChannel
    handover: Handover

    def beat(self) -> None:
        """Give a sign of life."""
        self.beats += 1

    @contextlib.contextmanager
    def extend_deadline(self, factor: float = SLOW) -> Iterator[None]:
        """Let the work in the with-block take `factor` times as long as a step before it counts as a hang."""
        before = self.patience
        self.patience = max(factor, before)
        try:
            yield
        finally:
            self.beat()
            self.patience = before


class Watchdog:
    """A Watchdog measures how long an attempt has gone without a sign of life."""

    def __init__(self, heartbeat: Heartbeat, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._heartbeat = heartbeat
        self._limit = limit
        self._clock = clock
        self._beats = -1
        self._looked_at = clock()
        self.seconds = 0.0

    def too_long(self) -> bool:
        """Look at the heartbeat, and return whether it has been silent for longer than the limit."""
        now = self._clock()
        beats = self._heartbeat.beats
        if beats == self._beats:
            # Time in which the watcher did not run either, as after Ctrl-Z, is no silence.
            self.seconds += min(now - self._looked_at, 1.0)
        else:
            self.seconds = 0.0
        self._beats = beats
        self._looked_at = now
        return self._limit is not None and self.seconds > self._limit * max(self._heartbeat.patience, 1.0)
