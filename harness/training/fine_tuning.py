"""This module picks parameters by name, to freeze them or to give them optimizer settings of their own."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from harness.runtime import console
from harness.runtime.errors import InputError


def matches(name: str, pattern: str) -> bool:
    """Return whether a pattern names this parameter, or a module that it is in."""
    return fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*")


def matching(setting: str, patterns: Iterable[str], names: Iterable[str]) -> set[str]:
    """Return the names that match any pattern. A pattern that matches none is an error, which names `setting`.

    A pattern names a parameter, or a module and everything in it, and may have wildcards.
    """
    names = list(names)
    all_matched = set()
    for pattern in patterns:
        matched = {name for name in names if matches(name, pattern)}
        if not matched:
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise InputError(f"{setting} names {pattern}, which is no layer. There are: {console.some(layers, 30)}.")
        all_matched |= matched
    return all_matched


def freeze(model: nn.Module, frozen: list[str], train_only: list[str]) -> None:
    """Freeze everything outside `train_only`, if that is given, and then whatever `frozen` matches."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if train_only:
        model.requires_grad_(False)
    for name in matching("trainer.train_only", train_only, parameters):
        parameters[name].requires_grad_(True)
    for name in matching("trainer.freeze", frozen, parameters):
        parameters[name].requires_grad_(False)


def groups(module: nn.Module, settings: Mapping[str, Any], known: Iterable[str]) -> list[dict[str, Any]]:
    """Return the parameter groups that `optimizer.groups` describes. `known` lists the settings that one may have.

    Parameters that no group matches form a group that comes first. One that several match goes to the first of those.
    """
    ungrouped = dict(module.named_parameters())
    names = list(ungrouped)
    parameter_groups: list[dict[str, Any]] = []
    for group_name, group in settings.items():
        if not group:
            continue
        key = f"optimizer.groups.{group_name}"
        overrides = _overrides(key, group, known)
        patterns = group["match"] if isinstance(group["match"], list) else [group["match"]]
        matched = matching(f"{key}.match", map(str, patterns), names)
        members = [ungrouped.pop(name) for name in names if name in matched and name in ungrouped]
        if not members:
            raise InputError(f"All that {key} matches is in an earlier group. Put it first, or drop it.")
        parameter_groups.append({"params": members, "name": group_name, **overrides})
    if ungrouped:
        parameter_groups.insert(0, {"params": list(ungrouped.values())})
    return parameter_groups


def _overrides(key: str, group: Any, known: Iterable[str]) -> dict[str, Any]:
    """Validate the group at that config key, and return the optimizer settings that it overrides."""
    if not isinstance(group, dict) or not group.get("match"):
        raise InputError(f"{key} needs the layers that it is for. Add '{key}.match=[LAYER]'.")
    overrides = {setting: value for setting, value in group.items() if setting != "match"}
    if unknown := overrides.keys() - set(known):
        raise InputError(f"{key}.{unknown.pop()} is not a setting of this optimizer. There are: {', '.join(known)}.")
    lr = overrides.get("lr", 0)
    if not isinstance(lr, int | float) or lr < 0:
        raise InputError(f"{key}.lr must be a number from 0, not {lr}.")
    return overrides
