"""A run's checkpoints/ folder, in which each checkpoint is whole or absent."""

import errno
import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from harness.checkpoint import manifest
from harness.checkpoint.manifest import Damaged, Manifest
from harness.runtime import console, files
from harness.runtime.errors import RunError

Vet = Callable[[Manifest], None]  # raises Damaged


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def steps(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", name))


def verify(folder: Path, step: int, vet: Vet | None = None) -> Manifest:
    found = manifest.verify(path_of(folder, step))
    if found.step != step:
        raise Damaged(f"it holds step {found.step}")
    if vet:
        vet(found)
    if found.frozen:
        from harness.checkpoint import frozen  # NumPy, which `status` does without

        frozen.faults(folder, found)
    return found


def readable(folder: Path) -> dict[int, Manifest]:
    """The manifests that are intact, by step."""
    found = {}
    for step in steps(folder):
        try:
            found[step] = manifest.read(path_of(folder, step))
        except Damaged:
            continue
    return found


def newest_good(folder: Path, set_aside: Path | None = None, vet: Vet | None = None) -> Manifest | None:
    """The newest checkpoint that verifies, or None if there are none at all.

    Damaged ones that are newer are named, and moved into `set_aside` if that is given.
    """
    damaged: dict[Path, Damaged] = {}
    for step in reversed(steps(folder)):
        try:
            found = verify(folder, step, vet)
        except Damaged as problem:
            if not path_of(folder, step).exists():  # a live run has pruned it, and so has a newer one
                return newest_good(folder, set_aside, vet)
            damaged[path_of(folder, step)] = problem
            continue
        for path, reason in damaged.items():
            moved = f" It is set aside as {_move_into(set_aside, path)}." if set_aside else ""
            console.warn(f"Checkpoint {path} is damaged: {reason}.{moved} Using step {step} instead.")
        return found
    if damaged:
        # They stay where they are. Otherwise the next attempt would find none, and start from zero.
        listed = "".join(f"\n  {path.name}: {reason}" for path, reason in damaged.items())
        raise RunError(
            f"No good checkpoint is left in {folder}. All are damaged:{listed}\n"
            "Put back a copy of one, or start a new run."
        )
    return None


def _move_into(set_aside: Path, path: Path) -> Path:
    set_aside.mkdir(exist_ok=True)
    names = (set_aside / f"{path.name}-damaged-{number}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    try:
        files.replace(path, target)
    except OSError as problem:
        if problem.errno != errno.EXDEV:  # checkpoints/ may be a link to another disk
            raise
        shutil.move(path, target)
    return target


def stage(folder: Path, step: int) -> Path:
    """An empty folder in which to write a checkpoint."""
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
    (staged / manifest.NAME).write_bytes(manifest.encode(content))
    for path in sorted(staged.iterdir()):
        shutil.copymode(staged / manifest.NAME, path)  # safetensors ignores the umask
        files.sync(path)
    files.sync(staged)
    files.replace(staged, path_of(staged.parent, content.step))
    files.sync(staged.parent)


def remove(folder: Path, step: int) -> None:
    # Renamed first: half a checkpoint under its own name would look like damage.
    path = path_of(folder, step)
    pruned = folder / f".{path.name}.pruned"
    try:
        os.replace(path, pruned)
        shutil.rmtree(pruned)
    except PermissionError:
        if os.name != "nt":  # there, it means that a reader has a file open, and a later save tries again
            raise


def clear_leftovers(folder: Path) -> None:
    for path in [*folder.glob(".step-*.partial"), *folder.glob(".step-*.pruned")]:
        shutil.rmtree(path, ignore_errors=True)
