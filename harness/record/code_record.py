"""code/ in a run's folder: the source files, config files and packages of each attempt.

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
from harness.runtime import files, user_code
from harness.runtime.errors import InputError
from harness.runtime.user_code import Source

VARIABLE = "HARNESS_CODE"  # the path of an index, for the processes that are to run its code
_OURS = "resumable_harness"


@dataclass(frozen=True)
class CodeRecord:
    path: Path  # of the index
    modules: dict[str, dict[str, str]]  # by name: its `path` where it ran, and its `file` here
    configs: dict[str, str]
    requirements: str

    @staticmethod
    def at(path: Path) -> "CodeRecord":
        return CodeRecord(path, **json.loads(_verified(path)))

    def content(self, name: str) -> bytes:
        return _verified(self.path.with_name(name))

    def sources(self) -> dict[str, Source]:
        return {name: Source(one["path"], self.content(one["file"])) for name, one in self.modules.items()}

    def files(self) -> dict[str, str]:
        """By the path that each would have in a project."""
        named = {f"conf/{name}": file for name, file in self.configs.items()}
        for name, one in self.modules.items():
            folders = name.split(".")[: None if one["file"].endswith("-__init__.py") else -1]
            named["/".join([*folders, one["file"].partition("-")[2]])] = one["file"]
        return named

    def packages(self) -> dict[str, str]:
        return dict(re.findall(r"^(\S+)==(\S+)$", self.content(self.requirements).decode(), re.MULTILINE))

    def faults(self) -> Iterator[str]:
        for name in (*self.files().values(), self.requirements):
            try:
                self.content(name)
            except InputError as problem:
                yield str(problem)


def _name(content: bytes, name: str) -> str:
    return f"{xxhash.xxh3_64_hexdigest(content)}-{name}"


def _verified(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if _name(content := path.read_bytes(), path.name.partition("-")[2]) == path.name:
            return content
    raise InputError(f"{path}, a part of the recorded code, is missing or damaged. Put back a copy of it.")


@functools.cache
def packages() -> dict[str, str]:
    """From the names of their metadata's folders. importlib.metadata takes 0.3 s to read those of 200 packages."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, reversed(sys.path)):
        with contextlib.suppress(OSError):
            found.update(re.findall(r"^([\w.]+)-([\w.+!]+)\.dist-info$", "\n".join(os.listdir(folder)), re.MULTILINE))
    return dict(sorted((name.lower(), version) for name, version in found.items() if name != _OURS))


def write(folder: RunFolder) -> str:
    """Record this process's code, and give the name of the index."""
    folder.code.mkdir(exist_ok=True)

    def keep(content: bytes, name: str) -> str:
        path = folder.code / _name(content, re.split(r"[/\\]", name)[-1])
        if not path.is_file() or path.read_bytes() != content:
            files.write_whole(path, content)
        return path.name

    sources = {name: one for name, one in sorted(user_code.imported().items()) if name != "__mp_main__"}
    listed = "".join(f"{name}=={version}\n" for name, version in packages().items())
    index = {
        "modules": {
            name: {"path": os.path.abspath(one.path), "file": keep(one.content, one.path)}
            for name, one in sources.items()
            if one.path.endswith(".py")
        },
        "configs": {name: keep(content, name) for name, content in (user_code.CONFIGS or _earlier(folder)).items()},
        "requirements": keep(listed.encode(), "requirements.txt"),
    }
    return keep(json.dumps(index, indent=1).encode(), "index.json")


def _earlier(folder: RunFolder) -> dict[str, bytes]:
    """`resume=RUN` composes nothing, and still rests on the config files of the attempt before."""
    with contextlib.suppress(InputError):
        if record := latest(folder):
            return {name: record.content(file) for name, file in record.configs.items()}
    return {}


def latest(folder: RunFolder) -> CodeRecord | None:
    name = next((one.code for one in reversed(folder.history()) if one.code), None)
    return CodeRecord.at(folder.code / name) if name else None


def source_hashes(folder: RunFolder, before: AttemptRecord, numerics: Mapping[str, Any]) -> dict[str, str]:
    """A package's hash covers what is imported of it so far. Against a record, only an edit is to count as a change."""
    found: dict[str, str] = {}
    with contextlib.suppress(InputError):
        for name, recorded in CodeRecord.at(folder.code / str(before.code)).sources().items():
            key, now = f"source of {name.partition('.')[0]}", user_code.content_of(name, recorded.path)
            if key in numerics and key in before.numerics:
                found.setdefault(key, before.numerics[key])
                if now is not None and now.splitlines() != recorded.content.splitlines():
                    found[key] = xxhash.xxh3_64_hexdigest(found[key].encode() + now)
    return found


def is_whole(folder: RunFolder) -> bool:
    """Whether the latest attempt has a record that can be run."""
    with contextlib.suppress(InputError):
        return bool(folder.history()[-1].code and (record := latest(folder)) and not any(record.faults()))
    return False


def use(folder: RunFolder | None) -> None:
    """Run the code that this process was started for, or else the folder's, in place of the files on disk."""
    record = CodeRecord.at(Path(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None
    if not record and folder and folder.history() and not (record := latest(folder)):
        raise InputError(f"{folder} has no record of its code, since an older release trained it. Use code=current.")
    if record:
        user_code.mount({name: one for name, one in record.sources().items() if name != "__main__"})
        user_code.CONFIGS.clear()
        user_code.CONFIGS.update({name: record.content(file) for name, file in record.configs.items()})
