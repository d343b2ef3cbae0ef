"""Which folder a `train` command means, when its mirror may hold a run that this machine has never seen."""

import dataclasses
import datetime
import itertools
from collections.abc import Collection
from pathlib import Path

from harness.config.schema import Config
from harness.config.settings import is_own_loop, settings_of, with_defaults
from harness.launch import find
from harness.launch.saved_runs import named_run
from harness.record import mirror_progress, recipe
from harness.record.folder import RunFolder, runs_under
from harness.remote import mirrored
from harness.runtime import urls
from harness.runtime.errors import InputError, Unreachable


def folder_for(config: Config, interpolated: Collection[str]) -> tuple[Config, RunFolder, RunFolder]:
    """The config with this very run's mirror, the folder, and the copy that knows the run's settings."""
    if urls.is_url(named := named_run(config.resume)):
        if config.run.mirror != urls.of_store("resume", str(named)):
            raise InputError(f"resume={named} goes on with that mirror. Drop run.mirror, or start anew with fork=.")
        config = dataclasses.replace(config, resume=True)
    try:
        url, copy = _of_job(config) if config.run.sweep is not None and not named else _of_run(config)
    except Unreachable as problem:
        return _without_the_store(config, problem)
    config = _with_mirror(config, url)
    if copy is None or named_run(config.resume):
        return config, (folder := find.folder_for(config, interpolated)), folder
    if str(config.resume).lower() == "false":
        raise InputError(f"{url} holds a run already. Add resume=true to continue it, or change run.mirror.")
    find.same_recipe(copy, settings_of(config))
    folder = _home_for(config, copy)
    return config, folder, folder if folder.is_run() else copy


def _with_mirror(config: Config, url: str) -> Config:
    return dataclasses.replace(config, run=dataclasses.replace(config.run, mirror=url))


def _of_run(config: Config) -> tuple[str, RunFolder | None]:
    url = str(config.run.mirror)
    return url, next(iter(mirrored.runs_at(url, inside=False)), None)


def _of_job(config: Config) -> tuple[str, RunFolder | None]:
    """Each job of a sweep has a place of its own under the URL, named as its folder is."""
    if known := _saved_mirror(config, find.folder_for(config)):
        return _of_run(_with_mirror(config, known))
    name, resumes = find.job_name(config.run.sweep or {}), str(config.resume).lower() != "false"
    for number in itertools.count(1):
        url, copy = _of_run(_with_mirror(config, f"{config.run.mirror}/{name}{f'_{number}' * (number > 1)}"))
        if copy is None:
            break
        saved = with_defaults(recipe.settings_of(copy))
        if resumes and not is_own_loop(saved) and not find.identity_differences(saved, settings_of(config)):
            break
    return url, copy


def _saved_mirror(config: Config, folder: RunFolder) -> str | None:
    """The one that the folder has been sent to, if it is at or under the URL."""
    url = (mirror_progress.read(folder) or {}).get("url", "") if folder.is_run() else ""
    return url if f"{url}/".startswith(f"{config.run.mirror}/") else None


def _without_the_store(config: Config, problem: Unreachable) -> tuple[Config, RunFolder, RunFolder]:
    try:
        if url := _saved_mirror(config, folder := find.folder_for(config)):
            return _with_mirror(config, url), folder, folder
    except InputError:
        pass
    raise Unreachable(f"{problem} Nothing is started, since the run may be there. Try again.")


def _home_for(config: Config, copy: RunFolder) -> RunFolder:
    if config.run.dir:
        folder = RunFolder(Path(config.run.dir).expanduser())
        if not (folder.is_run() or folder.is_vacant() or folder.incoming.exists()):
            raise InputError(f"{folder} holds other files. Give run.dir a new or empty folder.")
        return folder
    home = Path(config.run.root).expanduser() / config.name
    if here := next((one for one in runs_under(home) if one.is_same_run(copy)), None):
        return here
    if config.run.sweep is not None:
        return find.new_folder(home, config.run.sweep)
    born = datetime.datetime.fromisoformat(copy.history()[0].started)
    return RunFolder(home / f"{born:%Y%m%d-%H%M%S}-{str(copy.identity())[:4]}")
