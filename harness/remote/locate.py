"""Runs as a command names them: by a path, or by a mirror's URL."""

import os
from pathlib import Path

from harness.record import folder
from harness.record.folder import RunFolder
from harness.remote import mirrored
from harness.remote.mirrored import OUTLINE, Wanted
from harness.runtime import urls

Name = str | os.PathLike[str]


def run(name: Name, wanted: Wanted = OUTLINE) -> RunFolder:
    return mirrored.run_at(str(name), wanted) if urls.is_url(name) else folder.open_run(Path(name))


def runs(name: str, wanted: Wanted = OUTLINE) -> list[RunFolder]:
    """The run, or all those under a folder."""
    found = mirrored.runs_at(name, wanted) if urls.is_url(name) else folder.runs_under(Path(name).expanduser())
    return found or [run(name)]


def run_around(name: Name, wanted: Wanted = OUTLINE) -> RunFolder | None:
    """The run that is named, or one of whose checkpoints is."""
    if urls.is_url(name):
        return mirrored.run_at(mirrored.split(str(name))[0], wanted)
    return folder.run_around(Path(name).expanduser())
