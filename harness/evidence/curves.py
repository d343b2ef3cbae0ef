"""A whole metrics.jsonl in memory, as a column for each key."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.metrics import keys, rows


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray

    def between(self, after: int, until: int) -> list[float]:
        first, last = np.searchsorted(self.steps, [after, until], side="right")
        return self.values[first:last].tolist()


@dataclass(frozen=True)
class Curves:
    steps: np.ndarray  # of every row, in the file's order
    series: dict[str, Series]
    damaged: list[int]  # line numbers

    @property
    def loss(self) -> Series | None:
        key = keys.main_loss(self.series)
        return self.series[key] if key else None


def read(path: Path) -> Curves:
    steps, damaged = array("d"), []
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
    for number, row in enumerate(rows.read(path), 1):
        if row is None:
            damaged.append(number)
            continue
        steps.append(step := row["step"])
        for key, value in row.items():
            if "/" in key and type(value) in (float, int):
                column = columns[key]
                column.append(step)
                column.append(value)
    series = {key: Series(np.asarray(one)[0::2].copy(), np.asarray(one)[1::2]) for key, one in columns.items()}
    return Curves(np.asarray(steps).astype(np.int64), series, damaged)
