"""This module turns a table's cells into a model's inputs, by an encoding that was learnt from it or from another."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.data.builtin import cells
from harness.data.builtin.tabular.tables import Table
from harness.data.builtin.tabular.troubles import Troubles
from harness.data.order import Order
from harness.runtime import console

_LARGEST = 1e38  # float32 holds little more
_MOST_AS_CATEGORIES = 50  # a column with more different values than this is better dropped than taken for categories


def is_date(cell: str) -> bool:
    """Return whether a cell is a date, with either the day or the month first."""
    return cells.days(cell, "dmy") is not None or cells.days(cell, "mdy") is not None


def date_order(table: Table, name: str, usual: str | None) -> str | None:
    """Return "dmy" or "mdy" if a column's dates show which comes first, as 31/01/2024 does, or else `usual`."""
    distinct = set(table.columns[name])
    readable = {order: sum(cells.days(cell, order) is not None for cell in distinct) for order in ("dmy", "mdy")}
    return usual if readable["dmy"] == readable["mdy"] else max(readable, key=readable.__getitem__)


def quantities(
    table: Table, name: str, column: Mapping[str, Any], troubles: Troubles, learning: bool = False
) -> np.ndarray | None:
    """Return a column's values as floats, with NaN for missing cells. If a cell is no value, note that and return None.

    While `learning`, a plain number among amounts such as 12% or 1.2k is no value, since its scale is unknown.
    """
    unit = column.get("unit")
    values: dict[str, float] = {}
    unusable = []
    bare = None  # a number without the unit that the column has
    for cell in dict.fromkeys(table.columns[name]):
        value = math.nan if table.lacks_quantity(cell) else cells.quantity(cell, column, table.decimal)
        if (
            unit
            and not cells.is_currency(unit)
            and cells.number(cell, table.decimal)
            and not table.lacks_quantity(cell)
        ):
            bare = cell
            value = None if learning else value
        if value is None or abs(value) > _LARGEST:
            unusable.append(cell)
        else:
            values[cell] = value
    if unusable:
        _note_unusable(table, name, column, unusable, troubles, learning)
        return None
    if bare:
        console.warn(f"{table.place(name, bare)}: {bare} has no unit, and is read as {bare} {unit}.")
    return np.array([values[cell] for cell in table.columns[name]])


def _note_unusable(
    table: Table, name: str, column: Mapping[str, Any], unusable: list[str], troubles: Troubles, learning: bool
) -> None:
    """Note a column's cells that are no values, with the setting that is likeliest to cure that."""
    cell = unusable[0]
    where = f"{table.place(name, cell)}: {cell!r}"
    if "date" in column and column["date"] is None and is_date(cell):
        fault = f"{where} may begin with the day or the month. Write dates as 2024-01-31"
        if learning:
            troubles.add(f"{fault}, or add data.date_order=mdy for the month, and for the day", date_order="dmy")
        else:
            troubles.add(f"{fault}.")
        return
    wanted = "date" if "date" in column else f"amount in {column['unit']}" if column.get("unit") else "number"
    others = f", nor is {console.some(map(repr, unusable[1:]), 2)}" if len(unusable) > 1 else ""
    fault = f"{where} is not a usable {wanted}{others}. Correct it"
    if not learning:
        troubles.add(f"{fault}.")
    elif len(unusable) <= 3 and not any(character.isdigit() for text in unusable for character in text):
        keep = troubles.override("categorical", [name])
        words = [*table.missing, *unusable]
        troubles.add(f"{fault}. If the column holds categories, add {keep}. If that means missing, add", missing=words)
    elif len(set(table.columns[name])) <= _MOST_AS_CATEGORIES:
        troubles.add(f"{fault}, or if the column holds categories, add", categorical=[name])
    else:
        keep = troubles.override("categorical", [name])
        troubles.add(f"{fault}. If the column holds categories, add {keep}. To leave it out, add", drop=[name])


@dataclass(frozen=True)
class Inputs:
    """This record holds a table's inputs with one entry for each cell, however many categories a column has."""

    values: torch.Tensor  # of (row, column): a standardised number, 1 for a category, and 0 for what is missing
    positions: torch.Tensor  # of (row, column): which of the model's inputs gets that value
    width: int  # how many inputs the model has

    def dense(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """Return these rows as the model takes them, with one input for each category."""
        values = self.values[rows]
        return values.new_zeros(len(values), self.width).scatter_(1, self.positions[rows].long(), values)


def parsed(table: Table, encoding: cells.Encoding, troubles: Troubles, exact: bool = False) -> dict[str, np.ndarray]:
    """Return each column's numbers with NaN for missing ones, or its categories' indices with -1 for none.

    With `exact`, a category has to be spelled as in the encoding.
    """
    columns = {}
    for name, column in encoding.items():
        if "categories" in column:
            columns[name] = _category_indices(table, name, column["categories"], exact)
            continue
        if "date" in column:
            column = {**column, "date": date_order(table, name, column["date"])}
        values = quantities(table, name, column, troubles)
        if values is not None:
            columns[name] = values
    return columns


def _category_indices(table: Table, name: str, categories: list[str], exact: bool) -> np.ndarray:
    """Return the index of each cell's category, or -1, and warn of values that are no category."""
    find = cells.Categories(categories, table.decimal, exact).index
    indices = {cell: find(cell) for cell in dict.fromkeys(table.columns[name]) if not table.lacks_category(cell)}
    if unseen := [cell for cell, index in indices.items() if index is None]:
        console.warn(f"{name} has values that no training row has, which count as missing: {console.some(unseen, 3)}.")
    known = {cell: index for cell, index in indices.items() if index is not None}
    return np.array([known.get(cell, -1) for cell in table.columns[name]], np.int64)


def inputs(columns: Mapping[str, np.ndarray], encoding: cells.Encoding) -> Inputs:
    """Return the inputs for the result of `parsed`. Missing cells and unknown categories become zeros."""
    used = {name: column for name, column in encoding.items() if column.get("categories") != []}
    shape = len(next(iter(columns.values()))), len(used)
    values = np.empty(shape, np.float32)
    positions = np.empty(shape, np.int32)
    width = 0
    for index, (name, column) in enumerate(used.items()):
        if "categories" in column:
            values[:, index] = columns[name] >= 0
            positions[:, index] = width + columns[name].clip(0)
            width += len(column["categories"])
        else:
            values[:, index] = np.nan_to_num((columns[name] - column["mean"]) / column["std"])
            positions[:, index] = width
            width += 1
    return Inputs(torch.from_numpy(values), torch.from_numpy(positions), width)


class WideRows:
    """This sample source, which is also a dataset, gives each category its input only in the batch at hand."""

    def __init__(self, rows: Inputs, labels: torch.Tensor, device: torch.device) -> None:
        self._inputs = Inputs(rows.values.to(device), rows.positions.to(device), rows.width)
        self._labels = labels.to(device)
        self.targets = labels.numpy()

    @property
    def dataset(self) -> "WideRows":
        return self

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        label = self._labels[index]
        return self._inputs.dense(slice(index, index + 1 or None))[0], label

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[list[torch.Tensor]]:
        """Yield `[inputs, labels]` for each span of `order`."""
        indices = torch.from_numpy(np.asarray(order) % len(self)).to(self._labels.device)
        for span in spans:
            yield [self._inputs.dense(indices[span]), self._labels.index_select(0, indices[span])]
