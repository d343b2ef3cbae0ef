"""This module lets the ranks of a mirrored run do without a shared file system.

Rank 0 has the run's folder. A *guest* is a rank that cannot see it, and works from a copy of the few files that it
reads. Each rank has a hidden folder of its own for that, and for its shards on their way to and from the mirror.
"""

import contextlib
import dataclasses
import functools
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoint.sharded.writing import Outbox
from harness.record.folder import RunFolder
from harness.remote import lineage, uploads
from harness.runtime import console
from harness.runtime.errors import InputError, RunError
from harness.runtime.ranks import Ranks

LAG_SECONDS = 3.0  # for which a network file system may hide a file that another host has just made
_CHUNK_BYTES = 32 << 20  # of a file that goes from rank 0 to the guests


def survey(folder: RunFolder, ranks: Ranks, mirror: str | None) -> Ranks:
    """Return the ranks, with a note of the mirror if some of them cannot see the place of rank 0's folder."""
    if ranks.size == 1 or not mirror:
        return ranks
    mark = ranks.on_rank0(lambda: _leave_mark(folder))
    sees = mark is None or _comes_true(mark.exists, mark.parent)
    all_see = all(ranks.gather(sees))
    if mark and ranks.leads:
        mark.unlink()
    return ranks if all_see else dataclasses.replace(ranks, shard_mirror=mirror, is_guest=not sees)


def _comes_true(is_visible: Callable[[], bool], folder: Path) -> bool:
    """Return whether something that rank 0 has written into a folder shows here within `LAG_SECONDS`."""
    deadline = time.monotonic() + LAG_SECONDS
    while not is_visible():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        with contextlib.suppress(OSError):  # NFS remembers that a name was absent until its folder is listed again
            os.listdir(_nearest_existing(folder))
    return True


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _leave_mark(folder: RunFolder) -> Path | None:
    """Make a file with a new name in the run's folder, or in the nearest one around it that exists."""
    nearest = _nearest_existing(folder.path)
    with contextlib.suppress(OSError):  # opening the run says what is wrong there
        mark = nearest / f".harness-{secrets.token_hex(8)}"
        mark.touch()
        return mark
    return None


def settle(folder: RunFolder, ranks: Ranks) -> RunFolder:
    """Return the folder from which this rank reads the run that rank 0 has opened. A guest's is a copy."""
    if not ranks.shard_mirror:
        if not all(ranks.gather(_comes_true(folder.is_run, folder.path))):
            raise InputError(f"Not every rank can see {folder}. Put it on a shared file system, or give it a mirror.")
        return folder
    own = _hidden_folder(folder, ranks.rank)
    token = ranks.on_rank0(lambda: secrets.token_hex(8))

    def move_in() -> None:
        own.mkdir(parents=True, exist_ok=True)
        (own / "token").write_text(token)

    ranks.on_each(move_in, lambda _: None)
    copy = RunFolder(own) if ranks.is_guest else folder
    copy_to_guests(copy, ranks, lambda: [folder.config, folder.attempts, *folder.code.glob("*")])
    console.say(f"Not every rank can see {folder}, so the checkpoints reach them through rank 0 and the mirror.")
    return copy


def _hidden_folder(folder: RunFolder, rank: int) -> Path:
    return folder.path / f".rank-{rank}"


def clear(folder: RunFolder, ranks: Ranks) -> None:
    """Delete the hidden folders on this host that no rank needs now that this attempt has committed a checkpoint."""
    own = shards_folder(folder, ranks).parent
    unused = list(own.parent.glob(".rank-*")) if ranks.shard_mirror or ranks.leads else []
    if ranks.shard_mirror:  # a rank that was on this host may now be on another
        token = lineage.read_or_empty(own / "token")
        unused = [path for path in unused if lineage.read_or_empty(path / "token") != token]
    for path in unused:
        shutil.rmtree(path, ignore_errors=True)


def shards_folder(folder: RunFolder, ranks: Ranks) -> Path:
    """Return the folder in which this rank keeps the files that it has last sent or fetched."""
    return (folder.path if ranks.is_guest else _hidden_folder(folder, ranks.rank)) / "shards"


def copy_to_guests(folder: RunFolder, ranks: Ranks, paths: Callable[[], list[Path]]) -> None:
    """Copy files of rank 0's folder, which `paths` lists there, to each guest's. All ranks must call this together."""

    def sizes() -> dict[Path, int]:
        return {path.relative_to(folder.path): path.stat().st_size for path in paths() if path.is_file()}

    def read(name: Path, offset: int) -> bytes:
        with open(folder.path / name, "rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def write(name: Path, offset: int, chunk: bytes) -> None:
        if ranks.is_guest:
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder.path / name, "ab" if offset else "wb") as file:
                file.write(chunk)

    for name, size in ranks.on_rank0(sizes).items():
        for offset in range(0, max(size, 1), _CHUNK_BYTES):
            chunk = ranks.on_rank0(functools.partial(read, name, offset))
            ranks.on_each(functools.partial(write, name, offset, chunk), lambda _: None)


def require_one_mirror(ranks: Ranks) -> None:
    """Raise unless every rank can write to the mirror, and finds the same store there as rank 0."""
    place = {"url": ranks.shard_mirror, "token": ranks.on_rank0(lambda: secrets.token_hex(8))}
    ranks.on_each(
        lambda: uploads.ask("shards", task="leave_mark", rank=ranks.rank, **place),
        lambda _: uploads.ask("shards", task="collect_marks", ranks=ranks.size, **place),
    )


def outbox(folder: RunFolder, ranks: Ranks) -> Outbox | None:
    """Return where this rank writes its shards and how it sends them, if the ranks share no file system."""
    url = ranks.shard_mirror
    if not url:
        return None

    def send(place: Path, files: Mapping[str, Any], save: str) -> dict[str, list[str]]:
        try:
            return uploads.ask("shards", task="send", url=url, path=str(place.absolute()), files=files, save=save)
        except InputError as problem:  # such as keys that have expired. The save fails, and the run goes on
            raise RunError(str(problem)) from None

    return Outbox(shards_folder(folder, ranks), url, send)
