"""This module puts an export's folder in place whole, and replaces nothing but an earlier export that is unchanged."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import manifest
from harness.runtime import console, files
from harness.runtime.errors import InputError

ABOUT = "export.json"

_OWN_CHECKSUM = "own_sha256"  # the key in export.json for the checksum of its other entries


def seal(folder: Path, about: dict[str, Any]) -> None:
    """Write export.json with the SHA-256 of each other file and of its own entries, by which a change shows."""
    checksums = {name: _sha256(folder / name) for name in _file_names(folder)}
    (folder / ABOUT).write_bytes(_with_own_checksum({**about, "sha256": checksums}))


def _with_own_checksum(about: dict[str, Any]) -> bytes:
    """Return the content of export.json for these entries."""
    entries = {key: value for key, value in about.items() if key != _OWN_CHECKSUM}
    checksum = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    return (json.dumps({**entries, _OWN_CHECKSUM: checksum}, indent=2) + "\n").encode()


def require_free(folder: Path) -> None:
    """Refuse a destination unless it is absent, an empty folder, or an earlier export that nobody has changed."""
    resolved = folder.resolve()
    if any(parent.name.startswith("step-") and (parent / manifest.NAME).exists() for parent in resolved.parents):
        raise InputError(f"{folder} is inside a checkpoint, which must stay as it is. Export elsewhere.")
    if Path.cwd().is_relative_to(resolved):
        raise InputError(f"{folder} holds the working directory. Name a new folder, such as {folder / 'model'}.")
    if not resolved.exists():
        return
    if not resolved.is_dir():
        raise InputError(f"{folder} is a file, and --format writes a folder. Name a new one.")
    if not any(resolved.iterdir()):
        return
    try:
        content = (resolved / ABOUT).read_bytes()
        about = json.loads(content)
        listed = dict(about["sha256"])
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{folder} is not empty, and is no earlier export. Name a new folder.") from None
    changed = [name for name in _file_names(resolved) if name not in listed or _sha256(resolved / name) != listed[name]]
    if content != _with_own_checksum(about):
        changed.append(ABOUT)
    if changed:
        raise InputError(
            f"{folder} is an earlier export, in which {console.some(changed)} would be lost. Move that out, or name "
            "a new folder."
        )


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder to write into. If the block succeeds it becomes `folder`, and otherwise it is removed."""
    target = folder.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    earlier = target.with_name(f".{target.name}.{os.getpid()}.earlier")
    partial.mkdir(parents=True)
    try:
        yield partial
        require_free(folder)  # again, since an export takes a while
        if target.exists():
            _move(target, earlier)
        _move(partial, target)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    """Rename a folder, or copy it and remove the original where the file system cannot rename folders."""
    try:
        files.replace(source, target)
    except OSError as problem:
        if not files.refuses_folder_rename(problem):
            raise
        files.copy_folder(source, target)
        shutil.rmtree(source)


def _file_names(folder: Path) -> list[str]:
    """Return the relative paths of an export's files and links, without export.json and Python's caches."""
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir()]
    return [path.as_posix() for path in paths if path != Path(ABOUT) and path.suffix != ".pyc"]


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
