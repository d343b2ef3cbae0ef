"""This module finds the rows of a table that are no samples: totals, averages and repeated headers."""

import itertools
import math
import re

from harness.data.builtin import cells
from harness.data.builtin.tabular.tables import Table
from harness.runtime import console

_TOTAL = re.compile(
    r"((grand|sub)[- ]?)?(total[se]?|totaal|sum|summe|summa|somme|suma|gesamt(summe|ergebnis)?|итого|合计|合計)(\W.*)?"
    r"|.*\stotal:?",
    re.IGNORECASE,
)
_AVERAGE = re.compile(r"(average|avg|mean|mittelwert|durchschnitt|moyenne|promedio)\W?", re.IGNORECASE)
_LAST_ROWS = 3  # how many rows at a table's end may sum it up
_MOST_SUBTOTALS = 200  # more rows than this with such a label are samples of a category called "total"


def samples_of(table: Table) -> Table:
    """Return the table without its totals, averages and repeated headers, and warn of each row that is left out."""
    first_name, first_column = next(iter(table.columns.items()))
    headers = [
        index
        for index, cell in enumerate(first_column)
        if cell == first_name and all(texts[index] == name for name, texts in table.columns.items())
    ]
    table = _without(table, headers, "repeats the header")
    summaries: list[int] = []
    candidates = _candidates(table)
    for index in candidates:
        if _is_summary(table, index, summaries):
            summaries.append(index)
    _warn_of_kept_totals(table, candidates, summaries)
    return _without(table, summaries, "is a total or an average of the rows above it")


def _warn_of_kept_totals(table: Table, candidates: list[int], summaries: list[int]) -> None:
    """Warn of the candidates that are labelled as totals and stay, unless their label is plainly a category."""
    kept = [index for index in candidates if index not in summaries]
    for name, texts in table.columns.items():
        labelled = [index for index in kept if _TOTAL.fullmatch(texts[index])]
        for label in dict.fromkeys(texts[index] for index in labelled):
            uses = texts.count(label) - sum(texts[index] == label for index in summaries)
            if uses > min(_MOST_SUBTOTALS, max(1, len(texts) // 3)):
                continue
            rows = console.some(str(table.rows[index]) for index in labelled if texts[index] == label)
            console.warn(
                f"{table.path}, row {rows}, column {name}: {label!r} is read as a sample. If it is none, remove it."
            )


def _without(table: Table, records: list[int], reason: str) -> Table:
    if not records or len(records) == len(table.rows):
        return table
    rows = console.some(str(table.rows[index]) for index in records)
    console.warn(f"Passing over row {rows} of {table.path}, which {reason}.")
    return table.without(set(records))


def _candidates(table: Table) -> list[int]:
    """Return the indices of the last rows, and of all rows that are labelled as a total."""
    count = len(table.rows)
    labelled: set[int] = set()
    for texts in table.columns.values():
        labels = {text for text in set(texts) if not text[-1:].isdigit() and _TOTAL.fullmatch(text)}
        indices = [index for index, text in enumerate(texts) if text in labels] if labels else []
        if len(indices) <= min(_MOST_SUBTOTALS, 1 + count // 3):
            labelled.update(indices)
    return sorted(labelled.union(range(max(1, count - _LAST_ROWS), count)))


def _is_summary(table: Table, index: int, earlier: list[int]) -> bool:
    """Return whether a row sums up those above it. `earlier` are the indices of the summaries that come before it."""
    row = {name: texts[index] for name, texts in table.columns.items()}
    amounts = {name: amount[0] for name, cell in row.items() if (amount := cells.amount(cell, table.decimal))}
    label = next((name for name, cell in row.items() if _TOTAL.fullmatch(cell) or _AVERAGE.fullmatch(cell)), None)
    if label and table.columns[label].index(row[label]) not in (index, *earlier):
        label = None  # an earlier sample has that word too, so it is a category
    is_average = label is not None and bool(_AVERAGE.fullmatch(row[label]))
    has_gaps = not all(row.values())
    may_be_by_chance = label is None and not has_gaps

    starts = {0, earlier[-1] + 1 if earlier else 0}  # a subtotal begins below the previous one

    def count_matches(fewest: int) -> int:
        """Return how many of the row's amounts sum up at least `fewest` of those above them."""
        matching = set()
        for (name, value), start in itertools.product(amounts.items(), starts):
            if _sums_up(value, table, name, range(start, index), earlier, is_average, may_be_by_chance, fewest):
                matching.add(name)
        return len(matching)

    matches = count_matches(4 if may_be_by_chance else 2)
    if label is None:  # in a short column of small numbers, one may be the sum of the others by chance
        is_last = index == len(table.rows) - 1
        has_only_sums = has_gaps and matches == sum(map(bool, row.values()))
        enough = 1 if index >= 10 or has_only_sums else 2
        return is_last and index >= 3 and 2 * matches >= len(amounts) and matches >= enough
    if matches and (2 * matches >= len(amounts) or not is_average):
        return True
    # A subtotal of one row repeats that row. A single equal cell may be chance, so all of its amounts must agree.
    return not is_average and 0 < count_matches(1) == sum(map(bool, amounts.values()))


def _sums_up(
    value: float, table: Table, name: str, span: range, skipped: list[int], average: bool, wary: bool, fewest: int
) -> bool:
    """Return whether a value is the sum, or the average, of at least `fewest` amounts in a span of a column.

    With `wary`, the value must be greater than each of them.
    """
    addends = []
    total = 0.0
    texts = table.columns[name]
    for index in span:
        amount = None if index in skipped else cells.amount(texts[index], table.decimal)
        if amount:
            addends.append(amount[0])
            total += amount[0]
        if wary and amount and abs(amount[0]) >= abs(value):
            return False
    if not value or sum(map(bool, addends)) < fewest:
        return False
    if average:
        return math.isclose(value, total / len(addends), rel_tol=5e-3)
    return math.isclose(value, total, rel_tol=1e-4)
