"""This module reads CSV files as people save them: with any delimiter, decimal commas, a title or empty rows."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.builtin import cells
from harness.runtime import console
from harness.runtime.errors import InputError

HEADER_WITHIN = 100  # rows

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Table:
    """This record holds a CSV file's cells as text, by column name."""

    path: Path
    columns: dict[str, list[str]]
    rows: list[int]  # each record's row number, as a spreadsheet shows it
    delimiter: str
    known_decimal: str | None = None  # the decimal mark, unless nothing has shown it
    missing: Collection[str] = cells.MISSING  # the lower-case words that stand for a missing value

    @property
    def decimal(self) -> str:
        return self.known_decimal or "."

    def lacks_category(self, cell: str) -> bool:
        """Return whether a cell counts as missing in a column of categories."""
        return cells.lacks_category(cell, self.missing, self.decimal)

    def lacks_quantity(self, cell: str) -> bool:
        """Return whether a cell counts as missing in a column of numbers, where `NA` can be nothing else."""
        return cells.lacks_quantity(cell, self.missing, self.decimal)

    def place(self, column: str, cell: str) -> str:
        """Return the file, row and column at which a text first occurs in a column, for a message."""
        return f"{self.path}, row {self.rows[self.columns[column].index(cell)]}, column {column}"

    def without(self, records: Collection[int]) -> "Table":
        """Return the table without the records at these indices."""
        kept = [index not in records for index in range(len(self.rows))]
        columns = {name: list(itertools.compress(texts, kept)) for name, texts in self.columns.items()}
        return dataclasses.replace(self, columns=columns, rows=list(itertools.compress(self.rows, kept)))


class _Record(NamedTuple):
    """This record is one row of a CSV file, which a quoted cell may spread over several lines."""

    number: int
    cells: list[str]
    lines: list[str]


class _Reading(NamedTuple):
    """This record is one way to read a file: with this delimiter, these are the header and the rows below it."""

    header: list[str]
    records: Iterator[_Record]
    delimiter: str


def read(path: Path, known: Collection[str], encoding: str, alone: bool = False, lenient: bool = False) -> Table:
    """Read a CSV file, whose header is the row that has the most of the `known` column names.

    A header needs two cells or more, so that a title cannot pass for it. With `alone`, a single cell will do.
    `lenient` only warns of a quote that swallows rows, for the runs that were trained on such a reading.
    """
    try:
        text = path.read_text(encoding="utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
    except (UnicodeError, LookupError) as problem:
        raise InputError(
            f"Cannot read {path} as {encoding}: {problem}. Save it as CSV UTF-8, or name its encoding: "
            "data.encoding=cp1252 for Excel's plain CSV, and utf-16 for its Unicode text."
        ) from None
    except OSError as problem:
        raise InputError(f"Cannot read {path}: {problem}. Check data.path.") from None
    header, records, delimiter = _find_header(path, text, known, alone)
    if twice := [name for name in dict.fromkeys(header) if name and header.count(name) > 1]:
        raise InputError(f"{path} has more than one column named {console.some(twice)}. Rename them.")
    named = {name: index for index, name in enumerate(header) if name}
    width = max(named.values()) + 1
    by_position: list[list[str]] = [[] for _ in range(width)]
    rows = []
    for record in records:
        if len(record.lines) > 1:
            _check_quotes(path, record, delimiter, width, lenient)
        if not any(record.cells):
            continue
        if len(record.cells) < width or any(record.cells[width:]):
            raise InputError(
                f"{path}, row {record.number} has {len(record.cells)} cells, and the header {len(named)}. Correct the "
                f"row, close any open quote, and put a cell that holds {delimiter!r} in quotes."
            )
        rows.append(record.number)
        for column, cell in zip(by_position, record.cells, strict=False):
            column.append(cell)
    if not rows:
        raise InputError(f"{path} has a header and no rows. Check the file.")
    if unnamed := [str(index + 1) for index in range(width) if not header[index] and any(by_position[index])]:
        console.warn(f"Passing over column {console.some(unnamed)} of {path}, which has no name.")
    return Table(path, {name: by_position[index] for name, index in named.items()}, rows, delimiter)


def _records(path: Path, text: str, delimiter: str) -> Iterator[_Record]:
    """Yield the rows of a file's text, without the spaces around each cell."""
    lines: list[str] = []

    def noting_lines() -> Iterator[str]:
        for line in io.StringIO(text):
            lines.append(line)
            yield line

    number = 0
    try:
        for number, row in enumerate(csv.reader(noting_lines(), **_dialect(delimiter)), 1):
            yield _Record(number, [cell.strip() for cell in row], lines.copy())
            lines.clear()
    except csv.Error as problem:
        raise InputError(f"Cannot read {path}, row {number + 1}: {problem}. Close the quote that it opens.") from None


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": delimiter != "\t"}


def _check_quotes(path: Path, record: _Record, delimiter: str, width: int, lenient: bool) -> None:
    """Refuse a row of several lines that comes from a quote which was never closed, and warn where that may be so."""
    fault = (
        f"{path}, row {record.number} opens a quote that takes in the next "
        f"{console.count(len(record.lines) - 1, 'line')}. Close that quote, or remove it."
    )
    unpadded = [re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in record.lines]
    try:
        list(csv.reader(unpadded, strict=True, **_dialect(delimiter)))
    except csv.Error:
        if not lenient:
            raise InputError(fault) from None
        console.warn(fault)
        return
    if all(line.count(delimiter) == width - 1 for line in record.lines):  # two stray quotes make a valid cell
        console.warn(f"{fault} If they are all one cell's text, nothing is wrong.")


def _find_header(path: Path, text: str, known: Collection[str], alone: bool) -> _Reading:
    """Try each delimiter, and return the reading whose header has the most known names, and then the most cells."""
    readings = []
    failure = None
    for delimiter in _DELIMITERS:
        records = _records(path, text, delimiter)
        try:
            for record in itertools.islice(records, HEADER_WITHIN + 1):
                wide_enough = alone or sum(map(bool, record.cells)) > 1
                if wide_enough and any(name in record.cells for name in known):
                    readings.append(_Reading(record.cells, records, delimiter))
                    break
        except InputError as problem:  # under the wrong delimiter, a sound file's quotes may not pair up
            failure = failure or problem
    if not readings:
        first_lines = text.splitlines()[:5]
        in_other_case = [line for line in first_lines if any(name.lower() in line.lower() for name in known)]
        likeliest = max(in_other_case or first_lines, key=lambda line: sum(map(line.count, _DELIMITERS)), default="")
        raise failure or InputError(
            f"No row of {path} names the column {console.some(known, 3)} among others. It has: {likeliest[:200]}"
        )
    return max(readings, key=lambda reading: (sum(name in reading.header for name in known), len(reading.header)))


def decimal_mark(
    table: Table, quantities: Collection[str], categories: Collection[str], run_format: Mapping[str, Any] | None
) -> str | None:
    """Return the decimal mark that the named columns show, as `cells.decimal_mark` does, or ask the user for it."""
    texts_of = table.columns.__getitem__
    delimiter = None if len(table.columns) == 1 else table.delimiter
    try:
        return cells.decimal_mark(map(texts_of, quantities), map(texts_of, categories), delimiter, run_format)
    except cells.AmbiguousNumberError as cell:
        raise ambiguous(table, str(cell)) from None


def ambiguous(table: Table, cell: str) -> InputError:
    """Return the error for a number that either decimal mark would read."""
    return InputError(
        f"In {table.path}, {cell} may be a fraction or thousands. Say which mark is decimal: \"data.decimal=','\""
    )
