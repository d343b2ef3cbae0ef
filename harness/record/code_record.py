"""A run keeps the source files, config files and package list of each attempt in its code/ folder.

Every file there is named by its content, so what two attempts share is stored once. An index names an attempt's files.
"""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.runtime import files, shapes, user_code
from harness.runtime.errors import InputError
from harness.runtime.user_code import Source

VARIABLE = "HARNESS_CODE"  # the path of an index, for the processes that are to run its code
_OWN_DISTRIBUTION = "resumable_harness"
_INDEX = shapes.record(
    {
        "modules": shapes.dict_of(shapes.record({"path": shapes.text, "file": shapes.file_name})),
        "configs": shapes.dict_of(shapes.file_name),
        "requirements": shapes.file_name,
    }
)


@dataclass(frozen=True)
class CodeRecord:
    """A code record is one index in code/, through which an attempt's files are read back."""

    path: Path  # of the index
    modules: dict[str, dict[str, str]]  # by name: its `path` where it ran, and its `file` here
    configs: dict[str, str]  # for each config file's path in its config folder, its file here
    requirements: str  # the file that lists the installed packages

    @staticmethod
    def at(path: Path) -> "CodeRecord":
        """Read the index at `path`, or raise `InputError` if it is missing or damaged."""
        index = files.parse_record(_verified(path))
        if index is None or not _INDEX(index):
            raise _damaged(path)
        return CodeRecord(path, index["modules"], index["configs"], index["requirements"])

    def content(self, name: str) -> bytes:
        """Return the verified content of a stored file."""
        return _verified(self.path.with_name(name))

    def sources(self) -> dict[str, Source]:
        """Return the recorded source of each of the user's modules."""
        return {name: Source(module["path"], self.content(module["file"])) for name, module in self.modules.items()}

    def files(self) -> dict[str, str]:
        """Return the stored name of each source and config file, by the path that it would have in a project."""
        named = {f"conf/{name}": file for name, file in self.configs.items()}
        for name, module in self.modules.items():
            file_name = module["file"].partition("-")[2]
            folders = name.split(".")
            if file_name != "__init__.py":
                folders.pop()
            named["/".join([*folders, file_name])] = module["file"]
        return named

    def packages(self) -> dict[str, str]:
        """Return the version of each package that was installed for the attempt."""
        listing = self.content(self.requirements).decode(errors="replace")
        return dict(re.findall(r"^(\S+)==(\S+)$", listing, re.MULTILINE))

    def faults(self) -> Iterator[str]:
        """Yield a message for each of the record's files that is missing or damaged."""
        for name in (*self.files().values(), self.requirements):
            try:
                self.content(name)
            except InputError as problem:
                yield str(problem)


def _stored_name(content: bytes, name: str) -> str:
    """Return the name under which a file is kept: the hash of its content, then its own name."""
    return f"{xxhash.xxh3_64_hexdigest(content)}-{name}"


def _verified(path: Path) -> bytes:
    """Return a stored file's content, or raise `InputError` if that does not match the hash in its name."""
    with contextlib.suppress(OSError, ValueError):
        content = path.read_bytes()
        if _stored_name(content, path.name.partition("-")[2]) == path.name:
            return content
    raise _damaged(path)


def _damaged(path: Path) -> InputError:
    return InputError(f"{path}, a part of the recorded code, is missing or damaged. Put back a copy of it.")


@functools.cache
def packages() -> dict[str, str]:
    """Return the version of each installed package.

    They are read from the names of the dist-info folders, since importlib.metadata takes 0.3 s for 200 packages.
    """
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, reversed(sys.path)):
        with contextlib.suppress(OSError):
            listing = "\n".join(os.listdir(folder))
            versions.update(re.findall(r"^([\w.]+)-([\w.+!]+)\.dist-info$", listing, re.MULTILINE))
    return dict(sorted((name.lower(), version) for name, version in versions.items() if name != _OWN_DISTRIBUTION))


def write(folder: RunFolder) -> str:
    """Store this process's source files, config files and package list in the run, and return the index's name."""
    folder.code.mkdir(exist_ok=True)

    def keep(content: bytes, name: str) -> str:
        path = folder.code / _stored_name(content, re.split(r"[/\\]", name)[-1])
        if not path.is_file() or path.read_bytes() != content:
            files.write_whole(path, content)
        return path.name

    modules = {
        name: {"path": os.path.abspath(source.path), "file": keep(source.content, source.path)}
        for name, source in sorted(user_code.imported().items())
        if name != "__mp_main__" and source.path.endswith(".py")
    }
    configs = user_code.CONFIGS or _earlier_configs(folder)
    requirements = "".join(f"{name}=={version}\n" for name, version in packages().items())
    index = {
        "modules": modules,
        "configs": {name: keep(content, name) for name, content in configs.items()},
        "requirements": keep(requirements.encode(), "requirements.txt"),
    }
    return keep(json.dumps(index, indent=1).encode(), "index.json")


def _earlier_configs(folder: RunFolder) -> dict[str, bytes]:
    """Return the previous attempt's config files. `resume=RUN` composes none, yet its settings came from those."""
    with contextlib.suppress(InputError):
        if record := latest(folder):
            return {name: record.content(file) for name, file in record.configs.items()}
    return {}


def latest(folder: RunFolder) -> CodeRecord | None:
    """Return the code of the latest attempt that recorded any."""
    name = next((attempt.code for attempt in reversed(folder.history()) if attempt.code), None)
    return CodeRecord.at(folder.code / name) if name else None


def source_hashes(folder: RunFolder, before: AttemptRecord, numerics: Mapping[str, Any]) -> dict[str, str]:
    """Return this attempt's `source of ...` numerics, which differ from those of `before` only where a file was edited.

    A package's plain hash covers the modules imported so far, so it would also change with the order of imports.
    """
    hashes: dict[str, str] = {}
    with contextlib.suppress(InputError):
        for name, recorded in CodeRecord.at(folder.code / str(before.code)).sources().items():
            key = f"source of {name.partition('.')[0]}"
            if key not in numerics or key not in before.numerics:
                continue
            hashes.setdefault(key, before.numerics[key])
            current = user_code.content_of(name, recorded.path)
            if current is not None and current.splitlines() != recorded.content.splitlines():
                hashes[key] = xxhash.xxh3_64_hexdigest(hashes[key].encode() + current)
    return hashes


def is_whole(folder: RunFolder) -> bool:
    """Return whether the latest attempt recorded its code, and every file of that is intact."""
    attempts = folder.history()
    if not attempts or not attempts[-1].code:
        return False
    try:
        return not any(CodeRecord.at(folder.code / attempts[-1].code).faults())
    except InputError:
        return False


def use(folder: RunFolder | None) -> None:
    """Make imports take recorded code in place of the files on disk.

    The record is the one that the variable HARNESS_CODE names, or else the latest in `folder`.
    """
    if os.environ.get(VARIABLE):
        record: CodeRecord | None = CodeRecord.at(Path(os.environ[VARIABLE]))
    elif folder and folder.history():
        record = latest(folder)
    else:
        return
    if record is None:
        raise InputError(f"{folder} has no record of its code, since an older release trained it. Use code=current.")
    user_code.mount({name: source for name, source in record.sources().items() if name != "__main__"})
    user_code.CONFIGS.clear()
    user_code.CONFIGS.update({name: record.content(file) for name, file in record.configs.items()})
