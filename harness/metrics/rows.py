"""metrics.jsonl: one row for each step, and the rows that a resume set aside."""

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
_STEP = re.compile(rb'\{"step": (\d+)')


def encode(row: Row) -> bytes:
    """Its values are Python's own ints and floats, whose `repr` is their JSON. That is twice as fast as `json`."""
    if math.isfinite(sum(row.values())):
        return (_template(tuple(row)) % tuple(row.values())).encode()
    return (json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}) + "\n").encode()


@functools.lru_cache(64)
def _template(keys: tuple[str, ...]) -> str:
    return "{" + ", ".join(f"{json.dumps(key).replace('%', '%%')}: %r" for key in keys) + "}\n"


def is_row(record: Any) -> bool:
    return type(record) is dict and type(record.get("step")) is int and _NUMBERS.issuperset(map(type, record.values()))


def chained(digest: int, line: bytes) -> int:
    """The digest of the curve so far, with one more line of it."""
    return xxhash.xxh3_64_intdigest(line.strip(), digest) if line else digest


def lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is a row, with its step."""
    if path.is_file():
        with open(path, "rb") as file:
            yield from ((int(match[1]), line) for line in file if (match := _STEP.match(line)))


def last_line(path: Path) -> bytes:
    with open(path, "a+b") as file:
        return next(files.lines_backwards(file), (0, b""))[1]


def _parse(line: bytes) -> Row | None:
    record = files.parse_record(line)
    return record if is_row(record) else None


def backwards(path: Path) -> Iterator[Row]:
    if path.is_file():
        with open(path, "rb") as file:
            yield from filter(None, (_parse(line) for _, line in files.lines_backwards(file)))


def last_rows(path: Path, count: int) -> list[Row]:
    return list(itertools.islice(backwards(path), count))[::-1]


def read(path: Path) -> Iterator[Row | None]:
    """Every complete line, as a row, or as None if it is damaged."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        while lines := file.readlines(1 << 18):
            lines = [line for line in lines if line.endswith(b"\n") and not line.isspace()]
            try:  # one call for many lines is twice as fast
                records = json.loads(b"[" + b",".join(lines) + b"]")
            except (ValueError, RecursionError):
                records = []
            whole = len(records) == len(lines) and all(map(is_row, records))
            yield from records if whole else map(_parse, lines)


def shared(first: Path, second: Path) -> Iterator[tuple[Row, Row]]:
    """The rows of the steps that two curves have."""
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
    """The offset after the last whole row, or after the last one up to `step`."""
    for offset, line in files.lines_backwards(file):
        if step is None or ((row := _parse(line)) and row["step"] <= step):
            return offset + len(line)
    return 0


def roll_back(path: Path, step: int, set_aside: Path, attempt: int) -> None:
    """Move the rows after `step`, and a torn last line, into a file of their own."""
    if not path.is_file():
        return
    with open(path, "r+b") as file:
        cut, last = 0, step
        for offset, line in files.lines_backwards(file):
            if (row := _parse(line)) and row["step"] <= step:
                cut = offset + len(line)
                break
            last = max(last, row["step"] if row else step)
        file.seek(cut)
        if tail := file.read():
            set_aside.mkdir(exist_ok=True)
            files.write_whole(set_aside / f"rows-{step + 1}-{last}-attempt-{attempt}.jsonl", tail)
            file.truncate(cut)


def rolled_back(set_aside: Path, after: int) -> dict[int, Row]:
    """For each step after `after` that has run before, the row of the latest attempt that ran it."""
    names = (re.fullmatch(r"rows-\d+-(\d+)-attempt-(\d+)\.jsonl", path.name) for path in set_aside.glob("rows-*"))
    rows: dict[int, Row] = {}
    for name in sorted((name for name in names if name and int(name[1]) > after), key=lambda n: int(n[2])):
        rows.update({row["step"]: row for row in read(set_aside / name[0]) if row and row["step"] > after})
    return rows


def amend(path: Path, values: Mapping[str, float]) -> None:
    """Add values to the last row. It is overwritten in one call, so no kill finds it missing."""
    with open(path, "r+b", buffering=0) as file:
        offset, line = next(files.lines_backwards(file), (0, b""))
        if row := _parse(line):
            known = {key: math.nan if value is None else value for key, value in row.items()}
            file.seek(offset)
            file.write(encode({**known, **values})[:-1].ljust(len(line) - 1) + b"\n")
