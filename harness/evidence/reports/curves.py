"""This module reads a whole metrics.jsonl into memory, as one column for each key."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.metrics import keys, rows


@dataclass(frozen=True)
class Series:
    """A Series holds the values of one logged key, with the step of each."""

    steps: np.ndarray
    values: np.ndarray

    def between(self, after: int, until: int) -> list[float]:
        """Return the values of the steps after `after`, up to and including `until`."""
        first, last = np.searchsorted(self.steps, [after, until], side="right")
        return self.values[first:last].tolist()


@dataclass(frozen=True)
class Curves:
    """Curves hold every logged series of a run."""

    steps: np.ndarray  # of every row, in the file's order
    series: dict[str, Series]
    damaged: list[int]  # line numbers

    @property
    def loss(self) -> Series | None:
        """Return the series of the training loss, whatever the loop calls it."""
        key = keys.main_loss(self.series)
        return self.series[key] if key else None


def read(path: Path) -> Curves:
    """Read a metrics.jsonl, passing over damaged lines and values that are not finite."""
    steps = array("d")
    damaged = []
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
    for number, row in enumerate(rows.read(path), 1):
        if row is None:
            damaged.append(number)
            continue
        step = row["step"]
        steps.append(step)
        for key, value in row.items():
            if "/" in key and type(value) in (float, int):
                column = columns[key]
                column.append(step)
                column.append(value)
    series = {}
    for key, column in columns.items():
        pairs = np.asarray(column)
        series[key] = Series(pairs[0::2].copy(), pairs[1::2])
    return Curves(np.asarray(steps).astype(np.int64), series, damaged)
