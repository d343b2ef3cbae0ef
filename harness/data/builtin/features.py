"""This module turns a table's cells into tensors: it standardises numbers, and one-hot encodes categories."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from harness.data.builtin import cache
from harness.data.builtin.tables import Table, is_missing
from harness.runtime import console
from harness.runtime.errors import InputError

MOST_CATEGORIES = 1000
MOST_CLASSES = 20  # a target of more whole numbers than this is taken for a quantity
_NUMBER_WITH_UNIT = re.compile(r"\W{0,3}\d[\d.,\s]*\W{0,2}")  # such as $5, 12% and (3)

Encoding = dict[str, dict[str, Any]]  # for each column, its mean and std, or its categories


def fit(table: Table, names: list[str], categorical: Collection[str], training: np.ndarray) -> Encoding:
    """Learn how to encode the named columns, using only the rows whose indices are in `training`."""
    encoding: Encoding = {}
    for name in names:
        cells = table.columns[name]
        if name not in categorical and _is_numeric(table, cells):
            encoding[name] = _mean_and_std(name, numbers(table, name)[training])
            continue
        levels = sorted({cells[index] for index in training if not is_missing(cells[index])})
        if name not in categorical:
            _require_plausible_categories(table, name, levels, len(training))
        encoding[name] = {"categories": levels}
    return encoding


def _mean_and_std(name: str, values: np.ndarray) -> dict[str, float]:
    """Return the statistics that standardise a column, leaving out its missing values."""
    missing = int(np.isnan(values).sum())
    if missing:
        console.say(f"{name} is missing in {console.count(missing, 'training row')}, which get its mean.")
    present = values[~np.isnan(values)] if missing < len(values) else np.zeros(1)
    return {"mean": float(present.mean()), "std": float(present.std()) or 1.0}


def _require_plausible_categories(table: Table, name: str, levels: list[str], row_count: int) -> None:
    """Refuse a text column that looks like ids, or like numbers with units, rather than like categories."""
    all_different = len(levels) == row_count > 50
    if len(levels) > MOST_CATEGORIES or all_different:
        raise InputError(
            f"The column {name} of {table.path} has {len(levels):,} different texts, such as {levels[0]}. If it "
            f"is an id, add 'data.drop=[{name}]'. If they are categories, 'data.categorical=[{name}]'."
        )
    with_units = [level for level in levels if _NUMBER_WITH_UNIT.fullmatch(level)]
    if 2 * len(with_units) > len(levels):
        raise InputError(
            f"The column {name} of {table.path} has values such as {levels[0]}, which are not plain numbers. "
            f"Save them without signs and units, or if they are categories, add 'data.categorical=[{name}]'."
        )


def _is_numeric(table: Table, cells: list[str]) -> bool:
    """Return whether most of the filled cells among a column's first 2,000 are numbers."""
    filled = [cell for cell in cells[:2000] if not is_missing(cell)]
    return 2 * sum(table.number(cell) is not None for cell in filled) > len(filled)


def numbers(table: Table, name: str) -> np.ndarray:
    """Return a column's values as floats, with NaN for missing cells. Any other text is an error."""
    values = np.empty(len(table.rows))
    for index, cell in enumerate(table.columns[name]):
        value = math.nan if is_missing(cell) else table.number(cell)
        if value is None or abs(value) > 1e38:  # float32 holds little more
            remedy = f"Correct it, or if the column holds categories, add 'data.categorical=[{name}]'."
            raise table.fault(name, index, f"{cell!r} is not a usable number. {remedy}")
        values[index] = value
    return values


def inputs(table: Table, encoding: Encoding) -> torch.Tensor:
    """Return the model's inputs, one row for each of the table's. Missing cells and unknown categories become zeros."""
    if absent := [name for name in encoding if name not in table.columns]:
        raise InputError(f"{table.path} lacks the columns {console.some(absent)}. Add them.")
    blocks = []
    for name, column_encoding in encoding.items():
        if "categories" in column_encoding:
            blocks.append(_one_hot(name, table.columns[name], column_encoding["categories"]))
        else:
            standardised = (numbers(table, name) - column_encoding["mean"]) / column_encoding["std"]
            blocks.append(np.nan_to_num(standardised)[:, None])
    return torch.from_numpy(np.hstack(blocks).astype(np.float32))


def _one_hot(name: str, cells: list[str], categories: list[str]) -> np.ndarray:
    """Return a boolean matrix with a row for each cell and a column for each category."""
    index_of = {category: index for index, category in enumerate(categories)}
    if unseen := [cell for cell in dict.fromkeys(cells) if cell not in index_of and not is_missing(cell)]:
        console.say(f"{name} has values that no training row has, which count as missing: {console.some(unseen, 3)}.")
    indices = np.array([index_of.get(cell, -1) for cell in cells])
    return indices[:, None] == np.arange(len(index_of))


def targets(table: Table, name: str, classify: bool | None) -> tuple[torch.Tensor, list[str] | None]:
    """Return `(labels, class names)` for a target column of classes, or `(values, None)` for a quantity.

    If `classify` is None the column decides: text, or a few whole numbers, are classes.
    """
    cells = table.columns[name]
    for index, cell in enumerate(cells):
        if is_missing(cell):
            raise table.fault(name, index, "the target is missing. Fill it in, or remove the row.")
    if classify:
        numeric = all(table.number(cell) is not None for cell in cells)
    else:
        numeric = classify is False or _is_numeric(table, cells)
    if not numeric:
        texts, labels = np.unique(cells, return_inverse=True)
        return torch.from_numpy(labels), texts.tolist()

    values = numbers(table, name)
    if classify is None:
        classify = bool((values == values.round()).all()) and len(set(values)) <= MOST_CLASSES
    if not classify:
        return torch.from_numpy(values[:, None].astype(np.float32)), None
    # Classes go by value, so that 1 and 1.0 are one class and 10 follows 9.
    levels, labels = np.unique(values, return_inverse=True)
    first_spelling = dict(zip(values[::-1], cells[::-1], strict=True))
    names = [first_spelling[level] if first_spelling[level].isdigit() else f"{level:.15g}" for level in levels]
    return torch.from_numpy(labels), names


def fingerprint(table: Table, encoding: Encoding, labels: torch.Tensor) -> str:
    """Return a hash of the table's input values and labels, by which a resume recognises its data.

    It ignores how the file spells a number. It is taken before standardising, which another machine might round
    differently.
    """
    columns = []
    for name, column_encoding in encoding.items():
        if "categories" in column_encoding:
            texts = ["" if is_missing(cell) else cell for cell in table.columns[name]]
            columns.append(np.array(texts).view(np.uint32))
        else:
            columns.append(numbers(table, name))
    return cache.fingerprint([*columns, labels.numpy()])
