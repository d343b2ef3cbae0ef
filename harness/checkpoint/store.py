"""Manage a run's checkpoints/ folder, in which each checkpoint is whole or absent.

A checkpoint appears and disappears by one rename of its folder. Where a mount cannot rename folders, its files are
moved or deleted one by one instead. Meanwhile a marker file, `.step-N.unfinished`, says that the folder does not count.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from harness.checkpoint import frozen_files, in_mirror, manifest
from harness.checkpoint.manifest import Damaged, Manifest
from harness.runtime import files

OwnerCheck = Callable[[Manifest], None]  # a further check of a manifest, which raises Damaged to reject it

_STEP_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


def path_of(folder: Path, step: int) -> Path:
    """Return the folder that holds, or would hold, the checkpoint of a step."""
    return folder / f"step-{step:08}"


def _marker_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.unfinished")


def steps(folder: Path) -> list[int]:
    """Return the steps that have a checkpoint, in rising order. Their content is not checked."""
    names = set(os.listdir(folder)) if folder.is_dir() else set()
    finished = (name for name in names if _STEP_NAME.fullmatch(name) and _marker_of(Path(name)).name not in names)
    return sorted(int(name.removeprefix("step-")) for name in finished)


def verify(
    folder: Path,
    step: int,
    check_owner: OwnerCheck | None = None,
    *,
    skip_shards: bool = False,
    skip_mirrored: bool = False,
) -> Manifest:
    """Check every byte of a step's checkpoint, and return its manifest. Raise Damaged if it cannot be restored.

    `skip_shards` leaves the files of a checkpoint in format 2 to the caller, whose ranks share that work.
    `skip_mirrored` does that only if they are in the mirror instead of the folder, which otherwise raises OnlyInMirror.
    """
    path = path_of(folder, step)
    saved = manifest.read(path)
    if (skip_shards or skip_mirrored) and in_mirror.applies(path):
        manifest.noted(path, saved)
    elif not (skip_shards and saved.format == manifest.SHARDED_FORMAT):
        manifest.verify_files(path, saved, saved.files)
    if saved.step != step:
        raise Damaged(f"it holds step {saved.step}")
    if check_owner:
        check_owner(saved)
    frozen_files.faults(folder, saved)
    return saved


def readable(folder: Path) -> dict[int, Manifest]:
    """Return the manifests that are intact, by step. The tensors' files are not checked."""
    manifests = {}
    for step in steps(folder):
        with contextlib.suppress(Damaged):
            manifests[step] = manifest.read(path_of(folder, step))
    return manifests


def move_into(set_aside: Path, checkpoint: Path) -> Path:
    """Move a damaged checkpoint into `set_aside` under a name that is free, and return its new path."""
    set_aside.mkdir(exist_ok=True)
    candidates = (set_aside / f"{checkpoint.name}-damaged-{number}" for number in itertools.count(1))
    target = next(path for path in candidates if not path.exists())
    try:
        files.replace(checkpoint, target)
    except OSError as problem:
        if not files.refuses_folder_rename(problem):  # it also does when checkpoints/ is a link to another disk
            raise
        files.copy_folder(checkpoint, target)
        _remove_under_marker(checkpoint)
    return target


def stage(folder: Path, step: int) -> Path:
    """Create and return an empty hidden folder, in which to write a step's checkpoint before `commit`."""
    if not folder.is_dir():
        folder.mkdir()
        files.sync(folder.parent)
    clear_leftovers(folder)
    staged = folder / f".{path_of(folder, step).name}.partial"
    files.retrying(lambda: _make_afresh(staged))
    return staged


def _make_afresh(folder: Path) -> None:
    if folder.exists():  # a reader was holding it when the leftovers were cleared
        shutil.rmtree(folder)
    folder.mkdir()


def commit(staged: Path, content: Manifest) -> None:
    """Add the manifest to a staged checkpoint, make its files durable, and give it its real name."""
    (staged / manifest.NAME).write_bytes(manifest.encode(content))
    mode = (staged / manifest.NAME).stat().st_mode
    for path in sorted(staged.iterdir()):
        files.set_mode(path, mode)  # safetensors ignores the umask
        files.sync(path)
    files.sync(staged)
    publish(staged, path_of(staged.parent, content.step))


def publish(source: Path, checkpoint: Path) -> None:
    """Move a folder of complete files to the path `checkpoint`, where it appears whole or not at all."""
    _clear_unfinished(checkpoint.parent)
    try:
        files.replace(source, checkpoint)
    except OSError as problem:
        # The marker must never come to stand beside an older checkpoint, which it would condemn.
        if not files.refuses_folder_rename(problem) or checkpoint.exists():
            raise
        _mark_unfinished(checkpoint)
        checkpoint.mkdir()
        for path in sorted(source.iterdir()):
            files.replace(path, checkpoint / path.name)
        files.sync(checkpoint)
        _marker_of(checkpoint).unlink()
        shutil.rmtree(source, ignore_errors=True)
    files.sync(checkpoint.parent)


def remove(folder: Path, step: int) -> None:
    """Delete a step's checkpoint. It is hidden first, since half a checkpoint would look like damage."""
    checkpoint = path_of(folder, step)
    pruned = folder / f".{checkpoint.name}.pruned"
    try:
        try:
            os.replace(checkpoint, pruned)
        except OSError as problem:
            if not files.refuses_folder_rename(problem):
                raise
            _remove_under_marker(checkpoint)
        else:
            shutil.rmtree(pruned)
    except PermissionError:
        if os.name != "nt":  # there, it means that a reader has a file open, and a later save tries again
            raise


def _mark_unfinished(checkpoint: Path) -> None:
    marker = _marker_of(checkpoint)
    marker.write_bytes(b"")
    files.sync(marker)
    files.sync(marker.parent)


def _remove_under_marker(checkpoint: Path) -> None:
    """Delete a checkpoint without renaming it."""
    _mark_unfinished(checkpoint)
    shutil.rmtree(checkpoint)
    files.sync(checkpoint.parent)
    _marker_of(checkpoint).unlink()


def _clear_unfinished(folder: Path) -> None:
    """Delete each checkpoint folder that is marked as unfinished, and then its marker."""
    for marker in folder.glob(".step-*.unfinished"):
        checkpoint = folder / marker.stem.removeprefix(".")
        shutil.rmtree(checkpoint, ignore_errors=True)
        if not checkpoint.exists():
            marker.unlink()


def clear_leftovers(folder: Path) -> None:
    """Delete what an interrupted save or removal has left behind, as far as the disk allows."""
    for path in [*folder.glob(".step-*.partial"), *folder.glob(".step-*.pruned")]:
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        _clear_unfinished(folder)
