"""A recipe is the settings that decide what a run trains. This module extracts recipes and compares them.

People edit config.yaml, so where it differs from the recipe in a checkpoint, the checkpoint is right.
"""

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
    """Return the settings that make up the recipe and the run's length, as a manifest stores them."""
    kept = (schema.RECIPE, schema.LENGTH)
    sections = {key: _section(key, value, *kept) for key, value in settings.items() if class_of(key) in kept}
    return json.loads(json.dumps(sections, default=str))


def _section(name: str, value: Any, *classes: str) -> Any:
    """Return a top-level section with only the keys that are of the given classes."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if class_of(f"{name}.{key}") in classes}


def changes(checkpoint: Manifest | None, settings: Settings) -> list[Difference]:
    """Return how `settings` differ from the recipe in a checkpoint. An old checkpoint has none to differ from."""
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


def settings_of(folder: RunFolder) -> Settings:
    """Return a run's settings from config.yaml, corrected by the recipe in its newest manifest.

    If config.yaml cannot be read, that recipe stands in for it.
    """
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
    if is_own_loop(settings) != is_own_loop(recipe):
        settings = {key: value for key, value in settings.items() if key != "recipe"}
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
    """Say why config.yaml cannot be read or does not go with a checkpoint, or return None if all is well."""
    try:
        changed = changes(checkpoint, folder.settings())
    except InputError as problem:
        return str(problem).splitlines()[0].removesuffix(".")
    if not changed:
        return None
    return f"{folder.config} is not what the checkpoints were trained with: {'; '.join(map(str, changed[:6]))}"
