"""Each step's row on its way to metrics.jsonl, the views of that file, and the seam's check."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from harness.checkpoint.writer import NonFinite
from harness.data.order import Position
from harness.metrics import rows as metrics
from harness.metrics.epochs import Epochs
from harness.metrics.progress import Progress
from harness.metrics.rows import Row
from harness.run.dashboard import Dashboard
from harness.run.options import RunOptions
from harness.runtime import console, devices, files

FETCH_SECONDS = 0.5  # between reads of an accelerator's results, each of which waits for it
VIEW_SECONDS = 0.25
SPEED_SECONDS = 1.0


class Recorder:
    def __init__(
        self,
        options: RunOptions,
        attempt: int,
        at: Position,
        total: int | None,
        totals: dict[str, Any] | None,
        device: torch.device,
        on_row: Callable[[Row], object],
    ) -> None:
        self._attempt, self._device, self._on_row = attempt, device, on_row
        self._path = options.folder.metrics
        self._file = files.Appender(self._path)
        self.epochs = Epochs(options.folder.epochs, at.epoch, totals)
        self.dashboard = Dashboard(options, at.step) if options.log.tensorboard else None
        self.progress = Progress(at.step, total) if options.log.progress else None
        self.extra: dict[str, float] = {}  # goes into the next row
        self._waiting: list[tuple[float, Row]] = []  # rows whose values may still be on the device
        self._unviewed: list[tuple[float, Row]] = []
        self.last: Row = {}
        self._added = self._made = self._fetched = self._measured = time.monotonic()
        self._viewed = -math.inf
        self._clock = time.time() - self._made
        self._tallies = [0.0, 0.0], [0.0, 0.0]  # samples and seconds, of steps without scores and with
        self._speed = 0.0
        self._warned = False

    def add(
        self, step: int, epoch: int, values: dict[str, Any], samples: int, scores: dict[str, float], last: bool
    ) -> None:
        """Take a finished step's values. A tensor among them is read later, together with others."""
        now = time.monotonic()
        row = {"step": step, "epoch": epoch, "attempt": self._attempt, **values}
        tally = self._tallies[bool(scores)]
        tally[0] += samples
        tally[1] += now - self._added
        self._added = now
        if last or now - self._measured >= SPEED_SECONDS:
            self._measure(now)
        if self.extra:
            row.update(self.extra)
            self.extra = {}
        self._waiting.append((now, row))
        on_device = len(self._waiting) > 1 or any(type(value) is not float for value in values.values())
        if scores:
            self.epochs.add_scores(scores)
        if not on_device or last or scores or now - self._fetched >= FETCH_SECONDS:
            self._write(on_device)
            if last or scores or now - self._viewed >= VIEW_SECONDS:
                self._view(last)

    def _measure(self, now: float) -> None:
        self.extra["work/samples_per_second"] = self._speed = self._current_speed()
        if (peak := devices.peak_memory(self._device)) is not None:
            self.extra["work/peak_memory_mib"] = peak / 2**20
        self._tallies, self._measured = ([0.0, 0.0], [0.0, 0.0]), now

    def _current_speed(self) -> float:
        """Steps that were followed by an evaluation count only if there has been no other kind."""
        if not self._tallies[0][0] and self._speed:
            return self._speed
        samples, seconds = self._tallies[0] if self._tallies[0][0] else self._tallies[1]
        return samples / max(seconds, 1e-9)

    def _write(self, on_device: bool = True) -> None:
        waiting, self._waiting = self._waiting, []
        if on_device:
            _fetch([row for _, row in waiting])
            self._fetched = time.monotonic()
        for made, row in waiting:
            for key, value in row.items():
                if not math.isfinite(value) and metrics.is_loss(key):
                    raise NonFinite(f"At step {row['step']}, {key} is {value}.")
            self._file.write(metrics.encode(row))
            self.epochs.add(row, made - self._made)
            self._made, self.last = made, row
            self._unviewed.append((made + self._clock, row))
            self._on_row(row)
        if self._file.problem and not self._warned:
            console.warn(f"Could not write to {self._path}: {self._file.problem}. Its rows wait in memory.")
        self._warned = self._file.problem is not None

    def _view(self, last: bool = False) -> None:
        if not self._unviewed:
            return
        self._viewed = time.monotonic()
        rows, self._unviewed = self._unviewed, []
        if self.dashboard:
            self.dashboard.board.rows(rows)
        if self.progress:
            self.progress.show(rows[-1][1], self._speed or self._current_speed(), last)

    def end_epoch(self, epoch: int) -> None:
        self._write()
        self.epochs.end(epoch)

    def flush(self) -> None:
        """Bring every file up to the last step."""
        self._write()
        self._file.write()
        self._view()

    def durability(self) -> Callable[[], None]:
        """A function, for any thread, that makes the rows so far durable or raises OSError."""
        problem = self._file.problem

        def sync() -> None:
            if problem:
                raise problem
            files.sync(self._path)

        return sync

    def amend(self, step: int, values: dict[str, Any]) -> None:
        """Add to the last row, once the loop is over."""
        numbers = {key: float(value) for key, value in values.items()}
        metrics.amend(self._path, numbers)
        if self.dashboard:
            self.dashboard.board.rows([(time.time(), {"step": step, **numbers})])

    def close(self, finished: bool) -> None:
        if self.dashboard:
            self.dashboard.board.rows(self._unviewed)
            self.dashboard.board.close(finished)
        if self.progress:
            self.progress.close()
        self.epochs.close()
        self._file.close()


def _fetch(rows: list[Row]) -> None:
    """Replace the tensors by their values, with one wait for each device."""
    by_device: dict[torch.device, list[tuple[Row, str]]] = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if isinstance(value, torch.Tensor):
                by_device[value.device].append((row, key))
    for places in by_device.values():
        values = torch.stack([row[key].float() for row, key in places]).tolist()
        for (row, key), value in zip(places, values, strict=True):
            row[key] = value
