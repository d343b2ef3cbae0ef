"""This module reads a saved run's settings, as the base that a command's overrides apply to."""

import os
from collections.abc import Mapping
from typing import Any

from harness.config.settings import Settings, is_own_loop, with_defaults
from harness.config.validate import validate
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.remote.locate import locate, run_around
from harness.runtime.errors import InputError


def named_run(resume: Any) -> str | None:
    """Return the path or URL in `resume=RUN`, or None if `resume` is one of its keywords."""
    return None if str(resume).lower() in ("true", "false", "auto", "none", "") else str(resume)


def has_other_ranks() -> bool:
    """Return whether torchrun, or a launcher like it, has started this process as one of several."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1").strip() != "1"


def can_join_ranks() -> bool:
    """Return whether a launcher has given this process a group to join, be it a group of one."""
    return has_other_ranks() or os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def trainer_settings(folder: RunFolder) -> Settings:
    """Return a trainer run's checked settings. Without ranks to join, their strategy becomes `single`."""
    settings = with_defaults(recipe.settings_of(folder))
    if is_own_loop(settings):
        raise InputError(f"{folder} was made by a script's own loop, and only that script can run it.")
    validate(settings)
    if not can_join_ranks():
        settings["strategy"] = "single"
    return settings


def base_for(typed: Mapping[str, Any]) -> Settings | None:
    """Return the settings of the run that `resume=` or `fork=` names among the typed overrides, or None.

    A fork inherits neither its parent's folder and mirror, nor what the parent itself began from.
    """
    if name := named_run(typed.get("resume")):
        folder = locate(name)
        settings = trainer_settings(folder)
        settings["run"].update(dir=None, mirror=folder.url or settings["run"]["mirror"])
        return settings
    parent = run_around(str(typed["fork"])) if typed.get("fork") else None
    if parent and not is_own_loop(recipe.settings_of(parent)):
        settings = trainer_settings(parent)
        settings.update(fork_step=None, init_from=None, init_skip=[])
        settings["run"].update(dir=None, sweep=None, mirror=None)
        return settings
    return None
