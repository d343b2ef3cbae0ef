"""This module reads a table's target column, as classes or as a quantity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from harness.data.builtin import cells
from harness.data.builtin.tabular import columns, features
from harness.data.builtin.tabular.tables import Table
from harness.data.builtin.tabular.troubles import Troubles
from harness.runtime import console

MOST_CLASSES = 20  # a target of more whole numbers than this is taken for a quantity


class Target(NamedTuple):
    """This record says what a target column holds: classes, or else a quantity, which may have a unit."""

    classes: list[str] | None
    unit: str = ""


def learn(table: Table, name: str, classify: bool | None, troubles: Troubles) -> Target:
    """Return what the target column holds. If `classify` is None, text, codes and a few whole numbers are classes."""
    kind = None if classify else columns.kind_of_quantity(table, name)
    classes = _class_names(table, name)
    if kind is not None and "date" in kind:
        troubles.add(f"The target {name} of {table.path} holds dates. Save it as numbers, or add", categorical=[name])
        return Target(classes)
    if classify is None:
        classify = kind is None or (not kind and _are_classes(table, name, classes))
    if classify:
        columns.warn_of_look_alikes(table, name, classes)
        if 2 * len(classes) > len(table.rows) > MOST_CLASSES:
            console.warn(
                f"The target {name} has {len(classes):,} classes in {len(table.rows):,} rows, such as {classes[0]}. "
                "If it is a quantity, save it as plain numbers."
            )
        return Target(classes)
    unit = (kind or {}).get("unit", "")
    console.say(f"{name} is predicted as a quantity{unit and f' in {unit}'}. If it holds classes, add task=classify.")
    return Target(None, unit)


def _class_names(table: Table, name: str) -> list[str]:
    """Return a column's different values, sorted by value if all are numbers, so that 10 follows 9."""
    distinct = (cell for cell in set(table.columns[name]) if not table.lacks_category(cell))
    names = sorted({cells.category_name(cell, table.decimal) for cell in distinct})
    values = {text: cells.number(text, ".") for text in names}
    return names if None in values.values() else sorted(names, key=lambda text: values[text] or 0)


def _are_classes(table: Table, name: str, levels: list[str]) -> bool:
    """Return whether a target of plain numbers holds classes, and warn where it may be either."""
    if code := columns.has_leading_zeros(levels):
        console.warn(f"The target {name} has codes such as {code}, so it holds classes. If not, add task=regress.")
        return True
    values = {cells.number(cell, table.decimal) for cell in set(table.columns[name]) if not table.lacks_quantity(cell)}
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        return False  # the cells that are no numbers are named when the quantity is read
    are_whole = all(value.is_integer() for value in numbers)
    if are_whole and len(numbers) <= MOST_CLASSES:
        return True
    if len(table.rows) >= 4 * len(numbers) and (are_whole or len(numbers) <= MOST_CLASSES):
        console.warn(
            f"The target {name} has only {len(levels)} different values, such as {console.some(levels, 3)}. "
            "If they are labels, add task=classify. If they are a quantity, task=regress confirms that."
        )
    return False


def labels(table: Table, name: str, target: Target, troubles: Troubles, learning: bool) -> torch.Tensor | None:
    """Return each row's class number or quantity. If a row has none, note that and return None."""
    texts = table.columns[name]
    lacks = table.lacks_category if target.classes else table.lacks_quantity
    if absent := [cell for cell in dict.fromkeys(texts) if lacks(cell)]:
        fault = f"{table.place(name, absent[0])}: the target is missing. Fill it in, or remove the row."
        if target.classes and absent[0] and learning:
            troubles.add(f"{fault} If {absent[0]} is a class, add 'data.missing=[]'")
        else:
            troubles.add(fault)
        return None
    if target.classes:
        return class_numbers(table, name, texts, target.classes, troubles)
    values = features.quantities(table, name, {"unit": target.unit}, troubles, learning)
    return None if values is None else torch.from_numpy(values[:, None].astype(np.float32))


def class_numbers(
    table: Table, name: str, texts: Sequence[str], classes: list[str], troubles: Troubles
) -> torch.Tensor | None:
    """Return the position of each text among the classes. If one is not among them, note that and return None."""
    lookup = cells.Categories(classes, table.decimal)
    numbers = {text: lookup.index(text) for text in dict.fromkeys(texts)}
    if unknown := [text for text, number in numbers.items() if number is None]:
        troubles.add(
            f"The column {name} of {table.path} has classes that the run lacks: {console.some(unknown)}. It has "
            f"{console.some(classes)}. Remove those rows, or train a new last layer with init_from= and init_skip=."
        )
        return None
    return torch.tensor([numbers[text] for text in texts])
