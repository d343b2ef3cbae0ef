"""This module downloads a mirror's files into a folder. It runs in the worker's process."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from harness.checkpoint import in_mirror, manifest, store
from harness.checkpoint.manifest import SHARDED_FORMAT, Damaged, Manifest
from harness.record.folder import RunFolder
from harness.remote.mirror import Mirror
from harness.remote.mirrored import Wanted
from harness.runtime import console, files
from harness.runtime.errors import InputError, RunError

T = TypeVar("T")


class Pruned(Exception):
    """A live run has deleted a part of the record that was being fetched."""


def from_one_record(mirror: Mirror, work: Callable[[], T]) -> T:
    """Do some fetching from the record that was read, or all over from a later one if a live run prunes it."""
    while True:
        try:
            return work()
        except Pruned:
            mirror.read()


class Download:
    """A `Download` fills the folder `target` from a mirror. Parts that the run in `local` has are taken from there."""

    def __init__(
        self, mirror: Mirror, target: RunFolder, local: RunFolder | None = None, leave_shards: bool = False
    ) -> None:
        """With `leave_shards`, a sharded checkpoint gets a note of where its files are, instead of those files."""
        self._leave_shards = leave_shards
        self._mirror = mirror
        self._target = target
        self._local = local
        self._damaged: set[str] = set()

    def file(self, path: str) -> bool:
        """Fetch a file, and return whether it is sound. Of a damaged one, what is left is written."""
        record = self._mirror.record
        target = self._target.path / path
        if path not in record.files or path in self._damaged:
            return False
        if self._mirror.equals(target, record.files[path]):  # this command has fetched it before
            return True
        if self._mirror.download(record.files[path], target, self._local.path / path if self._local else None):
            return True
        if not self._mirror.is_current():
            raise Pruned
        if spare := {self._target.config: record.config, self._target.attempts: record.history}.get(target):
            files.write_whole(target, spare.encode())
            console.warn(f"{path} is damaged in {self._mirror.url}. The record's copy of it is used.")
            return True
        console.warn(f"{path} is damaged in {self._mirror.url}.")
        self._damaged.add(path)
        return False

    def files(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.file(path)

    def manifest(self, step: int) -> Manifest | None:
        """Fetch a checkpoint's manifest alone, and return it if it is sound."""
        self.file(f"checkpoints/{store.path_of(Path(), step).name}/{manifest.NAME}")
        try:
            return manifest.read(store.path_of(self._target.checkpoints, step))
        except Damaged:
            return None

    def note(self, step: int) -> Manifest | None:
        """Fetch a manifest with a note instead of its shards, if these are to be left. Otherwise return None."""
        saved = self.manifest(step) if self._leave_shards else None
        if not saved or saved.format != SHARDED_FORMAT:
            return None
        in_mirror.write(store.path_of(self._target.checkpoints, step), note_of(self._mirror, step))
        return saved

    def checkpoint(self, step: int) -> Manifest | None:
        """Fetch a checkpoint, and return its manifest if it verifies. One that does not is removed again."""
        if not self.note(step):
            self.files(self._mirror.record.files_of(step))
        try:
            return store.verify(self._target.checkpoints, step, skip_mirrored=True)
        except Damaged:
            shutil.rmtree(store.path_of(self._target.checkpoints, step), ignore_errors=True)
            return None


def note_of(mirror: Mirror, step: int) -> in_mirror.Note:
    """Return the note that says where the files of one of the record's sharded checkpoints are."""
    listed = {path.rpartition("/")[2]: parts for path, parts in mirror.record.files_of(step).items()}
    return in_mirror.Note(mirror.url, files={name: parts for name, parts in listed.items() if name != manifest.NAME})


def no_good_checkpoint(mirror: Mirror) -> RunError:
    causes = f"{mirror.damage} " if mirror.damage else ""
    return RunError(f"{causes}No good checkpoint is left in {mirror.url}. Resume from a local copy of the run.")


def known_damage(mirror: Mirror) -> str | None:
    """Return a sentence or two on the damage that has been seen in a mirror, or None if there is none."""
    damaged = [path for path, parts in mirror.record.files.items() if mirror.verdict(parts) is False]
    sentences = [mirror.damage] if mirror.damage else []
    if damaged and mirror.is_current():  # or else a live run has pruned them
        sentences.append(f"Parts of these files are damaged or missing there: {console.some(damaged, 3)}.")
    return " ".join(sentences) or None


def fetch(mirror: Mirror, folder: RunFolder, wanted: Wanted) -> None:
    """Make a temporary copy of as much of a run as a reader wants."""
    from_one_record(mirror, lambda: _fetch(mirror, folder, wanted))


def _fetch(mirror: Mirror, folder: RunFolder, wanted: Wanted) -> None:
    record = mirror.record
    download = Download(mirror, folder)
    for step in set(store.steps(folder.checkpoints)) - set(record.steps()):
        shutil.rmtree(store.path_of(folder.checkpoints, step))
    if wanted.logs:
        download.files(record.logs())
    else:
        download.files([folder.config.name, folder.attempts.name])
        mirror.download(record.files.get(folder.metrics.name, [])[-2:], folder.metrics)  # for the last rows
        if wanted.code:
            download.files(path for path in record.files if path.startswith("code/"))

    if wanted.checkpoints == "all":
        download.files(path for path in record.files if path.startswith("checkpoints/"))
    elif wanted.checkpoints:
        _fetch_chosen(mirror, download, wanted.checkpoints, wanted.up_to)
    else:
        for step in record.steps():
            store.path_of(folder.checkpoints, step).mkdir(parents=True, exist_ok=True)
        for step in reversed(record.steps()):
            if download.manifest(step) and not wanted.logs:
                break


def _fetch_chosen(mirror: Mirror, download: Download, choice: str, up_to: int | None) -> None:
    """Fetch the newest good checkpoint, the best one, or both."""
    steps = [step for step in mirror.record.steps() if up_to is None or step <= up_to]
    if "newest" in choice and steps and not any(map(download.checkpoint, reversed(steps))):
        raise no_good_checkpoint(mirror)
    if "best" in choice:
        best = mirror.record.checkpoints[str(mirror.record.steps()[-1])]["best"]
        if best and best["step"] in steps:
            download.checkpoint(best["step"])
        elif choice == "best":
            raise InputError(f"{mirror.url} has no best checkpoint. Drop --best.")
