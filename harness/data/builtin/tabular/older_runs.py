"""This module reads a table as the runs with a `run.data_version` below 3 did, so that they keep their bits."""

import numpy as np
import torch

from harness.data.builtin import cache, cells
from harness.data.builtin.tabular import columns, features, tables, target
from harness.data.builtin.tabular.tables import Table
from harness.data.builtin.tabular.troubles import Troubles

_LOOKED_AT = 2000  # how many rows decided the decimal mark, and what a column holds


def decimal_mark(table: Table) -> str:
    """Return the decimal mark under which more cells are numbers. Ask the user if cells like 1,234 leave it open."""
    first_cells = (cell for texts in table.columns.values() for cell in set(texts[:_LOOKED_AT]))
    marked = [cell for cell in first_cells if "," in cell or "." in cell]
    points = [cell for cell in marked if cells.number(cell, ".") is not None]
    commas = [cell for cell in marked if cells.number(cell, ",") is not None]
    if len(points) != len(commas):
        return "." if len(points) > len(commas) else ","
    for cell in commas:
        if "," in cell or table.delimiter == ";":
            raise tables.ambiguous(table, cell)
    return "."


def encoding(table: Table, names: list[str], categorical: list[str], training: np.ndarray) -> cells.Encoding:
    """Return the encoding of the named columns, in which each different text is a category of its own."""
    learnt: cells.Encoding = {}
    for name in names:
        texts = table.columns[name]
        if name not in categorical and _is_numeric(table, texts):
            learnt[name] = columns.mean_and_std(name, _numbers(table, name)[training])
        else:
            learnt[name] = {"categories": sorted({texts[row] for row in training if not cells.is_missing(texts[row])})}
    return learnt


def labels(table: Table, name: str, classify: bool | None) -> tuple[torch.Tensor, list[str] | None]:
    """Return `(class numbers, class names)`, or `(values, None)` for a quantity. Equal numbers are one class."""
    texts = table.columns[name]
    troubles = Troubles()
    if (absent := next(filter(cells.is_missing, texts), None)) is not None:
        troubles.add(f"{table.place(name, absent)}: the target is missing. Fill it in, or remove the row.")
    troubles.raise_any()
    if classify:
        numeric = all(cells.number(cell, table.decimal) is not None for cell in texts)
    else:
        numeric = classify is False or _is_numeric(table, texts)
    if not numeric:
        names, numbers = np.unique(texts, return_inverse=True)
        return torch.from_numpy(numbers), names.tolist()

    values = _numbers(table, name)
    if classify is None:
        classify = bool((values == values.round()).all()) and len(set(values)) <= target.MOST_CLASSES
    if not classify:
        return torch.from_numpy(values[:, None].astype(np.float32)), None
    levels, numbers = np.unique(values, return_inverse=True)
    first_spelling = dict(zip(values[::-1], texts[::-1], strict=True))
    classes = [first_spelling[level] if first_spelling[level].isdigit() else f"{level:.15g}" for level in levels]
    return torch.from_numpy(numbers), classes


def fingerprint(table: Table, learnt: cells.Encoding, parsed: dict[str, np.ndarray], targets: torch.Tensor) -> str:
    """Return the hash of a table's numbers, texts and targets, by which such a run recognises its data."""

    def content(name: str) -> np.ndarray:
        if "categories" not in learnt[name]:
            return parsed[name]
        return np.array(["" if cells.is_missing(cell) else cell for cell in table.columns[name]]).view(np.uint32)

    return cache.fingerprint([*map(content, learnt), targets.numpy()])


def _is_numeric(table: Table, texts: list[str]) -> bool:
    """Return whether most of the filled cells at the start of a column are numbers."""
    filled = [cell for cell in texts[:_LOOKED_AT] if not cells.is_missing(cell)]
    return 2 * sum(cells.number(cell, table.decimal) is not None for cell in filled) > len(filled)


def _numbers(table: Table, name: str) -> np.ndarray:
    """Return a column's numbers, or raise `InputError` for a cell that is none."""
    troubles = Troubles()
    values = features.quantities(table, name, {}, troubles)
    troubles.raise_any()
    assert values is not None
    return values
