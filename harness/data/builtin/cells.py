"""This module reads a table's cells as numbers, amounts, dates and categories, and encodes a row for a model.

It needs only the standard library, so a copy of this file can prepare an exported model's inputs.
"""

import datetime
import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

# The encoding has one of these for each column, in the order of the model's inputs:
#   {"mean": m, "std": s}                   a number, which may also have a "unit" such as "$" or "kg"
#   {"mean": m, "std": s, "date": order}    a date as days since 1970; `order` is "dmy", "mdy", or None if unknown
#   {"categories": [...]}                   one input for each category
Encoding = dict[str, dict[str, Any]]

MISSING = ("?", "na", "n/a", "nan", "null", "#n/a")  # what stands for a missing value, besides an empty cell

_VOTERS = 2000  # how many of a column's cells have a say in the decimal mark

# For each decimal mark, the pattern of a number with thousands separators and that of one without.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} \u00a0\u202f']\d{{3}})+(\{mark}\d*)?")
    for mark, other in {".": ",", ",": "."}.items()
}
_PLAIN = {mark: re.compile(rf"[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?") for mark in ".,"}
_AMOUNT = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[A-Z]{0,2}[$£¥€₹₩₽₺₪฿₫₴₦₱]|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN|BRL)?\s*"
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,' \u00a0\u202f]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<after>(?:[^\W\d_]|[%‰°\"$£¥€₹₩₽₺₪฿₫₴₦₱])[^\d\s]{0,11}[23]?)?"
)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})[-/. ] ?(\d{1,2}|[a-z]{3,9})(?:[-/. ]|[,.] )(\d{1,4})"
    r"(?:(?:t|,? )(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|([-+])(\d\d):?(\d\d)?)?)?"
)


def is_missing(cell: str, words: Collection[str] = MISSING) -> bool:
    """Return whether a cell is empty, or is one of the lower-case `words` that stand for a missing value."""
    return not cell or cell.lower() in words


def lacks_quantity(cell: str, words: Collection[str], decimal: str) -> bool:
    """Return whether a cell is missing among numbers, where `NA` can be nothing else, and -999.0 is the word -999."""
    if is_missing(cell) or is_missing(cell, words):
        return True
    numbers = _numbers_among(tuple(words), decimal)
    return bool(numbers) and number(cell, decimal) in numbers


def lacks_category(cell: str, words: Collection[str], decimal: str) -> bool:
    """Return whether a cell is missing among categories, where 7.0 is the word 7, and the code 007 is not."""
    if is_missing(cell, words):
        return True
    if not _numbers_among(tuple(words), decimal):
        return False
    return category_name(cell, decimal) in {category_name(word, ".") for word in words}


@functools.cache
def _numbers_among(words: tuple[str, ...], decimal: str) -> frozenset[float]:
    """Return the values of the words that are numbers, with the file's decimal mark or else with a point."""
    values = (number(word, "." if number(word, decimal) is None else decimal) for word in words)
    return frozenset(value for value in values if value is not None)


def number(cell: str, decimal: str) -> float | None:
    """Return the number that a cell spells with that decimal mark, or None if it is no plain number."""
    cell = cell.replace("\u2212", "-")
    if not (_PLAIN[decimal].fullmatch(cell) or _GROUPED[decimal].fullmatch(cell)):
        return None
    return float(re.sub(rf"[^-+\deE{decimal}]", "", cell).replace(",", "."))


def amount(cell: str, decimal: str) -> tuple[float, str] | None:
    """Return the value and unit of a cell such as `$1,200`, `12 kg` or `7`, or None if it is no amount.

    A plain number has the unit "". Brackets make an amount negative, as they do in accounts.
    """
    plain = number(cell, decimal)
    if plain is not None:
        return plain, ""
    cell = cell.replace("\u2212", "-").replace("\u2019", "'")
    in_brackets = cell.startswith("(") and cell.endswith(")")
    match = _AMOUNT.fullmatch(cell[1:-1] if in_brackets else cell)
    value = number(match["number"], decimal) if match else None
    if match is None or value is None:
        return None
    is_negated = in_brackets or match["sign"] == "-"
    return -value if is_negated else value, (match["before"] or "") + (match["after"] or "")


def is_currency(unit: str) -> bool:
    """Return whether a unit is a currency's sign or code, and not a multiple such as the $M in $1.2M."""
    return bool(re.fullmatch(r"USD|EUR|GBP|CHF|JPY", unit)) or (bool(unit) and unicodedata.category(unit[-1]) == "Sc")


class AmbiguousNumberError(ValueError):
    """This error's message is a cell such as 1,234, whose decimal mark nothing shows."""


def decimal_mark(
    quantities: Iterable[Iterable[str]],
    categories: Iterable[Iterable[str]],
    delimiter: str | None,
    run_format: Mapping[str, Any] | None,
) -> str | None:
    """Return the decimal mark that a file's columns show, or None if it makes no difference to them.

    Columns of categories count only if the others show nothing. Where cells like 1,234 leave the mark open, it is the
    one in `run_format`, if the file has the run's delimiter, or the semicolons that go with the run's decimal comma.
    A file of one column has the delimiter None.
    """
    columns = [_Votes(texts) for texts in quantities]
    in_doubt = [column for column in columns if column.doubtful]
    votes = sum((column.of_all for column in columns), Counter[str]())
    if in_doubt:  # a name such as "2.0 TDI" says nothing about another column's 12.500
        trusted = sum((column.trusted for column in columns), Counter[str]())
        marks = {_winner(trusted - column.trusted + column.of_all) for column in in_doubt}
        mark = marks.pop() if len(marks) == 1 else None
    else:
        if not _winner(votes):
            votes = sum((_Votes(texts).of_all for texts in categories), Counter[str]())
        mark = _winner(votes)
    if mark:
        return mark
    if run_format and run_format["decimal"]:
        is_alike = delimiter is None or run_format["delimiter"] in (None, delimiter)
        goes_with_it = delimiter == ";" and run_format["decimal"] == ","
        if is_alike or goes_with_it or not in_doubt:
            return run_format["decimal"]
    for column in in_doubt:
        for cell in column.doubtful:
            if "," in cell or delimiter == ";" or _winner(votes) == ",":
                raise AmbiguousNumberError(cell)
    return "." if in_doubt or votes else None


class _Votes:
    """This tally counts a column's cells that are amounts with just one decimal mark, and lists those with either."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.of_all: Counter[str] = Counter()  # by mark
        self.trusted: Counter[str] = Counter()  # of plain numbers and sums of money alone
        self.doubtful: list[str] = []
        marked = (cell for cell in dict.fromkeys(texts) if "," in cell or "." in cell)
        for cell in itertools.islice(marked, _VOTERS):
            units = {mark: reading[1] for mark in ".," if (reading := amount(cell, mark))}
            if len(units) == 2:
                self.doubtful.append(cell)
            else:
                self.of_all.update(units.keys())
                self.trusted.update(mark for mark, unit in units.items() if not unit or is_currency(unit))


def _winner(votes: Counter[str]) -> str | None:
    """Return the decimal mark with more votes, or None on a tie."""
    return None if votes["."] == votes[","] else max(".,", key=votes.__getitem__)


def days(cell: str, order: str | None) -> float | None:
    """Return a date, which may have a time, as days since 1970, or None if the cell is no date.

    `order` is "dmy" or "mdy". Without it, only dates that begin with the year or name their month are read.
    """
    match = _DATE.fullmatch(cell.lower())
    parts = _year_month_day(match[1], match[2], match[3], order) if match else None
    if match is None or parts is None:
        return None
    hour, minute, second, half, zone_sign, zone_hours, zone_minutes = match.groups("0")[3:]
    hours = int(hour) if half == "0" else int(hour) % 12 + (12 if half == "pm" else 0)
    try:
        moment = datetime.datetime(*parts, hours, int(minute))
    except ValueError:
        return None
    zone_seconds = (3600 * int(zone_hours) + 60 * int(zone_minutes)) * (-1 if zone_sign == "-" else 1)
    return ((moment - datetime.datetime(1970, 1, 1)).total_seconds() + float(second) - zone_seconds) / 86400


def _year_month_day(first: str, second: str, third: str, order: str | None) -> tuple[int, int, int] | None:
    """Tell which of a date's three parts is which, and return them as numbers, or None if they make no date."""
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    elif first.isalpha() or (order == "mdy" and second.isdigit()):
        month, day, year = first, second, third
    elif second.isalpha() or order == "dmy":
        day, month, year = first, second, third
    else:
        return None
    if month.isalpha():
        month = next((str(index) for index, name in enumerate(_MONTHS, 1) if name.startswith(month)), "")
    if not (month and day.isdigit() and len(year) in (2, 4)):
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as in POSIX
    return century + int(year), int(month), int(day)


def quantity(cell: str, column: Mapping[str, Any], decimal: str) -> float | None:
    """Return a cell's value in a column of numbers or dates, or None if it is something else or has another unit."""
    if "date" in column:
        return days(cell, column["date"])
    value, unit = amount(cell, decimal) or (None, "")
    return value if unit in ("", column.get("unit")) else None


def category_name(cell: str, decimal: str) -> str:
    """Return the name of a cell's category: `2.0` is `2` and `1,5` is `1.5`, but `007` and `1.10` stay as they are."""
    if _PLAIN[decimal].fullmatch(cell):
        return re.sub(r"(?<=\d)\.0*$", "", cell.replace(",", "."))
    return unicodedata.normalize("NFC", cell)


class Categories:
    """This lookup finds a cell among known categories: by its text, or else as another spelling of just one of them."""

    def __init__(self, names: Sequence[str], decimal: str, exact: bool = False) -> None:
        """Take the categories' names. With `exact`, no other spelling is found."""
        self._decimal = decimal
        self._exact = exact
        self._by_text = {name: index for index, name in enumerate(names)}
        self._by_meaning: dict[str | float, list[int]] = {}
        for index, name in enumerate(names):
            self._by_meaning.setdefault(self._meaning(name, "."), []).append(index)

    def index(self, cell: str) -> int | None:
        """Return the position of the cell's category, or None if it has none."""
        if self._exact:
            return self._by_text.get(cell)
        for text in (cell, category_name(cell, self._decimal)):
            if text in self._by_text:
                return self._by_text[text]
        alike = self._by_meaning.get(self._meaning(cell, self._decimal), [])
        return alike[0] if len(alike) == 1 else None

    @staticmethod
    def _meaning(text: str, decimal: str) -> str | float:
        """Return what the spellings of a category share: its value, or its text in lower case."""
        value = number(text, decimal)
        if value is not None and abs(value) < 2**53:  # longer codes would be rounded into each other
            return value
        return unicodedata.normalize("NFC", text).casefold()


def encode(
    rows: Sequence[Mapping[str, str]],
    encoding: Encoding,
    decimal: str = ".",
    missing: Collection[str] = MISSING,
    exact: bool = False,
) -> list[list[float]]:
    """Return the model's inputs for rows of cells by column name, as `csv.DictReader` gives them.

    A missing cell and an unknown category give zeros. Text that is no value of its column raises `ValueError`.
    With `exact`, a category has to be spelled as in the encoding.
    """
    inputs: list[list[float]] = [[] for _ in rows]
    for name, column in encoding.items():
        categories = Categories(column.get("categories", ()), decimal, exact)
        for row, encoded in zip(rows, inputs, strict=True):
            cell = row[name].strip()
            if "categories" in column:
                index = None if lacks_category(cell, missing, decimal) else categories.index(cell)
                encoded += [float(position == index) for position in range(len(column["categories"]))]
            elif lacks_quantity(cell, missing, decimal):
                encoded.append(0.0)
            else:
                value = quantity(cell, column, decimal)
                if value is None:
                    raise ValueError(f"{cell!r} is not a value of the column {name}.")
                encoded.append((value - column["mean"]) / column["std"])
    return inputs
