"""What an attempt and its supervisor share: signs of life in one direction, a stop in the other."""

import contextlib
import ctypes
import re
import sys
import time
from collections.abc import Callable, Iterator

SLOW = 10.0
FOREVER = float("inf")

_SLOW_TO_IMPORT = re.compile(
    r"torchvision|timm|torchmetrics|sklearn|pandas|peft|transformers\.models\.\w+\.modeling_\w+"
)


class Heartbeat(ctypes.Structure):
    """A few numbers, in shared memory when there is a supervisor."""

    _fields_ = (
        ("beats", ctypes.c_int64),  # grows whenever the attempt gets something done
        ("step", ctypes.c_int64),
        ("patience", ctypes.c_double),  # multiplies recovery.hang_seconds
        ("begun", ctypes.c_bool),  # from here on the attempt has work to lose
        ("stop", ctypes.c_int),  # the signal that the supervisor received
        ("overlapping", ctypes.c_bool),  # the run is saved and stopped, and only its overlap step is still running
        ("stop_signal", ctypes.c_int),  # the signal that it was stopped for, or 0 for a pause
        ("superseded", ctypes.c_bool),  # another machine has claimed the mirror
        ("began", ctypes.c_double),  # when the command did, if a supervisor has said
        ("device", ctypes.c_char * 64),  # the one that an earlier attempt under this supervisor had
        ("libraries", ctypes.c_char * 1024),  # that it imported, and that are worth importing before a fork
    )
    beats: int
    step: int
    patience: float
    begun: bool
    stop: int
    overlapping: bool
    stop_signal: int
    superseded: bool
    began: float
    device: bytes
    libraries: bytes

    def note_libraries(self) -> None:
        self.libraries = " ".join(filter(_SLOW_TO_IMPORT.fullmatch, list(sys.modules))).encode()[:1023]

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def patient(self, factor: float = SLOW) -> Iterator[None]:
        """Mark work that may take longer than a step without being a hang."""
        before, self.patience = self.patience, max(factor, self.patience)
        try:
            yield
        finally:
            self.beat()
            self.patience = before


class Watchdog:
    """Measures how long an attempt has gone without a sign of life."""

    def __init__(self, heartbeat: Heartbeat, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._heartbeat, self._limit, self._clock = heartbeat, limit, clock
        self._beats, self._looked = -1, clock()
        self.seconds = 0.0

    def too_long(self) -> bool:
        now, beats = self._clock(), self._heartbeat.beats
        # Time in which the watcher did not run either, as after Ctrl-Z, is no silence.
        self.seconds = self.seconds + min(now - self._looked, 1.0) if beats == self._beats else 0.0
        self._beats, self._looked = beats, now
        return self._limit is not None and self.seconds > self._limit * max(self._heartbeat.patience, 1.0)
