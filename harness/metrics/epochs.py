"""epochs.csv: the curve with one line for each epoch."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.metrics import rows as metrics
from harness.metrics.rows import Row
from harness.runtime import console, files

_FIRST = ["epoch", "step", "train/loss"]


class Epochs:
    def __init__(self, path: Path, epoch: int, totals: dict[str, Any] | None) -> None:
        """Go on in `epoch`. `totals` are those of its steps so far."""
        self._path = path
        self.totals: dict[str, Any] = dict(totals or _no_totals())
        self._drop_from(epoch)
        self._file = files.Appender(path)
        self._columns = self._read(1)[0] if path.stat().st_size else []

    def add(self, row: Row, seconds: float) -> None:
        totals = self.totals
        totals["step"] = row["step"]
        totals["seconds"] += seconds
        if (loss := row.get(metrics.LOSS)) is not None:
            totals["loss"] += loss
            totals["losses"] += 1

    def add_scores(self, scores: dict[str, float]) -> None:
        self.totals["scores"] = {**self.totals["scores"], **scores}

    def end(self, epoch: int) -> None:
        totals, self.totals = self.totals, _no_totals()
        if totals["step"] is None:
            return
        mean = totals["loss"] / totals["losses"] if totals["losses"] else ""
        line = dict(zip(_FIRST, (epoch, totals["step"], mean), strict=True))
        line.update({_as_text(key): value for key, value in totals["scores"].items()})
        line["seconds"] = round(totals["seconds"], 3)
        if line.keys() - set(self._columns):
            self._widen(line)
        self._file.write(_encode([[line.get(column, "") for column in self._columns]]))

    def close(self) -> None:
        self._file.close()

    def _read(self, most: int | None = None) -> list[list[str]]:
        with open(self._path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return list(csv.reader([file.readline()] if most else file))

    def _widen(self, columns: Iterable[str]) -> None:
        wider = [*(name for name in dict.fromkeys([*self._columns, *columns]) if name != "seconds"), "seconds"]
        try:
            self._file.write()
            lines = [dict(zip(self._columns, line, strict=False)) for line in self._read()[1:]]
            files.write_whole(self._path, _encode([wider, *([o.get(c, "") for c in wider] for o in lines)]))
        except OSError as problem:
            console.warn(f"Could not add columns to {self._path}: {problem}")
            return
        self._file.close()
        self._file, self._columns = files.Appender(self._path), wider

    def _drop_from(self, epoch: int) -> None:
        files.repair_tail(self._path)
        if self._path.is_file():
            with open(self._path, "r+b") as file:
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


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    name = console.plain(name).replace("\n", "\\n")
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _encode(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()
