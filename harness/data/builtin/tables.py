"""A CSV file as people save it: with any delimiter, decimal commas, a title above the header, and empty rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.runtime import console
from harness.runtime.errors import InputError

MISSING = frozenset(["", "?", "na", "n/a", "nan", "null", "#n/a"])
HEADER_WITHIN = 100  # rows

_DELIMITERS = ",;\t|"
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} \u00a0\u202f']\d{{3}})+(\{mark}\d*)?")
    for mark, other in {".": ",", ",": "."}.items()
}
_PLAIN = {mark: re.compile(rf"[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?") for mark in ".,"}


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]
    rows: list[int]  # where each record is, as a spreadsheet counts
    decimal: str

    def number(self, cell: str) -> float | None:
        return _number(cell, self.decimal)

    def fault(self, column: str, record: int, what: str) -> InputError:
        return InputError(f"{self.path}, row {self.rows[record]}, column {column}: {what}")


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def read(path: Path, known: Collection[str], encoding: str, decimal: str | None, alone: bool = False) -> Table:
    """`known` are names by which the header is found. Unless a column may be `alone`, a title cannot pass for it."""
    try:
        text = path.read_text(encoding="utf-8-sig" if encoding == "utf-8" else encoding)
        header, records, delimiter = _below_header(path, text, known, alone)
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
    for number, cells in numbered:
        if len(cells) <= max(named.values()) or any(cells[max(named.values()) + 1 :]):
            raise InputError(
                f"{path}, row {number} has {len(cells)} cells, and the header {len(named)}. Correct the row, and put "
                f"a cell that holds {delimiter!r} in quotes."
            )
    if any(cells[index] for index in range(max(named.values())) if not header[index] for _, cells in numbered):
        console.say(f"Passing over the column of {path} that has no name.")
    columns = {name: [cells[index] for _, cells in numbered] for name, index in named.items()}
    return Table(path, columns, [number for number, _ in numbered], decimal or _decimal_mark(path, columns, delimiter))


def _below_header(
    path: Path, text: str, known: Collection[str], alone: bool
) -> tuple[list[str], Iterator[tuple[int, list[str]]], str]:
    found = []
    for delimiter in _DELIMITERS:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        records = ((number, [cell.strip() for cell in cells]) for number, cells in enumerate(lines, 1))
        for number, cells in records:
            if (matches := sum(name in cells for name in known)) and (sum(map(bool, cells)) > 1 or alone):
                found.append((matches, len(cells), cells, records, delimiter))
            if number > HEADER_WITHIN or (found and found[-1][-1] == delimiter):
                break
    if not found:
        first = max(text.splitlines()[:5], key=lambda line: sum(map(line.count, _DELIMITERS)), default="")
        raise InputError(
            f"No row of {path} names the column {console.some(known, 3)} among others. It has: {first[:200]}"
        )
    return max(found, key=lambda one: one[:2])[2:]


def _number(cell: str, mark: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    if not (_PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)):
        return None
    return float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", "."))


def _decimal_mark(path: Path, columns: dict[str, list[str]], delimiter: str) -> str:
    """The mark under which more cells are numbers. Only cells such as 1,234 are numbers under both."""
    marked = [cell for cells in columns.values() for cell in set(cells[:2000]) if "," in cell or "." in cell]
    points, commas = ([cell for cell in marked if _number(cell, mark) is not None] for mark in ".,")
    if len(points) != len(commas):
        return "." if len(points) > len(commas) else ","
    if doubtful := next((cell for cell in commas if "," in cell or delimiter == ";"), None):
        raise InputError(
            f"In {path}, {doubtful} may be a fraction or thousands. Say which mark is decimal: \"data.decimal=','\""
        )
    return "."
