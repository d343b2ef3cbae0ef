"""This module writes epochs.csv, which sums the curve up in one line for each epoch."""

import codecs
import contextlib
import csv
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.metrics import keys, rows
from harness.metrics.rows import Row
from harness.runtime import console, files

_FIRST = ["epoch", "step", "train/loss"]


class Epochs:
    """This object adds up the current epoch's rows, and appends a line to epochs.csv when the epoch ends."""

    def __init__(self, path: Path, epoch: int, totals: dict[str, Any] | None, curve: Path | None = None) -> None:
        """Continue in `epoch`, whose steps so far add up to `totals`. A damaged table is rebuilt from `curve`."""
        self._path = path
        self._spare = path.with_suffix(".new.csv")  # written while another program has the table locked
        self.totals: dict[str, Any] = dict(totals or _no_totals())
        self._waiting: list[dict[str, Any]] = []  # lines that the disk has refused
        self._change(lambda path: self._mend(path, epoch, curve))

    def _mend(self, path: Path, epoch: int, curve: Path | None) -> None:
        """Make the table end just before `epoch`: cut off later lines, or rebuild it if it is damaged."""
        if not curve or is_whole(path, epoch, curve):
            _drop_from(path, epoch)
            return
        console.warn(f"{path} is missing or damaged, so it is made anew from {curve.name}, without the times.")
        with contextlib.suppress(FileNotFoundError):
            os.replace(path, path.with_suffix(".damaged.csv"))
        current_totals = self.totals
        self.totals = _no_totals()
        for number, group in itertools.groupby(filter(None, rows.read(curve)), lambda row: row.get("epoch")):
            if number is None or number >= epoch:
                continue
            for row in group:
                self.add(row, math.nan)
                self.add_evaluation({key: row[key] for key in filter(keys.is_evaluation, row)})
            self._end(number)
        self.totals = current_totals
        self._write_waiting(path)

    def add(self, row: Row, seconds: float) -> None:
        """Count a step's loss and duration towards the current epoch."""
        totals = self.totals
        totals["step"] = row["step"]
        totals["seconds"] += seconds
        if (loss := row.get(keys.LOSS)) is not None:
            totals["loss"] += loss
            totals["losses"] += 1

    def add_evaluation(self, evaluation: dict[str, float]) -> None:
        """Put an evaluation's metrics on the current epoch's line. Later values replace earlier ones."""
        self.totals["scores"] = {**self.totals["scores"], **evaluation}

    def end(self, epoch: int) -> None:
        """Write the line of an epoch that has ended, and begin new totals."""
        self._end(epoch)
        self._flush()

    def _end(self, epoch: int) -> None:
        """Turn the totals into a line that waits to be written, unless the epoch had no step."""
        totals = self.totals
        self.totals = _no_totals()
        if totals["step"] is None:
            return
        mean = totals["loss"] / totals["losses"] if totals["losses"] else ""
        line = dict(zip(_FIRST, (epoch, totals["step"], mean), strict=True))
        line.update({console.as_cell(key): value for key, value in totals["scores"].items()})
        line["seconds"] = "" if math.isnan(totals["seconds"]) else round(totals["seconds"], 3)
        self._waiting.append(line)

    def close(self) -> None:
        """Write the lines that still wait, and warn if the disk refuses them."""
        self._flush()
        if self._waiting:
            console.warn(f"Could not write {console.count(len(self._waiting), 'line')} to {self._path}.")

    def _flush(self) -> None:
        with contextlib.suppress(OSError, csv.Error):  # the checkpoint writer reports a failing disk
            self._change(self._write_waiting)

    def _write_waiting(self, path: Path) -> None:
        while self._waiting:
            _append(path, self._waiting[0])
            del self._waiting[0]

    def _change(self, change: Callable[[Path], None]) -> None:
        """Apply `change` to the table, or to a spare copy while the table is locked, as Excel does to show it."""
        try:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._spare, self._path)
            change(self._path)
        except PermissionError:
            if not self._spare.exists():
                files.write_whole(self._spare, self._path.read_bytes())
                console.warn(f"{self._path} is locked. Until it is closed, its lines go to {self._spare.name}.")
            change(self._spare)


def is_whole(path: Path, epoch: int, curve: Path) -> bool:
    """Return whether the table is well formed, and has a line for each of the curve's epochs before `epoch`."""
    first = next(filter(None, rows.read(curve)), {}).get("epoch")
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")[:-1] if path.is_file() else []
    epochs = range(epoch if first is None else first, epoch)
    if len(epochs) >= len(lines):  # the first line is the header
        return not epochs
    wanted = [b"%d" % number for number in epochs]
    numbers = [line.partition(b",")[0] for line in lines[1 : 1 + len(wanted)]]
    return lines[0].startswith(b"epoch,step,") and numbers == wanted and not any(b"\0" in line for line in lines)


def _append(path: Path, line: dict[str, Any]) -> None:
    """Append a line to the table. If it brings a new column, rewrite the table with that column."""
    files.repair_tail(path)
    with open(path, "a+", encoding="utf-8", errors="replace", newline="") as file:
        file.seek(0)
        lines = csv.reader(file)
        columns = [name.removeprefix("\ufeff") for name in next(lines, [])]
        if line.keys() <= set(columns):
            file.seek(0, os.SEEK_END)
            file.write(_encode([[line.get(name, "") for name in columns]]))
            return
        table = [*(dict(zip(columns, old, strict=False)) for old in lines), line]
    wider = [*(name for name in dict.fromkeys([*columns, *line]) if name != "seconds"), "seconds"]
    cells = [[entry.get(name, "") for name in wider] for entry in table]
    files.write_whole(path, _encode([wider, *cells]).encode())


def _drop_from(path: Path, epoch: int) -> None:
    """Cut the lines of `epoch` and later epochs off the table."""
    files.repair_tail(path)
    with open(path, "a+b") as file:
        cut = None
        for offset, line in files.lines_backwards(file):
            number = line.partition(b",")[0]
            if not offset or (number.isdigit() and int(number) < epoch):
                break
            cut = offset
        if cut is not None:
            file.truncate(cut)


def _no_totals() -> dict[str, Any]:
    return {"step": None, "loss": 0.0, "losses": 0, "seconds": 0.0, "scores": {}}


def _encode(lines: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
