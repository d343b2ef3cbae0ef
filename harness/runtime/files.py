"""Writing files so that a kill or a failing disk loses nothing, and reading them back within limits."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

MAX_DEPTH = 64

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` whole, or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        os.replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


class Appender:
    """A growing file. What the disk refuses is kept, and written before anything that follows it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: OSError | None = None
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._waiting = bytearray()

    def write(self, data: bytes = b"") -> None:
        self._waiting += data
        try:
            while self._waiting:
                del self._waiting[: self._file.write(self._waiting)]
            self.problem = None
        except OSError as problem:
            self.problem = problem

    def close(self) -> None:
        self.write()
        with contextlib.suppress(OSError):
            self._file.close()


def lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, line) for each complete line, last first, reading no more than is consumed."""
    position, rest, torn = file.seek(0, os.SEEK_END), b"", True
    while position:
        size = min(position, max(1 << 14, len(rest)))
        position = file.seek(position - size)
        block = file.read(size) + rest
        end = block.rfind(b"\n") + 1 if torn else len(block)
        torn = torn and not end
        while end:
            start = block.rfind(b"\n", 0, end - 1) + 1
            if not start and position:
                break
            yield position + start, block[start:end]
            end = start
        rest = block[:end]


def repair_tail(path: Path) -> bytes:
    """Cut off and return a last line that a kill left unfinished."""
    if not path.is_file():
        return b""
    with open(path, "r+b") as file:
        offset, line = next(lines_backwards(file), (0, b""))
        file.seek(offset + len(line))
        if torn := file.read():
            file.truncate(offset + len(line))
    return torn


def read_limited(path: Path, limit: int) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
        return file.read()


def parse_json(data: bytes) -> Any:
    """`json.loads`, raising ValueError for nesting that no real file has."""
    brackets = _STRING.sub(b"", data).translate(bytes.maketrans(b"{}", b"[]"), _NOT_BRACKETS)
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or len(brackets) > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    return json.loads(data)


def parse_record(line: bytes) -> dict[str, Any] | None:
    """One line of a JSON log, or None if it is damaged."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
