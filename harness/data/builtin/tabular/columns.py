"""This module decides what each column of a table holds, and learns from the training rows how to encode it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from harness.data.builtin import cells
from harness.data.builtin.tabular import features
from harness.data.builtin.tabular.tables import Table
from harness.data.builtin.tabular.troubles import Troubles
from harness.runtime import console

MOST_CATEGORIES = 1000
FEW_LEVELS = 10  # up to this many values such as 4G and 5G, or 1st and 2nd, are names and not amounts

_SAMPLED_CELLS = 5000  # how many of a column's cells decide what it holds


def learn(
    table: Table,
    names: list[str],
    categorical: Collection[str],
    date_order: str | None,
    training: np.ndarray,
    troubles: Troubles,
) -> cells.Encoding:
    """Return the encoding of the named columns. `training` holds the indices of the rows that it may learn from."""
    encoding: cells.Encoding = {}
    for name in names:
        kind = None if name in categorical else kind_of_quantity(table, name)
        if kind is None:
            encoding[name] = {"categories": _categories(table, name, training)}
            if name not in categorical:
                _check_categories(table, name, encoding[name]["categories"], len(training), troubles)
            continue
        if "date" in kind:
            kind["date"] = date_order or features.date_order(table, name, None)
        values = features.quantities(table, name, kind, troubles, learning=True)
        if values is not None:
            encoding[name] = mean_and_std(name, values[training]) | kind
            _comment_on_quantity(table, name, kind, values, troubles)
    return encoding


def kind_of_quantity(table: Table, name: str) -> dict[str, Any] | None:
    """Return what most of a column's filled cells are: {} for numbers, a "unit", a "date", or None for text."""
    filled = [cell for cell in table.columns[name] if not table.lacks_quantity(cell)]
    sample = Counter(filled[:: 1 + len(filled) // _SAMPLED_CELLS])
    units: Counter[str] = Counter()
    dates = 0
    for cell, count in sample.items():
        if amount := cells.amount(cell, table.decimal):
            units[amount[1]] += count
        elif features.is_date(cell):
            dates += count
    if 2 * dates > sample.total():
        return {"date": None}
    if 2 * units.total() <= sample.total():
        return None
    unit = units.most_common(1)[0][0]
    if not unit:  # a spreadsheet shows the currency only in the cells that are formatted so
        currency = next((other for other in units if cells.is_currency(other)), None)
        return {"unit": currency} if currency else {}
    are_names = len(sample) <= FEW_LEVELS and sample.total() >= 2 * len(sample) and unit.isalpha()
    return None if are_names and not cells.is_currency(unit) else {"unit": unit}


def mean_and_std(name: str, values: np.ndarray) -> dict[str, Any]:
    """Return the statistics that standardise a column, leaving out its missing values."""
    missing = int(np.isnan(values).sum())
    if missing:
        console.say(f"{name} is missing in {console.count(missing, 'training row')}, which get its mean.")
    present = values[~np.isnan(values)] if missing < len(values) else np.zeros(1)
    return {"mean": float(present.mean()), "std": float(present.std()) or 1.0}


def has_leading_zeros(texts: Iterable[str]) -> str | None:
    """Return a cell such as 007, which is likelier a code than a number, or None if there is none."""
    return next((text for text in texts if text[:1] == "0" and text[1:].isdigit()), None)


def _comment_on_quantity(table: Table, name: str, kind: dict[str, Any], values: np.ndarray, troubles: Troubles) -> None:
    """Say how amounts and dates are read, and warn of numbers that look like codes or like the rows' numbers."""
    if "date" in kind:
        order = {"dmy": ", with the day first", "mdy": ", with the month first"}.get(kind["date"], "")
        console.say(f"{name} holds dates{order}, which are read as points in time.")
    elif "unit" in kind:
        console.say(f"{name} is read as amounts in {kind['unit']}.")
    elif code := has_leading_zeros(table.columns[name]):
        cure = troubles.override("categorical", [name])
        console.warn(f"{table.place(name, code)}: {code} is read as a number. If the column holds codes, add {cure}")
    elif len(values) > 50 and (np.diff(values) == 1).all():
        console.warn(f"{name} counts the rows of {table.path}. If it is an id, add {troubles.override('drop', [name])}")


def _categories(table: Table, name: str, training: np.ndarray) -> list[str]:
    """Return the sorted categories that a column has in the training rows."""
    texts = table.columns[name]
    distinct = {texts[index] for index in training}
    levels = sorted({cells.category_name(text, table.decimal) for text in distinct if not table.lacks_category(text)})
    if not levels:
        console.warn(f"The column {name} of {table.path} is empty in all training rows, so it is not used.")
    word = min((text for text in distinct if text.isalpha() and table.lacks_category(text)), default=None)
    if word and levels and table.missing == cells.MISSING:
        console.warn(f"{table.place(name, word)}: {word} counts as missing. If it is a category, add 'data.missing=[]'")
    warn_of_look_alikes(table, name, levels)
    return levels


def warn_of_look_alikes(table: Table, name: str, levels: list[str]) -> None:
    """Warn of categories that differ only in case, spaces, a final period or a number's spelling, as Red and red do."""
    alike: dict[str | float, list[str]] = {}
    for level in levels:
        value = cells.number(level, ".")
        is_exact = value is not None and abs(value) < 2**53
        folded = re.sub(r"\s+", " ", unicodedata.normalize("NFKC", level).casefold()).rstrip(" .,;:\0")
        alike.setdefault(value if value is not None and is_exact else folded, []).append(level)
    if groups := [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]:
        console.warn(
            f"In the column {name} of {table.path}, these are kept apart: {console.some(groups, 3)}. "
            "If they mean the same, spell them alike."
        )


def _check_categories(table: Table, name: str, levels: list[str], row_count: int, troubles: Troubles) -> None:
    """Refuse a text column that looks like ids, and warn of one that looks like free text or like measurements."""
    if not levels:
        return
    has = f"The column {name} of {table.path} has {len(levels):,} different texts, such as {levels[0]}."
    keep = troubles.override("categorical", [name])
    if len(levels) > MOST_CATEGORIES or len(levels) == row_count > 50:
        troubles.add(f"{has} If they are categories, add {keep}. If it is an id, add", drop=[name])
        return
    figures = [level for level in levels if re.match(r"\W{0,3}\d", level)]
    looks_measured = len(figures) > FEW_LEVELS or 2 * len(figures) > len(levels)
    if looks_measured or 2 * len(levels) > row_count > 2 * FEW_LEVELS:
        console.warn(
            f"{has} Each is read as a category, which {keep} confirms. "
            f"Otherwise save plain numbers, or add {troubles.override('drop', [name])}"
        )
