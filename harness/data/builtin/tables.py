"""This module reads CSV files as people save them: with any delimiter, decimal commas, a title or empty rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.runtime import console
from harness.runtime.errors import InputError

MISSING = frozenset(["", "?", "na", "n/a", "nan", "null", "#n/a"])
HEADER_WITHIN = 100  # rows

_DELIMITERS = ",;\t|"
# For each decimal mark, the pattern of a number with thousands separators and that of one without.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} \u00a0\u202f']\d{{3}})+(\{mark}\d*)?")
    for mark, other in {".": ",", ",": "."}.items()
}
_PLAIN = {mark: re.compile(rf"[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?") for mark in ".,"}


@dataclass(frozen=True)
class Table:
    """This record holds a CSV file's cells as text, by column name."""

    path: Path
    columns: dict[str, list[str]]
    rows: list[int]  # each record's row number, as a spreadsheet shows it
    decimal: str  # the decimal mark

    def number(self, cell: str) -> float | None:
        """Return the number that a cell spells, or None if it is no number."""
        return _number(cell, self.decimal)

    def fault(self, column: str, record: int, what: str) -> InputError:
        """Return an error that points at one cell by file, row and column."""
        return InputError(f"{self.path}, row {self.rows[record]}, column {column}: {what}")


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def read(path: Path, known: Collection[str], encoding: str, decimal: str | None, alone: bool = False) -> Table:
    """Read a CSV file, whose header is the row that has the most of the `known` column names.

    A header needs two cells or more, so that a title cannot pass for it. With `alone`, a single cell will do.
    If `decimal` is None, the decimal mark is inferred from the cells.
    """
    try:
        text = path.read_text(encoding="utf-8-sig" if encoding == "utf-8" else encoding)
        header, records, delimiter = _find_header(path, text, known, alone)
        numbered = [(number, cells) for number, cells in records if any(cells)]
    except (UnicodeError, LookupError) as problem:
        raise InputError(
            f"Cannot read {path} as {encoding}: {problem}. Save it as CSV UTF-8, or name its encoding: "
            "data.encoding=cp1252 for Excel's plain CSV, and utf-16 for its Unicode text."
        ) from None
    except (OSError, csv.Error) as problem:
        raise InputError(f"Cannot read {path}: {problem}. Check data.path, and the file's quotes.") from None
    if not numbered:
        raise InputError(f"{path} has a header and no rows. Check the file.")
    if twice := [name for name in dict.fromkeys(header) if name and header.count(name) > 1]:
        raise InputError(f"{path} has more than one column named {console.some(twice)}. Rename them.")
    named = {name: index for index, name in enumerate(header) if name}
    last_column = max(named.values())
    for number, cells in numbered:
        if len(cells) <= last_column or any(cells[last_column + 1 :]):
            raise InputError(
                f"{path}, row {number} has {len(cells)} cells, and the header {len(named)}. Correct the row, and put "
                f"a cell that holds {delimiter!r} in quotes."
            )
    unnamed = [index for index in range(last_column) if not header[index]]
    if any(cells[index] for index in unnamed for _, cells in numbered):
        console.say(f"Passing over the column of {path} that has no name.")
    columns = {name: [cells[index] for _, cells in numbered] for name, index in named.items()}
    return Table(path, columns, [number for number, _ in numbered], decimal or _decimal_mark(path, columns, delimiter))


class _Reading(NamedTuple):
    """This record is one way to read a file: with this delimiter, these are the header and the rows below it."""

    header: list[str]
    records: Iterator[tuple[int, list[str]]]  # each row's number and cells
    delimiter: str


def _find_header(path: Path, text: str, known: Collection[str], alone: bool) -> _Reading:
    """Try each delimiter, and return the reading whose header has the most known names, and then the most cells."""
    readings = []
    for delimiter in _DELIMITERS:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        records = ((number, [cell.strip() for cell in cells]) for number, cells in enumerate(lines, 1))
        for number, cells in records:
            wide_enough = alone or sum(map(bool, cells)) > 1
            if wide_enough and any(name in cells for name in known):
                readings.append(_Reading(cells, records, delimiter))
                break
            if number > HEADER_WITHIN:
                break
    if not readings:
        likeliest = max(text.splitlines()[:5], key=lambda line: sum(map(line.count, _DELIMITERS)), default="")
        raise InputError(
            f"No row of {path} names the column {console.some(known, 3)} among others. It has: {likeliest[:200]}"
        )
    return max(readings, key=lambda reading: (sum(name in reading.header for name in known), len(reading.header)))


def _number(cell: str, mark: str) -> float | None:
    """Parse a cell with that decimal mark, and return None if it is no number."""
    cell = cell.replace("\u2212", "-")
    if not (_PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)):
        return None
    return float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", "."))


def _decimal_mark(path: Path, columns: dict[str, list[str]], delimiter: str) -> str:
    """Return the decimal mark under which more cells are numbers. Ask the user if cells like 1,234 leave it open."""
    marked = [cell for cells in columns.values() for cell in set(cells[:2000]) if "," in cell or "." in cell]
    points = [cell for cell in marked if _number(cell, ".") is not None]
    commas = [cell for cell in marked if _number(cell, ",") is not None]
    if len(points) != len(commas):
        return "." if len(points) > len(commas) else ","
    if doubtful := next((cell for cell in commas if "," in cell or delimiter == ";"), None):
        raise InputError(
            f"In {path}, {doubtful} may be a fraction or thousands. Say which mark is decimal: \"data.decimal=','\""
        )
    return "."
