"""This module imports and builds the user's own classes and functions, which a config names by `_target_`."""

import inspect
import logging
import os
import sys
import urllib.parse
from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from harness.config.settings import DATA_ROOT
from harness.config.validate import replace_text
from harness.runtime import secrets, user_code
from harness.runtime.errors import InputError

logging.getLogger("hydra.utils").addHandler(logging.NullHandler())  # or it would print what it goes on to raise


def locate(key: str, name: str) -> Any:
    """Import and return the object with the dotted `name`. `key` is the setting to blame if there is none."""
    if os.getcwd() not in sys.path and "" not in sys.path:  # as under `python -m`, but not the script
        sys.path.append(os.getcwd())
    try:
        target = get_object(str(name))
    except (ImportError, ValueError) as problem:
        cause = problem.__cause__ or problem
        absent = isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}.")
        if cause is not problem and not absent and not _is_missing_attribute(cause, name):
            raise cause from None  # the module is there, and has a fault of its own
        raise InputError(
            f"Cannot import {key}={name}: {cause}. "
            "Give module.Name, of a module that is installed or in the working directory."
        ) from None
    user_code.imported()  # read the files now: they may be edited while the data loads
    return target


def _is_missing_attribute(cause: BaseException, name: str) -> bool:
    """Return whether an import failed only because a part of the dotted name does not exist."""
    return isinstance(cause, AttributeError) and cause.name in name.split(".")


def build(key: str, node: Mapping[str, Any], root: str, *arguments: Any) -> Any:
    """Call the `_target_` of `node` with `arguments` and the node's other keys, and return the result.

    `root` takes the place of `${data.root}`. An exception from the user's code comes through unwrapped.
    """
    _check(key, node, len(arguments))
    settings = replace_text(dict(node), DATA_ROOT, os.path.expanduser(root))
    try:
        return instantiate(_literal(settings, key), *arguments, _convert_="all")
    except InstantiationException as problem:
        error = problem.__cause__ or InputError(f"Cannot build {key}: {problem}")
    raise error


def function(key: str, setting: str | Mapping[str, Any] | None, root: str) -> Any:
    """Return the callable that a setting names: by a dotted name, or by a `_target_` with its arguments.

    A class is built. A function whose first parameter is left open gets the other arguments bound.
    """
    if not isinstance(setting, Mapping):
        return locate(key, setting) if setting else None
    if "_target_" not in setting:
        raise InputError(f"{key} has arguments, and names nothing. Add +{key}._target_=module.name.")
    target = locate(f"{key}._target_", setting["_target_"])
    first = next(iter(inspect.signature(target).parameters.values()), None) if inspect.isfunction(target) else None
    takes_samples = first is not None and first.default is first.empty and first.name not in setting
    return build(key, {"_partial_": takes_samples, **setting}, root)


def _check(key: str, node: Any, arguments: int = 0) -> None:
    """Refuse a `_target_` that is missing or does not take its arguments, by its key, before anything is built."""
    if isinstance(node, Mapping) and "_target_" in node:
        target = locate(f"{key}._target_", node["_target_"])
        if not callable(target):
            raise InputError(f"{key}._target_={node['_target_']} cannot be called. Name a class or a function.")
        named = dict.fromkeys(node.keys() - {"_target_", "_convert_", "_recursive_", "_partial_", "_args_"})
        try:
            if not node.get("_partial_"):
                inspect.signature(target).bind(*range(arguments + len(node.get("_args_", ()))), **named)
        except TypeError as problem:
            raise InputError(
                f"Cannot build {key} with {node['_target_']}: {problem}. "
                f"Add an argument with +{key}.NAME=VALUE, and drop one with ~{key}.NAME."
            ) from None
        except ValueError:  # a built-in without a signature
            pass
    if isinstance(node, list) or (isinstance(node, Mapping) and node.get("_recursive_", True)):
        children = enumerate(node) if isinstance(node, list) else node.items()
        for name, item in children:
            _check(f"{key}.{name}", item)


def _literal(value: Any, key: str) -> Any:
    """Return resolved settings in a form that `instantiate` passes on unchanged, with their secrets read."""
    if isinstance(value, dict):
        return {name: _literal(item, f"{key}.{name}") for name, item in value.items() if name != "_convert_"}
    if isinstance(value, list):
        return [_literal(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, str):
        value = secrets.filled(value, key)
    if isinstance(value, str) and "${" in value:  # `instantiate` would take it for an interpolation
        return {"_target_": "urllib.parse.unquote", "string": urllib.parse.quote(value)}
    return value
