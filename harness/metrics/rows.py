"""This module reads and edits metrics.jsonl, which has one row for each step, and the rows that a resume set aside."""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from harness.runtime import files

Row = dict[str, Any]

_NUMBERS = {int, float, type(None)}
_COUNTERS = ("step", "epoch", "attempt")
_HUGE_NUMBER = re.compile(rb"[ :-]\d{25}")  # no row was written with one, and it may overflow a float
_STEP = re.compile(rb'\{"step": (\d{1,19})')


def encode(row: Row) -> bytes:
    """Return a row as a line of JSON, with null for a value that is not finite.

    The values are Python's own ints and floats, whose `repr` is their JSON. Using that is twice as fast as `json`.
    """
    if math.isfinite(sum(row.values())):
        return (_template(tuple(row)) % tuple(row.values())).encode()
    return (json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}) + "\n").encode()


@functools.lru_cache(64)
def _template(keys: tuple[str, ...]) -> str:
    """Return a %-format for the line of a row with these keys."""
    return "{" + ", ".join(f"{json.dumps(key).replace('%', '%%')}: %r" for key in keys) + "}\n"


def is_row(record: Any) -> bool:
    """Return whether parsed JSON is a row: a dict of numbers and nulls, whose step, epoch and attempt are counts."""
    if type(record) is not dict or "step" not in record or not _NUMBERS.issuperset(map(type, record.values())):
        return False
    for key in _COUNTERS:
        value = record.get(key, 0)
        if type(value) is not int or not 0 <= value < 2**62:
            return False
    return True


def chained(digest: int, line: bytes) -> int:
    """Return the curve's running digest after one more line."""
    return xxhash.xxh3_64_intdigest(line.strip(), digest) if line else digest


def lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the step and the bytes of each line that begins like a row, without parsing the rest."""
    if path.is_file():
        with open(path, "rb") as file:
            for line in file:
                if match := _STEP.match(line):
                    yield int(match[1]), line


def last_line(path: Path) -> bytes:
    """Return the file's last complete line, or nothing if it has none."""
    with open(path, "a+b") as file:
        return next(files.lines_backwards(file), (0, b""))[1]


def _parse(line: bytes) -> Row | None:
    """Return the row on a line, or None if the line is damaged."""
    record = files.parse_record(line)
    return record if is_row(record) and not _HUGE_NUMBER.search(line) else None


def backwards(path: Path) -> Iterator[Row]:
    """Yield the intact rows, last first."""
    if path.is_file():
        with open(path, "rb") as file:
            yield from filter(None, (_parse(line) for _, line in files.lines_backwards(file)))


def last_rows(path: Path, count: int) -> list[Row]:
    """Return the last `count` intact rows, in their order."""
    return list(itertools.islice(backwards(path), count))[::-1]


def read(path: Path) -> Iterator[Row | None]:
    """Yield each complete line as a row, or as None if it is damaged."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        while lines := file.readlines(1 << 18):
            lines = [line for line in lines if line.endswith(b"\n") and not line.isspace()]
            block = b"[" + b",".join(lines) + b"]"
            try:  # one call for many lines is twice as fast
                records = json.loads(block)
            except (ValueError, RecursionError):
                records = []
            whole = len(records) == len(lines) and all(map(is_row, records)) and not _HUGE_NUMBER.search(block)
            yield from records if whole else map(_parse, lines)


def shared(first: Path, second: Path) -> Iterator[tuple[Row, Row]]:
    """Yield a pair of rows for each step that both curves have."""
    others = filter(None, read(second))
    other = next(others, None)
    for row in filter(None, read(first)):
        while other and other["step"] < row["step"]:
            other = next(others, None)
        if other is None:
            return
        if other["step"] == row["step"]:
            yield row, other


def end_of(file: BinaryIO, step: int | None) -> int:
    """Return the offset after the last row up to `step`, or after the last complete line if `step` is None."""
    for offset, line in files.lines_backwards(file):
        if step is None:
            return offset + len(line)
        row = _parse(line)
        if row and row["step"] <= step:
            return offset + len(line)
    return 0


def roll_back(path: Path, step: int, set_aside: Path, attempt: int) -> None:
    """Move the rows after `step`, and a torn last line, into a file of their own."""
    if not path.is_file():
        return
    with open(path, "r+b") as file:
        cut = 0
        last = step
        for offset, line in files.lines_backwards(file):
            row = _parse(line)
            if row and row["step"] <= step:
                cut = offset + len(line)
                break
            last = max(last, row["step"] if row else step)
        file.seek(cut)
        if tail := file.read():
            set_aside.mkdir(exist_ok=True)
            files.write_whole(set_aside / f"rows-{step + 1}-{last}-attempt-{attempt}.jsonl", tail)
            file.truncate(cut)


def rolled_back(set_aside: Path, after: int) -> dict[int, Row]:
    """Return, by step, the rows after `after` that resumes have set aside. The latest attempt's row wins."""
    relevant = []
    for path in set_aside.glob("rows-*"):
        match = re.fullmatch(r"rows-\d+-(?P<last>\d+)-attempt-(?P<attempt>\d+)\.jsonl", path.name)
        if match and int(match["last"]) > after:
            relevant.append((int(match["attempt"]), path))
    rows: dict[int, Row] = {}
    for _, path in sorted(relevant):
        rows.update({row["step"]: row for row in read(path) if row and row["step"] > after})
    return rows


def amend(path: Path, values: Mapping[str, float]) -> None:
    """Add values to the last row. It is overwritten in one call, so no kill finds it missing."""
    with open(path, "r+b", buffering=0) as file:
        offset, line = next(files.lines_backwards(file), (0, b""))
        if row := _parse(line):
            known = {key: math.nan if value is None else value for key, value in row.items()}
            file.seek(offset)
            file.write(encode({**known, **values})[:-1].ljust(len(line) - 1) + b"\n")
