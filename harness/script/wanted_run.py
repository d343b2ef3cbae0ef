"""This module finds, among the `Run`s that a script opens, the one that a rerun is about."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.checkpoint import manifest, store
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.runtime import files


@dataclass(frozen=True)
class WantedRun:
    """A WantedRun holds what is known of the `Run` to train again. With no field set, it is the script's first."""

    path: str | None = None  # as the script gave it; older releases did not record it
    number: int | None = 0  # how many Runs the script had entered before; nor did they record this
    identity: str | None = None
    name: str | None = None  # of the folder, when the script last wrote to it
    seed_and_recipe: list[Any] | None = None

    @staticmethod
    def recorded_in(folder: RunFolder, script: Mapping[str, Any]) -> "WantedRun":
        """Describe the run in `folder`, given what one of its attempts recorded about its script."""
        settings = recipe.settings_of(folder)
        return WantedRun(
            script.get("path"),
            script.get("number"),
            folder.identity(),
            settings.get("name"),
            _seed_and_recipe(settings),
        )

    def matches(self, folder: RunFolder, number: int, settings: Mapping[str, Any]) -> bool:
        """Return whether the script's `number`-th Run, which has this folder and these settings, is the wanted one."""
        if self.path is not None and os.path.realpath(self.path) == os.path.realpath(folder.path):
            return True
        if self.identity is None:
            return number == self.number
        if folder.is_run():
            return folder.identity() == self.identity
        # The run has been moved, or the script makes up a new path each time, as from the clock.
        if _seed_and_recipe(settings) != self.seed_and_recipe:
            return False
        return settings["name"] == self.name if self.number is None else number == self.number


def _seed_and_recipe(settings: Mapping[str, Any]) -> list[Any]:
    return [settings.get("seed"), settings.get("recipe") or {}]


def copy_finished_run(source: RunFolder, target: RunFolder, settings: Mapping[str, Any]) -> None:
    """Copy the end of a finished run with these settings, so that a script passes over it without training it again.

    If `source` holds no such run, `target` is left empty, and the script trains there from the start.
    """
    target.path.mkdir(parents=True)
    attempts = source.history() if source.is_run() else []
    if not attempts or attempts[-1].state != "finished":
        return
    if _seed_and_recipe(recipe.settings_of(source)) != _seed_and_recipe(settings):
        return
    last_step = attempts[-1].end_step or 0
    try:
        store.verify(source.checkpoints, last_step)
    except manifest.Damaged:
        return
    copy_checkpoint(source, last_step, target)
    for path in (source.config, source.attempts, source.metrics, source.epochs):
        if path.is_file():
            shutil.copyfile(path, target.path / path.name)


def copy_checkpoint(source: RunFolder, step: int, target: RunFolder) -> None:
    """Copy one checkpoint to another run's folder, with the folders of frozen weights that it refers to."""
    path = store.path_of(source.checkpoints, step)
    target.checkpoints.mkdir(parents=True, exist_ok=True)
    for name in (*manifest.read(path).frozen, path.name):
        files.copy_folder(source.checkpoints / name, target.checkpoints / name)
