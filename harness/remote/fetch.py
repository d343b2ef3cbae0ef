"""From a mirror to a folder, as much of a run as is wanted. It runs in an uploader's process."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from harness.checkpoint import manifest, store
from harness.record.folder import RunFolder
from harness.remote.mirror import Mirror
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError, RunError


class _Pruned(Exception):
    pass


def fetch(mirror: Mirror, folder: RunFolder, wanted: Wanted) -> None:
    """Of the record that was read, or of a later one if a live run prunes that meanwhile."""
    while True:
        try:
            return _Fetch(mirror, folder).run(wanted)
        except _Pruned:
            mirror.read()


def paths_of(mirror: Mirror, step: int) -> list[str]:
    folders = [store.path_of(Path(), step).name, *mirror.record.checkpoints[str(step)]["frozen"]]
    return [path for path in mirror.record.files if path.startswith(tuple(f"checkpoints/{one}/" for one in folders))]


class _Fetch:
    def __init__(self, mirror: Mirror, folder: RunFolder) -> None:
        self._mirror, self._folder, self._files = mirror, folder, mirror.record.files
        self._steps = sorted(map(int, mirror.record.checkpoints))

    def run(self, wanted: Wanted) -> None:
        folder = self._folder
        for step in set(store.steps(folder.checkpoints)) - set(self._steps):
            shutil.rmtree(store.path_of(folder.checkpoints, step))
        self._get([folder.config.name, folder.attempts.name])
        if wanted.logs:
            self._get(path for path in self._files if not path.startswith("checkpoints/"))
        else:  # the last rows, and the code that may be asked for
            self._mirror.download(self._files.get(folder.metrics.name, [])[-2:], folder.metrics)
            self._get(path for path in self._files if path.startswith("code/") and wanted.code)
        if wanted.checkpoints == "all":
            self._get(path for path in self._files if path.startswith("checkpoints/"))
        elif wanted.checkpoints is None:
            for step in self._steps:
                store.path_of(folder.checkpoints, step).mkdir(parents=True, exist_ok=True)
            for step in self._steps if wanted.logs else self._steps[-1:]:
                self._get_manifest(step)
        else:
            self._get_checkpoints(wanted)

    def _get_checkpoints(self, wanted: Wanted) -> None:
        steps = [step for step in self._steps if wanted.up_to is None or step <= wanted.up_to]
        best = self._mirror.record.checkpoints[str(self._steps[-1])]["best"]
        if "newest" in (wanted.checkpoints or "") and steps and not any(map(self._get_checkpoint, reversed(steps))):
            raise RunError(f"No good checkpoint is left in {self._mirror.url}. Resume from a local copy of the run.")
        if "best" in (wanted.checkpoints or ""):
            if best and best["step"] in steps:
                self._get_checkpoint(best["step"])
            elif wanted.checkpoints == "best":
                raise InputError(f"{self._mirror.url} has no best checkpoint. Drop --best.")

    def _get_manifest(self, step: int) -> None:
        self._get([f"checkpoints/{store.path_of(Path(), step).name}/{manifest.NAME}"])

    def _get_checkpoint(self, step: int) -> bool:
        try:
            store.verify(self._folder.checkpoints, step)  # this command may have fetched it before
        except manifest.Damaged:
            self._get(paths_of(self._mirror, step))
        try:
            return bool(store.verify(self._folder.checkpoints, step))
        except manifest.Damaged:
            shutil.rmtree(store.path_of(self._folder.checkpoints, step))
            return False

    def _get(self, paths: Iterable[str]) -> None:
        for path in (path for path in paths if path in self._files):
            target = self._folder.path / path
            if not target.resolve().is_relative_to(self._folder.path.resolve()):
                raise RunError(f"{self._mirror.url} lists {path}, which lies outside a run. No harness wrote that.")
            if not self._mirror.download(self._files[path], target):
                if not self._mirror.is_current():
                    raise _Pruned
                console.warn(f"{path} is damaged in {self._mirror.url}.")
