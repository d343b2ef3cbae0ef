"""Writing files so that a kill or a failing disk loses nothing, and reading them back within limits."""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from harness.runtime.errors import RunError

T = TypeVar("T")

MAX_DEPTH = 64
RETRY_SECONDS = 5.0

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class FileInUse(RunError, PermissionError):
    """Windows refuses to change a file, and goes on refusing."""


def retrying(operation: Callable[[], T]) -> T:
    """On Windows a virus scanner or an indexer that has opened a file can block a change to it for a moment."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return operation()
        except PermissionError as problem:
            if os.name != "nt":
                raise
            if time.monotonic() > deadline:
                raise FileInUse(
                    f"Cannot change {problem.filename2 or problem.filename}: it is open in another program, "
                    "or read-only. Close it there, or check its permissions."
                ) from None
        time.sleep(0.05)


def replace(source: Path, target: Path) -> None:
    retrying(lambda: os.replace(source, target))


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = retrying(lambda: os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY))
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
        replace(partial, path)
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
        self._file = retrying(lambda: open(path, "ab", buffering=0))  # noqa: SIM115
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
    with retrying(lambda: open(path, "r+b")) as file:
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
