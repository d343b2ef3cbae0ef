"""This module decides which local folder a `train` command means: a run to continue, or a vacant one for a new run."""

import datetime
import itertools
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from harness.config import schema
from harness.config.groups import GROUPS
from harness.config.schema import Config
from harness.config.settings import (
    ABSENT,
    Difference,
    Settings,
    differences,
    flatten,
    is_own_loop,
    override,
    settings_of,
    show,
    with_defaults,
)
from harness.launch.saved_runs import named_run
from harness.record import recipe
from harness.record.folder import RunFolder, runs_under
from harness.remote.locate import locate
from harness.runtime import console
from harness.runtime.errors import InputError

SavedRuns = list[tuple[RunFolder, Settings]]


def folder_for(config: Config, interpolated: Collection[str] = ()) -> RunFolder:
    """Return the run to continue, or a vacant folder for a new one.

    `interpolated` are the keys whose values come from an interpolation, and so may differ from one job to the next.
    """
    settings = settings_of(config)
    mode = str(config.resume).lower()
    if named := named_run(config.resume):
        folder = locate(named)
        if config.run.dir and Path(config.run.dir).expanduser().resolve() != folder.path.resolve():
            raise InputError(f"resume={named} and run.dir={config.run.dir} name different folders. Drop one.")
        return same_recipe(folder, settings)
    if config.run.dir:
        return _in_run_dir(RunFolder(Path(config.run.dir).expanduser()), mode, settings)

    home = Path(config.run.root).expanduser() / config.name
    runs = list(_trainer_runs_in(home))
    matches = [run for run, saved in runs if not identity_differences(saved, settings)]
    if matches and mode != "false":
        return max(matches, key=_start_time)
    if mode == "true" and config.run.sweep is None:
        raise InputError(_no_such_run(home, runs, settings))
    _warn_of_unfinished(matches)
    if mode == "auto" and interpolated and config.run.sweep is None:
        _warn_of_interpolated(runs, settings, interpolated)
    return new_folder(home, config.run.sweep)


def is_finished(folder: RunFolder) -> bool:
    """Return whether the run's latest attempt trained it to its end."""
    attempts = folder.history()
    return bool(attempts) and attempts[-1].state == "finished"


def same_recipe(folder: RunFolder, settings: Settings) -> RunFolder:
    """Return `folder` if its run has this recipe. If not, refuse, and give the commands that resume it and fork it."""
    recipe.check(folder, settings, remedies=lambda changes: _resume_or_fork(folder, changes, settings))
    return folder


def identity_differences(saved: Settings, settings: Settings) -> list[Difference]:
    """Return what makes two runs different runs: their recipes, and in a sweep their swept values."""
    changes = differences(saved, settings, schema.RECIPE)
    old_swept = saved["run"]["sweep"]
    new_swept = settings["run"]["sweep"]
    if (old_swept is None) != (new_swept is None):
        return [*changes, Difference("run.sweep", old_swept, new_swept)]
    if old_swept is None:
        return changes
    # A key that only one of the two sweeps varied still has a value in the other.
    old = {**flatten(saved), **old_swept}
    new = {**flatten(settings), **new_swept}
    for key in {**old_swept, **new_swept}:
        if key in old and key in new and old[key] != new[key]:
            changes.append(Difference(key, old[key], new[key]))
    return changes


def new_folder(home: Path, swept: dict[str, Any] | None) -> RunFolder:
    """Return a vacant folder under `home`, named for the time, or for a sweep's job after its swept values."""
    if swept is None:
        return RunFolder(home / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    name = job_name(swept)
    folders = (RunFolder(home / (name if number == 1 else f"{name}_{number}")) for number in itertools.count(1))
    return next(folder for folder in folders if folder.is_vacant() and not folder.in_use())


def job_name(swept: dict[str, Any]) -> str:
    """Return a folder name such as "lr-0.01_seed-1". Whole keys are used if their last parts are ambiguous."""
    last_parts = [key.rpartition(".")[2] for key in swept]
    labels = last_parts if len(set(last_parts)) == len(last_parts) else list(swept)
    pairs = (f"{label}-{show(value).strip('[]')}" for label, value in zip(labels, swept.values(), strict=True))
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", "_".join(pairs))[:120].strip(".-") or "job"


def _in_run_dir(folder: RunFolder, mode: str, settings: Settings) -> RunFolder:
    """Return the folder that `run.dir` names, if what it holds agrees with the `resume` mode."""
    if folder.is_run():
        if mode == "false":
            raise InputError(f"{folder} holds a run already. Add resume=true to continue it, or change run.dir.")
        return same_recipe(folder, settings)
    if mode == "true":
        raise InputError(f"There is no run at {folder}. Correct run.dir, or start one there with resume=auto.")
    if not folder.is_vacant():
        raise InputError(f"{folder} holds other files. Give run.dir a new or empty folder.")
    return folder


def _trainer_runs_in(home: Path) -> Iterator[tuple[RunFolder, Settings]]:
    """Yield each run under `home` that the trainer made, with its settings."""
    for run in runs_under(home):
        try:
            saved = recipe.settings_of(run)
        except InputError as problem:  # it might be the very run that is meant
            console.warn(f"Passing over {run}. {problem}")
            continue
        if not is_own_loop(saved):
            yield run, with_defaults(saved)


def _start_time(run: RunFolder) -> float:
    """Return when the run's first attempt started, or without one, when its folder was last changed."""
    if attempts := run.history():
        return datetime.datetime.fromisoformat(attempts[0].started).timestamp()
    return run.path.stat().st_mtime


def _awaits_resume(run: RunFolder) -> bool:
    return not is_finished(run) and not run.in_use()


def _warn_of_unfinished(matches: list[RunFolder]) -> None:
    """Warn if a new run is about to start beside an unfinished one with the same recipe."""
    unfinished = [run for run in matches if _awaits_resume(run)]
    if unfinished:
        command = max(unfinished, key=_start_time).resume_command()
        console.warn(f"This starts a new run, and an unfinished one has the same recipe. To continue that: {command}")


def _warn_of_interpolated(runs: SavedRuns, settings: Settings, interpolated: Collection[str]) -> None:
    """Warn if only a value such as `${now:}` keeps `resume=auto` from finding an unfinished run."""
    for run, saved in runs:
        changes = identity_differences(saved, settings)
        if all(change.key in interpolated for change in changes) and _awaits_resume(run):
            console.warn(
                f"This starts a new run, although {run} is unfinished and differs only in what is interpolated: "
                f"{console.some(map(str, changes))}. If this job was to continue it, give that a fixed value."
            )
            return


def _no_such_run(home: Path, runs: SavedRuns, settings: Settings) -> str:
    """Return the error for `resume=true` without a matching run. It lists the three nearest runs."""
    remedy = "To start one, use resume=auto."
    if not runs:
        other_names = sorted({run.path.parent.name for run in runs_under(home.parent)})
        hint = f" There are runs named: {console.some(other_names)}." if other_names else ""
        return f"There is no run to resume in {home}.{hint} {remedy}"
    changes_of = [(run, identity_differences(saved, settings)) for run, saved in runs]
    nearest = sorted(changes_of, key=lambda pair: (len(pair[1]), -_start_time(pair[0])))[:3]
    lines = [f"No run in {home} has this recipe. {remedy} The nearest, with what would change:"]
    lines += [f"  {run}: {console.some(map(str, changes), 6)}" for run, changes in nearest]
    run, changes = nearest[0]
    lines.append(_resume_or_fork(run, [change for change in changes if change.key != "run.sweep"], settings))
    return "\n".join(lines)


def _resume_or_fork(folder: RunFolder, changes: list[Difference], settings: Settings) -> str:
    """Return advice with two commands: one resumes the run unchanged, and one forks it with the changes."""
    overrides = []
    for change in changes:
        if change.key in GROUPS:
            overrides += _group_overrides(change.key, change.new, settings)
        elif change.key not in ("fork", "fork_step", "init_from", "init_skip"):
            overrides.append(_as_override(change))
    return (
        f"To continue it as it is: {folder.resume_command()}\n"
        f"To go on with the change, in a new run: {console.command('train', override('fork', str(folder)), *overrides)}"
    )


def _group_overrides(group: str, kind: Any, settings: Settings) -> list[str]:
    """Return the overrides that choose this kind for a config group, and set its options that are not the defaults."""
    options = flatten(settings[group], f"{group}.")
    defaults = flatten(with_defaults({group: {"_kind_": kind}})[group], f"{group}.")
    changes = [Difference(key, defaults.get(key, ABSENT), value) for key, value in options.items()]
    return [f"{group}={kind}", *(_as_override(change) for change in changes if change.old != change.new)]


def _as_override(change: Difference) -> str:
    """Spell the change in Hydra's grammar, where "+" adds a key and "~" removes one."""
    if change.new is ABSENT:
        return f"~{change.key}"
    return ("+" if change.old is ABSENT else "") + override(change.key, change.new)
