"""This module finds the runs that a command names, by a path or by a mirror's URL, for reading.

For a URL it returns a temporary copy, which holds as much of the run as `wanted` asks for. A local folder has it all.
"""

import os
from pathlib import Path

from harness.record import folder
from harness.record.folder import RunFolder
from harness.remote import mirrored
from harness.remote.mirrored import OUTLINE, Wanted
from harness.runtime import urls

Name = str | os.PathLike[str]


def locate(name: Name, wanted: Wanted = OUTLINE) -> RunFolder:
    """Return the one run at this path or URL, or raise an InputError that says what is there instead."""
    if urls.is_url(name):
        return mirrored.run_at(str(name), wanted)
    return folder.open_run(Path(name))


def runs(name: str, wanted: Wanted = OUTLINE) -> list[RunFolder]:
    """Return the run at this path or URL, or all the runs under it. If there is none, raise an InputError."""
    under = mirrored.runs_at(name, wanted) if urls.is_url(name) else folder.runs_under(Path(name).expanduser())
    return under or [locate(name)]


def run_around(name: Name, wanted: Wanted = OUTLINE) -> RunFolder | None:
    """Return the run that is named, or one of whose checkpoints is. A path that is neither gives None."""
    if urls.is_url(name):
        run_url, _ = mirrored.split(str(name))
        return mirrored.run_at(run_url, wanted)
    return folder.run_around(Path(name).expanduser())
