"""epochs.csv: the curve with one line for each epoch."""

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
    def __init__(self, path: Path, epoch: int, totals: dict[str, Any] | None, curve: Path | None = None) -> None:
        """Go on in `epoch`. `totals` are those of its steps so far. A damaged table is made anew from `curve`."""
        self._path, self._spare = path, path.with_suffix(".new.csv")
        self.totals: dict[str, Any] = dict(totals or _no_totals())
        self._waiting: list[dict[str, Any]] = []  # lines that the disk has refused
        self._change(lambda path: self._mend(path, epoch, curve))

    def _mend(self, path: Path, epoch: int, curve: Path | None) -> None:
        if not curve or is_whole(path, epoch, curve):
            _drop_from(path, epoch)
            return
        console.warn(f"{path} is missing or damaged, so it is made anew from {curve.name}, without the times.")
        with contextlib.suppress(FileNotFoundError):
            os.replace(path, path.with_suffix(".damaged.csv"))
        so_far, self.totals = self.totals, _no_totals()
        for number, group in itertools.groupby(filter(None, rows.read(curve)), lambda row: row.get("epoch")):
            for row in group if number is not None and number < epoch else ():
                self.add(row, math.nan)
                self.add_evaluation({key: row[key] for key in filter(keys.is_evaluation, row)})
            self._end(number or 0)
        self.totals = so_far
        self._write_waiting(path)

    def add(self, row: Row, seconds: float) -> None:
        totals = self.totals
        totals["step"] = row["step"]
        totals["seconds"] += seconds
        if (loss := row.get(keys.LOSS)) is not None:
            totals["loss"] += loss
            totals["losses"] += 1

    def add_evaluation(self, evaluation: dict[str, float]) -> None:
        self.totals["scores"] = {**self.totals["scores"], **evaluation}

    def end(self, epoch: int) -> None:
        self._end(epoch)
        self._flush()

    def _end(self, epoch: int) -> None:
        totals, self.totals = self.totals, _no_totals()
        if totals["step"] is None:
            return
        mean = totals["loss"] / totals["losses"] if totals["losses"] else ""
        line = dict(zip(_FIRST, (epoch, totals["step"], mean), strict=True))
        line.update({console.as_cell(key): value for key, value in totals["scores"].items()})
        line["seconds"] = "" if math.isnan(totals["seconds"]) else round(totals["seconds"], 3)
        self._waiting.append(line)

    def close(self) -> None:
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
        """Excel locks a file for as long as it shows it. Meanwhile the table goes on in a copy."""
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
    """Whether the table has a line for each of the curve's epochs before `epoch`, and is as this module writes it."""
    first = next(filter(None, rows.read(curve)), {}).get("epoch")
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")[:-1] if path.is_file() else []
    wanted = [b"%d" % number for number in range(epoch if first is None else first, epoch)]
    if not lines:
        return not wanted
    numbers = [line.partition(b",")[0] for line in lines[1 : 1 + len(wanted)]]
    return lines[0].startswith(b"epoch,step,") and numbers == wanted and not any(b"\0" in line for line in lines)


def _append(path: Path, line: dict[str, Any]) -> None:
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
    files.write_whole(path, _encode([wider, *([one.get(name, "") for name in wider] for one in table)]).encode())


def _drop_from(path: Path, epoch: int) -> None:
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
