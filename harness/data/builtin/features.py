"""From a table's cells to tensors: numbers are standardised, and categories become one column each."""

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
_DRESSED_NUMBER = re.compile(r"\W{0,3}\d[\d.,\s]*\W{0,2}")  # such as $5, 12% and (3)

Encoding = dict[str, dict[str, Any]]  # for each column, its mean and std, or its categories


def fit(table: Table, names: list[str], categorical: Collection[str], training: np.ndarray) -> Encoding:
    """Learn the encoding from the training rows alone."""
    encoding: Encoding = {}
    for name in names:
        cells = table.columns[name]
        if name not in categorical and _is_numeric(table, cells):
            values = numbers(table, name)[training]
            if missing := int(np.isnan(values).sum()):
                console.say(f"{name} is missing in {console.count(missing, 'training row')}, which get its mean.")
            values = values[~np.isnan(values)] if missing < len(values) else np.zeros(1)
            encoding[name] = {"mean": float(values.mean()), "std": float(values.std()) or 1.0}
            continue
        levels = sorted({cells[index] for index in training if not is_missing(cells[index])})
        if name not in categorical and (len(levels) > MOST_CATEGORIES or len(levels) == len(training) > 50):
            raise InputError(
                f"The column {name} of {table.path} has {len(levels):,} different texts, such as {levels[0]}. If it "
                f"is an id, add 'data.drop=[{name}]'. If they are categories, 'data.categorical=[{name}]'."
            )
        if name not in categorical and 2 * sum(bool(_DRESSED_NUMBER.fullmatch(one)) for one in levels) > len(levels):
            raise InputError(
                f"The column {name} of {table.path} has values such as {levels[0]}, which are not plain numbers. "
                f"Save them without signs and units, or if they are categories, add 'data.categorical=[{name}]'."
            )
        encoding[name] = {"categories": levels}
    return encoding


def _is_numeric(table: Table, cells: list[str]) -> bool:
    given = [cell for cell in cells[:2000] if not is_missing(cell)]
    return 2 * sum(table.number(cell) is not None for cell in given) > len(given)


def numbers(table: Table, name: str) -> np.ndarray:
    values = np.empty(len(table.rows))
    for index, cell in enumerate(table.columns[name]):
        if (value := math.nan if is_missing(cell) else table.number(cell)) is None or abs(value) > 1e38:
            remedy = f"Correct it, or if the column holds categories, add 'data.categorical=[{name}]'."
            raise table.fault(name, index, f"{cell!r} is not a usable number. {remedy}")
        values[index] = value
    return values


def inputs(table: Table, encoding: Encoding) -> torch.Tensor:
    if absent := [name for name in encoding if name not in table.columns]:
        raise InputError(f"{table.path} lacks the columns {console.some(absent)}. Add them.")
    parts = []
    for name, how in encoding.items():
        if "categories" not in how:
            parts.append(np.nan_to_num((numbers(table, name) - how["mean"]) / how["std"])[:, None])
            continue
        cells, places = table.columns[name], {level: place for place, level in enumerate(how["categories"])}
        if new := [cell for cell in dict.fromkeys(cells) if cell not in places and not is_missing(cell)]:
            console.say(f"{name} has values that no training row has, which count as missing: {console.some(new, 3)}.")
        parts.append(np.array([places.get(cell, -1) for cell in cells])[:, None] == np.arange(len(places)))
    return torch.from_numpy(np.hstack(parts).astype(np.float32))


def targets(table: Table, name: str, classify: bool | None) -> tuple[torch.Tensor, list[str] | None]:
    """The labels and the names of their classes, or the quantities and None."""
    cells = table.columns[name]
    for index in (index for index, cell in enumerate(cells) if is_missing(cell)):
        raise table.fault(name, index, "the target is missing. Fill it in, or remove the row.")
    if classify is False or _is_numeric(table, cells):
        values = numbers(table, name) if not classify or all(table.number(cell) is not None for cell in cells) else None
        if values is not None and not classify:
            classify = classify is None and (values == values.round()).all() and len(set(values)) <= MOST_CLASSES
        if values is not None and not classify:
            return torch.from_numpy(values[:, None].astype(np.float32)), None
        if values is not None:  # 1 and 1.0 are one class, and 10 follows 9
            levels, labels = np.unique(values, return_inverse=True)
            spelled = dict(zip(values[::-1], cells[::-1], strict=True))
            names = [spelled[one] if spelled[one].isdigit() else f"{one:.15g}" for one in levels]
            return torch.from_numpy(labels), names
    texts, labels = np.unique(cells, return_inverse=True)
    return torch.from_numpy(labels), texts.tolist()


def fingerprint(table: Table, encoding: Encoding, labels: torch.Tensor) -> str:
    """Of the values, however the file spells them, and before any arithmetic that another machine might round."""
    columns = (
        np.array(["" if is_missing(cell) else cell for cell in table.columns[name]]).view(np.uint32)
        if "categories" in how
        else numbers(table, name)
        for name, how in encoding.items()
    )
    return cache.fingerprint([*columns, labels.numpy()])
