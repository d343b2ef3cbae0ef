"""`MetricsLog` takes each step's row to metrics.jsonl, and on to epochs.csv, TensorBoard and the terminal."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.metrics import keys, rows
from harness.metrics.epochs import Epochs
from harness.metrics.progress import Progress
from harness.metrics.rows import Row
from harness.metrics.speed import Speedometer
from harness.metrics.tensorboard import Board
from harness.runtime import console, files
from harness.runtime.errors import NonFinite

FETCH_SECONDS = 0.5  # between reads of an accelerator's results, each of which waits for it
VIEW_SECONDS = 0.25  # between updates of TensorBoard and the terminal
_PLAIN = {int, float}


class MetricsLog:
    """This log writes one attempt's rows. It reads values from an accelerator in batches, so that steps do not wait."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        epochs: Epochs,
        board: Board | None = None,
        progress: Progress | None = None,
        on_row: Callable[[Row], object] = lambda row: None,
        clock: Callable[[], float] = time.monotonic,
        digest: int | None = None,
        data_remedy: str | None = None,
        whole_digest: int | None = None,
    ) -> None:
        """Open the curve at `path` for appending. `on_row` is called with each row once it is written.

        `digest` covers the file's rows before its last one. Without it, the running digest covers only new rows.
        `whole_digest` covers the last row too, as it was written. It is given only if that row has been damaged since.
        `data_remedy` is said once if the steps spend much of their time waiting for data.
        """
        self._path = path
        self._file = files.Appender(path)
        self._on_row = on_row
        self._clock = clock
        self.epochs = epochs
        self.board = board
        self.progress = progress
        self.last: Row = {}
        self.digest = digest or 0  # without the last row, which may yet be amended
        self._last_line = b"" if digest is None else rows.last_line(path)
        self._digest_with_lost_row = whole_digest
        self._waiting: list[tuple[float, Row]] = []  # rows whose values may still be on the device
        self._unviewed: list[tuple[float, Row]] = []  # rows that TensorBoard and the terminal have yet to get
        self._last_row_at = self._fetched = clock()
        self._viewed = -math.inf
        self._to_wall_clock = time.time() - self._last_row_at
        self._speed = Speedometer(device, self._last_row_at, data_remedy)
        self._warned = False

    def add(self, row: Row, samples: int, evaluation: dict[str, float], last: bool, waited: float = 0.0) -> None:
        """Take a finished step's row. A tensor in it is read later, together with others.

        `waited` is the number of seconds for which the step had to wait for its batches.
        """
        now = self._clock()
        row.update(self._speed.add(now, samples, waited, evaluated=bool(evaluation), last=last))
        self._waiting.append((now, row))
        on_device = len(self._waiting) > 1 or not _PLAIN.issuperset(map(type, row.values()))
        if evaluation:
            self.epochs.add_evaluation(evaluation)
        if not on_device or last or evaluation or now - self._fetched >= FETCH_SECONDS:
            self._write(on_device)
            if last or evaluation or now - self._viewed >= VIEW_SECONDS:
                self._view(last)

    def _write(self, on_device: bool = True) -> None:
        """Write the waiting rows to the curve. Raise `NonFinite` at the first whose loss has diverged."""
        waiting, self._waiting = self._waiting, []
        if on_device:
            _fetch([row for _, row in waiting])
            self._fetched = self._clock()
        for added_at, row in waiting:
            if not math.isfinite(sum(row.values())):
                _raise_if_diverged(row)
            self.digest = self.whole_digest()
            self._digest_with_lost_row = None
            self._last_line = rows.encode(row)
            self._file.write(self._last_line)
            self.epochs.add(row, added_at - self._last_row_at)
            self._last_row_at = added_at
            self.last = row
            self._unviewed.append((added_at + self._to_wall_clock, row))
            self._on_row(row)
        if self._file.problem and not self._warned:
            console.warn(f"Could not write to {self._path}: {self._file.problem}. Its rows wait in memory.")
        self._warned = self._file.problem is not None

    def _view(self, last: bool = False) -> None:
        """Send the newly written rows to TensorBoard and the terminal."""
        if not self._unviewed:
            return
        self._viewed = self._clock()
        unviewed, self._unviewed = self._unviewed, []
        if self.board:
            self.board.rows(unviewed)
        if self.progress:
            self.progress.show(unviewed[-1][1], self._speed.text(), last)

    def whole_digest(self) -> int:
        """Return the digest of the rows so far, the last one included."""
        return self._digest_with_lost_row or rows.chained(self.digest, self._last_line)

    def end_epoch(self, epoch: int) -> None:
        """Write the waiting rows, and then the epoch's line in epochs.csv."""
        self._write()
        self.epochs.end(epoch)

    def flush(self) -> None:
        """Bring every file up to the last step."""
        self._write()
        self._file.write()
        self._view()

    def durability(self) -> Callable[[], None]:
        """Return a function, for any thread, that syncs the rows written so far or raises OSError."""
        problem = self._file.problem

        def sync() -> None:
            if problem:
                raise problem
            files.sync(self._path)

        return sync

    def amend(self, step: int, values: dict[str, Any]) -> None:
        """Add values to the last row, which is that of `step`."""
        self.flush()
        numbers = {key: float(value) for key, value in values.items()}
        rows.amend(self._path, numbers)
        if self._last_line:
            self._last_line = rows.last_line(self._path)
        if self.board:
            self.board.rows([(time.time(), {"step": step, **numbers})])

    def abandon(self, finished: bool = False) -> None:
        """Close the open files without opening any path, since the folder may no longer be this run's."""
        if self.board:
            self.board.close(finished)
        if self.progress:
            self.progress.close()
        self._file.close()

    def close(self, finished: bool) -> None:
        """Complete TensorBoard's file and epochs.csv, and close everything."""
        if self.board:
            self.board.rows(self._unviewed)
        self.epochs.close()
        self.abandon(finished)


def _raise_if_diverged(row: Row) -> None:
    main_loss = keys.main_loss(row)
    for key, value in row.items():
        if keys.diverged(key, value, main_loss):
            raise NonFinite(f"At step {row['step']}, {key} is {value}.", row["step"])


def _fetch(waiting: list[Row]) -> None:
    """Replace the tensors in the rows by their values, with one wait for each device."""
    by_device: dict[torch.device, list[tuple[Row, str]]] = defaultdict(list)
    for row in waiting:
        for key, value in row.items():
            if isinstance(value, torch.Tensor):
                by_device[value.device].append((row, key))
            elif type(value) not in _PLAIN:
                row[key] = float(value)
    for places in by_device.values():
        values = torch.stack([row[key].float().reshape(()) for row, key in places]).tolist()
        for (row, key), value in zip(places, values, strict=True):
            row[key] = value
