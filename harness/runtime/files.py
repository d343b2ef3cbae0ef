"""Write files so that a kill or a failing disk loses nothing, and read them back within limits."""

import contextlib
import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from harness.runtime.errors import RunError

T = TypeVar("T")

MAX_DEPTH = 64
RETRY_SECONDS = 5.0

# How mounts such as CIFS, WSL's drvfs and gcsfuse say that they lack an operation.
_UNSUPPORTED = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# gcsfuse answers "too many open files" when a folder holds more than it is willing to rename.
_NO_FOLDER_RENAME = {*_UNSUPPORTED, errno.EMFILE, errno.EXDEV}

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class FileInUse(RunError, PermissionError):
    """Windows refuses to change a file, and goes on refusing."""


def retrying(operation: Callable[[], T]) -> T:
    """Run a file operation, and on Windows retry it for a few seconds while permission is denied.

    There, a virus scanner or an indexer that has opened a file can block a change to it for a moment.
    """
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
    """Rename `source` to `target` atomically, replacing a file that is there."""
    retrying(lambda: os.replace(source, target))


def refuses_folder_rename(problem: OSError) -> bool:
    """Return whether a folder's rename failed because the file system cannot do it, so that a copy must serve."""
    if os.name == "nt" and isinstance(problem, PermissionError):  # there it means that a file inside is open
        return False
    return problem.errno in _NO_FOLDER_RENAME


def copy_folder(source: Path, target: Path) -> None:
    """Copy a folder's content to a new folder. Unlike `shutil.copytree`, this needs no chmod."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_dir():
            copy_folder(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)


def set_mode(path: Path, mode: int) -> None:
    """Set a file's permissions, unless its mount refuses chmod: such a mount gives all files the same ones."""
    try:
        os.chmod(path, mode)
    except OSError as problem:
        if problem.errno not in _UNSUPPORTED:
            raise


def sync(path: Path) -> None:
    """Make a file's content durable, or a folder's entries where the file system offers that."""
    if os.name == "nt" and path.is_dir():
        return
    try:
        descriptor = retrying(lambda: os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY))
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as problem:
        if problem.errno not in (*_UNSUPPORTED, errno.EBADF) or not path.is_dir():
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success it takes the place of `path`, whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    """Write a file so that a kill leaves either its old content or the new."""
    with replacing(path) as partial:
        partial.write_bytes(data)


class Appender:
    """An Appender adds to a file. Bytes that the disk refuses are kept, and written before any that follow them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: OSError | None = None  # why the last write failed, if it did
        self._file = retrying(lambda: open(path, "ab", buffering=0))  # noqa: SIM115
        self._unwritten = bytearray()

    def write(self, data: bytes = b"") -> None:
        """Append the data. A failure is not raised, but left in `problem`."""
        self._unwritten += data
        try:
            while self._unwritten:
                count = self._file.write(self._unwritten)
                del self._unwritten[:count]
            self.problem = None
        except OSError as problem:
            self.problem = problem

    def close(self) -> None:
        """Try once more to write what the disk refused, and close the file."""
        self.write()
        with contextlib.suppress(OSError):
            self._file.close()


def lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, line) for each complete line, last first, reading no more than is consumed."""
    position = file.seek(0, os.SEEK_END)
    carried = b""  # the end of a line whose start lies in an earlier block
    in_torn_line = True  # until the file's last newline is found
    while position:
        size = min(position, max(1 << 14, len(carried)))
        position = file.seek(position - size)
        block = file.read(size) + carried
        end = block.rfind(b"\n") + 1 if in_torn_line else len(block)
        in_torn_line = in_torn_line and not end
        while end:
            start = block.rfind(b"\n", 0, end - 1) + 1
            if not start and position:
                break
            yield position + start, block[start:end]
            end = start
        carried = block[:end]


def repair_tail(path: Path) -> bytes:
    """Cut off and return a last line that a kill left unfinished."""
    if not path.is_file():
        return b""
    with retrying(lambda: open(path, "r+b")) as file:
        offset, line = next(lines_backwards(file), (0, b""))
        file.seek(offset + len(line))
        torn = file.read()
        if torn:
            file.truncate(offset + len(line))
    return torn


def read_limited(path: Path, limit: int) -> bytes:
    """Return a file's content, or raise ValueError if it has more than `limit` bytes."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
        return file.read()


def parse_json(data: bytes) -> Any:
    """Parse JSON, and raise ValueError if it is nested more deeply than any real file is."""
    brackets = _STRING.sub(b"", data).translate(bytes.maketrans(b"{}", b"[]"), _NOT_BRACKETS)
    for _ in range(MAX_DEPTH):  # each pass removes the innermost level
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or len(brackets) > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    return json.loads(data)


def parse_record(line: bytes) -> dict[str, Any] | None:
    """Return the object on one line of a JSON log, or None if the line is damaged."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
