"""What a run trains. Its checkpoints have the last word on that, since config.yaml is a file that people edit."""

import json
from typing import Any

from harness.checkpoint.manifest import Manifest
from harness.config import schema, yaml_files
from harness.config.settings import Difference, Settings, class_of, differences, is_own_loop, with_defaults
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


def require_same(folder: RunFolder, checkpoint: Manifest | None, settings: Settings) -> None:
    if changed := changes(checkpoint, settings):
        raise InputError(
            f"The checkpoint in {folder} has another recipe: {'; '.join(map(str, changed))}. "
            "Put that back, or start a new run."
        )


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
