"""Which folder a `train` command means."""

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
from harness.record.folder import RunFolder, open_run, runs_under
from harness.runtime import console
from harness.runtime.errors import InputError


def folder_for(config: Config, interpolated: Collection[str] = ()) -> RunFolder:
    """The run to continue, or a vacant folder for a new one."""
    settings, mode = settings_of(config), str(config.resume).lower()
    if named := named_run(config.resume):
        folder = open_run(named)
        if config.run.dir and Path(config.run.dir).expanduser().resolve() != folder.path.resolve():
            raise InputError(f"resume={named} and run.dir={config.run.dir} name different folders. Drop one.")
        return same_recipe(folder, settings)
    if config.run.dir:
        return _in_dir(RunFolder(Path(config.run.dir).expanduser()), mode, settings)

    home = Path(config.run.root).expanduser() / config.name
    runs = list(_runs_in(home))
    same = [run for run, saved in runs if not identity_differences(saved, settings)]
    if same and mode != "false":
        return max(same, key=_birth)
    if mode == "true" and config.run.sweep is None:
        raise InputError(_no_such_run(home, runs, settings))
    if unfinished := [run for run in same if not is_finished(run) and not run.in_use()]:
        how = max(unfinished, key=_birth).resume_command()
        console.warn(f"This starts a new run, and an unfinished one has the same recipe. To continue that: {how}")
    for run, saved in runs if mode == "auto" and interpolated and config.run.sweep is None else ():
        changed = identity_differences(saved, settings)
        if all(one.key in interpolated for one in changed) and not is_finished(run) and not run.in_use():
            console.warn(
                f"This starts a new run, although {run} is unfinished and differs only in what is interpolated: "
                f"{console.some(map(str, changed))}. If this job was to continue it, give that a fixed value."
            )
            break
    return new_folder(home, config.run.sweep)


def is_finished(folder: RunFolder) -> bool:
    return any(attempt.state == "finished" for attempt in folder.history()[-1:])


def _in_dir(folder: RunFolder, mode: str, settings: Settings) -> RunFolder:
    if folder.is_run():
        if mode == "false":
            raise InputError(f"{folder} holds a run already. Add resume=true to continue it, or change run.dir.")
        return same_recipe(folder, settings)
    if mode == "true":
        raise InputError(f"There is no run at {folder}. Correct run.dir, or start one there with resume=auto.")
    if not folder.is_vacant():
        raise InputError(f"{folder} holds other files. Give run.dir a new or empty folder.")
    return folder


def same_recipe(folder: RunFolder, settings: Settings) -> RunFolder:
    if is_own_loop(saved := recipe.settings_of(folder)):
        raise InputError(f"{folder} was made by a script's own loop, and only that script can continue it.")
    if changed := differences(saved, settings, schema.RECIPE):
        lines = [f"{one.key} is {show(one.old)} in this run, not {show(one.new)}." for one in changed]
        raise InputError("\n".join([*lines, _remedies(folder, changed, settings)]))
    return folder


def _remedies(folder: RunFolder, changed: list[Difference], settings: Settings) -> str:
    overrides = []
    for one in changed:
        if one.key in GROUPS:
            options = flatten(settings[one.key], f"{one.key}.")
            usual = flatten(with_defaults({one.key: {"_kind_": one.new}})[one.key], f"{one.key}.")
            overrides.append(f"{one.key}={one.new}")
            listed = [Difference(key, usual.get(key, ABSENT), value) for key, value in options.items()]
            overrides += [_spelled(option) for option in listed if option.old != option.new]
        elif one.key not in ("fork", "fork_step", "init_from", "init_skip"):
            overrides.append(_spelled(one))
    return (
        f"To continue it as it is: {folder.resume_command()}\n"
        f"To go on with the change, in a new run: {console.command('train', override('fork', str(folder)), *overrides)}"
    )


def _spelled(change: Difference) -> str:
    if change.new is ABSENT:
        return f"~{change.key}"
    return ("+" if change.old is ABSENT else "") + override(change.key, change.new)


def _runs_in(home: Path) -> Iterator[tuple[RunFolder, Settings]]:
    for run in runs_under(home):
        try:
            saved = recipe.settings_of(run)
        except InputError as problem:  # it might be the very run that is meant
            console.warn(f"Passing over {run}. {problem}")
            continue
        if not is_own_loop(saved):
            yield run, with_defaults(saved)


def identity_differences(saved: Settings, settings: Settings) -> list[Difference]:
    swept = saved["run"]["sweep"], settings["run"]["sweep"]
    found = differences(saved, settings, schema.RECIPE)
    if (swept[0] is None) != (swept[1] is None):
        return [*found, Difference("run.sweep", *swept)]
    # A key that only one of the two sweeps varied still has a value in the other.
    old, new = ({**flatten(one), **(one["run"]["sweep"] or {})} for one in (saved, settings))
    keys = [key for key in {**(swept[0] or {}), **(swept[1] or {})} if key in old and key in new]
    return found + [Difference(key, old[key], new[key]) for key in keys if old[key] != new[key]]


def _birth(run: RunFolder) -> float:
    if attempts := run.history():
        return datetime.datetime.fromisoformat(attempts[0].started).timestamp()
    return run.path.stat().st_mtime


def _no_such_run(home: Path, runs: list[tuple[RunFolder, Settings]], settings: Settings) -> str:
    start = "To start one, use resume=auto."
    if not runs:
        others = sorted({run.path.parent.name for run in runs_under(home.parent)})
        named = f" There are runs named: {console.some(others)}." if others else ""
        return f"There is no run to resume in {home}.{named} {start}"
    compared = [(run, identity_differences(saved, settings)) for run, saved in runs]
    nearest = sorted(compared, key=lambda pair: (len(pair[1]), -_birth(pair[0])))[:3]
    lines = [f"No run in {home} has this recipe. {start} The nearest, with what would change:"]
    lines += [f"  {run}: {console.some(map(str, changed), 6)}" for run, changed in nearest]
    changed = [one for one in nearest[0][1] if one.key != "run.sweep"]
    return "\n".join([*lines, _remedies(nearest[0][0], changed, settings)])


def new_folder(home: Path, swept: dict[str, Any] | None) -> RunFolder:
    if swept is None:
        return RunFolder(home / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    name = job_name(swept)
    folders = (RunFolder(home / (name if number == 1 else f"{name}_{number}")) for number in itertools.count(1))
    return next(folder for folder in folders if folder.is_vacant() and not folder.in_use())


def job_name(swept: dict[str, Any]) -> str:
    short = [key.rpartition(".")[2] for key in swept]
    labels = short if len(set(short)) == len(short) else list(swept)
    words = (f"{label}-{show(value).strip('[]')}" for label, value in zip(labels, swept.values(), strict=True))
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", "_".join(words))[:120].strip(".-") or "job"
