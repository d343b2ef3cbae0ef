"""What a run trains. Its checkpoints have the last word on that, since config.yaml is a file that people edit."""

import json
from collections.abc import Callable
from typing import Any

from harness.checkpoint.manifest import Manifest
from harness.config import schema, yaml_files
from harness.config.settings import (
    Difference,
    Settings,
    class_of,
    compare_flat,
    differences,
    flatten,
    is_own_loop,
    show,
    with_defaults,
)
from harness.record.folder import RunFolder
from harness.runtime.errors import InputError


def of(settings: Settings) -> Settings:
    """The settings of the recipe and of the length, as they read back from a manifest."""
    kept = (schema.RECIPE, schema.LENGTH)
    sections = {key: _section(key, value, *kept) for key, value in settings.items() if class_of(key) in kept}
    return json.loads(json.dumps(sections, default=str))


def _section(name: str, value: Any, *classes: str) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if class_of(f"{name}.{key}") in classes}


def changes(checkpoint: Manifest | None, settings: Settings) -> list[Difference]:
    if not (checkpoint and checkpoint.notes.recipe):
        return []
    return differences(checkpoint.notes.recipe, of(with_defaults(settings)), schema.RECIPE)


def check(
    folder: RunFolder,
    settings: Settings,
    *,
    checkpoint: Manifest | None = None,
    remedies: Callable[[list[Difference]], str] | None = None,
) -> None:
    """Raise `InputError` unless `settings` have the recipe of the run in `folder`.

    With `checkpoint`, they are compared with that checkpoint's recipe. `remedies` words the advice for the trainer's
    differences.
    """
    if checkpoint:
        if changed := changes(checkpoint, settings):
            raise InputError(
                f"The checkpoint in {folder} has another recipe: {'; '.join(map(str, changed))}. "
                "Put that back, or start a new run."
            )
        return

    saved = settings_of(folder)
    if is_own_loop(saved) and not is_own_loop(settings):
        raise InputError(f"{folder} was made by a script's own loop, and only that script can continue it.")
    if is_own_loop(settings) and not is_own_loop(saved):
        raise InputError(f"{folder} is the trainer's. Continue it with: {folder.resume_command()}")
    changed = _changes_to_script(saved, settings) if is_own_loop(saved) else differences(saved, settings, schema.RECIPE)
    if not changed:
        return
    if is_own_loop(settings):
        listed = "; ".join(map(str, changed))
        raise InputError(
            f"The recipe of {folder} has changed: {listed}. Put it back, or give the new run a folder of its own."
        )
    lines = [f"{change.key} is {show(change.old)} in this run, not {show(change.new)}." for change in changed]
    advice = remedies(changed) if remedies else f"To continue it as it is: {folder.resume_command()}"
    raise InputError("\n".join([*lines, advice]))


def _changes_to_script(old: Settings, new: Settings) -> list[Difference]:
    """Return how a script's seed and recipe differ, under the names that the script gave them."""
    old_values, new_values = ({"seed": side.get("seed"), **flatten(side["recipe"] or {})} for side in (old, new))
    return compare_flat(old_values, new_values)


def require_same(folder: RunFolder, checkpoint: Manifest | None, settings: Settings) -> None:
    """Call `check` against a checkpoint, if there is one."""
    if checkpoint:
        check(folder, settings, checkpoint=checkpoint)


def settings_of(folder: RunFolder) -> Settings:
    """config.yaml, with the checkpoint's recipe where the two differ, or in its place if it cannot be read."""
    checkpoint = folder.newest_manifest()
    recipe = checkpoint.notes.recipe if checkpoint else {}
    try:
        settings = folder.settings()
    except InputError as problem:
        if not recipe or isinstance(problem, yaml_files.OverLimit):
            raise
        settings = {}
    if not recipe or (recipe.keys() <= settings.keys() and not changes(checkpoint, settings)):
        return settings
    if is_own_loop(recipe):
        return {**settings, **recipe}
    merged = {key: value for key, value in settings.items() if class_of(key) != schema.RECIPE}
    for name, value in recipe.items():
        edited = settings.get(name)
        if isinstance(value, dict) and isinstance(edited, dict) and edited.get("_kind_") == value.get("_kind_"):
            value = value | _section(name, edited, schema.LENGTH, schema.NUMERICS, schema.OPERATIONS)
        merged[name] = value
    return {"name": folder.path.absolute().parent.name, **merged}


def fault_in_config(folder: RunFolder, checkpoint: Manifest | None) -> str | None:
    try:
        changed = changes(checkpoint, folder.settings())
    except InputError as problem:
        return str(problem).splitlines()[0].removesuffix(".")
    if not changed:
        return None
    return f"{folder.config} is not what the checkpoints were trained with: {'; '.join(map(str, changed[:6]))}"
