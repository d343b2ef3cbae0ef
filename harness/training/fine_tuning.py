"""Choosing parameters by name: to freeze them, or to give them settings of their own."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from harness.runtime import console
from harness.runtime.errors import InputError


def matching(setting: str, patterns: Iterable[str], names: Iterable[str]) -> set[str]:
    """A pattern names a parameter, or a module and all in it. It may have wildcards."""
    found, names = set(), list(names)
    for pattern in patterns:
        if not (matched := {name for name in names if fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*")}):
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise InputError(f"{setting} names {pattern}, which is no layer. There are: {console.some(layers, 30)}.")
        found |= matched
    return found


def freeze(model: nn.Module, frozen: list[str], train_only: list[str]) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))
    if train_only:
        model.requires_grad_(False)
    for setting, patterns, trains in (("trainer.train_only", train_only, True), ("trainer.freeze", frozen, False)):
        for name in matching(setting, patterns, named):
            named[name].requires_grad_(trains)


def groups(module: nn.Module, settings: Mapping[str, Any], known: Iterable[str]) -> list[dict[str, Any]]:
    """The parameters that no group matches come first. One that several match goes to the first of those."""
    left, made = dict(module.named_parameters()), []
    names = list(left)
    for name, group in ((name, group) for name, group in settings.items() if group):
        key = f"optimizer.groups.{name}"
        if not isinstance(group, dict) or not group.get("match"):
            raise InputError(f"{key} needs the layers that it is for. Add '{key}.match=[LAYER]'.")
        own = {setting: value for setting, value in group.items() if setting != "match"}
        if odd := own.keys() - set(known):
            raise InputError(f"{key}.{odd.pop()} is not a setting of this optimizer. There are: {', '.join(known)}.")
        if not isinstance(own.get("lr", 0), int | float) or own.get("lr", 0) < 0:
            raise InputError(f"{key}.lr must be a number from 0, not {own['lr']}.")
        patterns = [group["match"]] if not isinstance(group["match"], list) else group["match"]
        matched = matching(f"{key}.match", map(str, patterns), names)
        if not (taken := [left.pop(one) for one in names if one in matched and one in left]):
            raise InputError(f"All that {key} matches is in an earlier group. Put it first, or drop it.")
        made.append({"params": taken, "name": name, **own})
    return [{"params": list(left.values())}] * bool(left) + made
