"""This module finds the folder that a `train` command means, when its mirror may hold a run that is new here."""

import dataclasses
import datetime
import itertools
from collections.abc import Collection
from pathlib import Path

from harness.config.schema import Config
from harness.config.settings import is_own_loop, override, settings_of, with_defaults
from harness.launch import find
from harness.launch.saved_runs import named_run
from harness.record import mirror_progress, recipe
from harness.record.folder import RunFolder, runs_under
from harness.remote import lineage, mirrored
from harness.remote.records import DamagedMirror
from harness.runtime import urls
from harness.runtime.errors import InputError, Unreachable


def folder_for(config: Config, interpolated: Collection[str]) -> tuple[Config, RunFolder, RunFolder]:
    """Return the config with the URL of this very run's mirror, the run's folder, and the copy with its settings.

    That copy is the folder itself, unless it is new or its config.yaml is damaged.
    """
    named = named_run(config.resume)
    is_named_by_url = urls.is_url(named)
    if is_named_by_url:
        if config.run.mirror != urls.of_store("resume", str(named)):
            raise InputError(f"resume={named} goes on with that mirror. Drop run.mirror, or start anew with fork=.")
        config = dataclasses.replace(config, resume=True)
    is_sweep_job = config.run.sweep is not None and not named
    try:
        url, copy = _mirror_of_job(config) if is_sweep_job else _mirror_at(str(config.run.mirror))
    except (Unreachable, DamagedMirror) as problem:
        return _without_the_store(config, problem)
    config = _with_mirror(config, url)
    if copy is None or named_run(config.resume):
        folder = find.folder_for(config, interpolated)
        return config, folder, _with_sound_settings(folder, copy)

    if not _resumes(config):
        raise InputError(f"{url} holds a run already. Add resume=true to continue it, or change run.mirror.")
    find.same_recipe(copy, settings_of(config))
    folder = _home_for(config, copy)
    if not folder.is_run() and not is_named_by_url and _has_another_name(copy, config):
        name = copy.settings()["name"]
        raise InputError(
            f"{url} holds the run named {name}, and this one is named {config.name}. "
            f"To continue that run, add {override('name', name)}. For a new one, change run.mirror."
        )
    return config, folder, _with_sound_settings(folder, copy)


def _resumes(config: Config) -> bool:
    return str(config.resume).lower() != "false"


def _with_mirror(config: Config, url: str) -> Config:
    return dataclasses.replace(config, run=dataclasses.replace(config.run, mirror=url))


def _mirror_at(url: str) -> tuple[str, RunFolder | None]:
    """Return a mirror's URL, and a temporary copy of its run's outline, which is None if it holds no run."""
    return url, next(iter(mirrored.runs_at(url, inside=False)), None)


def _has_another_name(copy: RunFolder, config: Config) -> bool:
    try:
        return copy.settings().get("name", config.name) != config.name
    except InputError:  # a config that cannot be read proves nothing
        return False


def _with_sound_settings(folder: RunFolder, copy: RunFolder | None) -> RunFolder:
    """Return the copy of the run from which to take what it remembers, such as which checkpoints to keep."""
    if copy is None:
        return folder
    if not folder.is_run():
        return copy
    if not lineage.is_same_run(folder, copy):
        return folder
    local, in_mirror = lineage.read_or_empty(folder.config), lineage.read_or_empty(copy.config)
    is_cut_short = in_mirror.startswith(local)
    return copy if is_cut_short or recipe.fault_in_config(folder, folder.newest_manifest()) else folder


def _mirror_of_job(config: Config) -> tuple[str, RunFolder | None]:
    """Return the mirror of one job of a sweep: a place of its own under the sweep's URL, named as its folder is."""
    if saved_url := _saved_mirror(config, find.folder_for(config)):
        return _mirror_at(saved_url)
    first_url = f"{config.run.mirror}/{find.job_name(config.run.sweep or {})}"
    candidates = itertools.chain([first_url], (f"{first_url}_{number}" for number in itertools.count(2)))
    return next((url, copy) for url, copy in map(_mirror_at, candidates) if _is_for_job(copy, config))


def _is_for_job(copy: RunFolder | None, config: Config) -> bool:
    """Return whether a place is free, or holds the very job that the config resumes."""
    if copy is None:
        return True
    saved = with_defaults(recipe.settings_of(copy))
    if not _resumes(config) or is_own_loop(saved) or _has_another_name(copy, config):
        return False
    return not find.identity_differences(saved, settings_of(config))


def _saved_mirror(config: Config, folder: RunFolder) -> str | None:
    """Return the URL that the folder has been sent to, if that is the config's mirror or lies under it."""
    progress = mirror_progress.read(folder) if folder.is_run() else None
    if progress and f"{progress['url']}/".startswith(f"{config.run.mirror}/"):
        return progress["url"]
    return None


def _without_the_store(config: Config, problem: Unreachable | DamagedMirror) -> tuple[Config, RunFolder, RunFolder]:
    """Go on from a local folder that is known to belong to a mirror which cannot be read. Without one, refuse."""
    try:
        folder = find.folder_for(config)
        if url := _saved_mirror(config, folder):
            return _with_mirror(config, url), folder, folder
    except InputError:
        pass
    if isinstance(problem, DamagedMirror):
        raise problem
    raise Unreachable(f"{problem} Nothing is started, since the run may be there. Try again.")


def _home_for(config: Config, copy: RunFolder) -> RunFolder:
    """Return the local folder of a mirrored run: the one that it has here already, or a new one."""
    if config.run.dir:
        folder = RunFolder(Path(config.run.dir).expanduser())
        if not (folder.is_run() or folder.is_vacant() or folder.incoming.exists()):
            raise InputError(f"{folder} holds other files. Give run.dir a new or empty folder.")
        return folder
    home = Path(config.run.root).expanduser() / config.name
    for folder in runs_under(home):
        if lineage.is_same_run(folder, copy):
            return folder
    if config.run.sweep is not None:
        return find.new_folder(home, config.run.sweep)
    attempts = copy.history()
    born = datetime.datetime.fromisoformat(attempts[0].started) if attempts else datetime.datetime.now()
    run_id = copy.identity() or min(lineage.ids_of(copy), default="lost")
    return RunFolder(home / f"{born:%Y%m%d-%H%M%S}-{run_id[:4]}")
