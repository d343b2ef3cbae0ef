"""The user's own code, named by `_target_`."""

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from hydra._internal.utils import _locate

from harness.config.settings import DATA_ROOT
from harness.config.validate import replace_text
from harness.runtime.errors import InputError


def locate(key: str, name: str) -> Any:
    if os.getcwd() not in sys.path and "" not in sys.path:  # as under `python -m`, but not the script
        sys.path.append(os.getcwd())
    try:
        return _locate(str(name))
    except (ImportError, ValueError) as problem:
        cause = problem.__cause__ or problem
        absent = isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}.")
        if cause is not problem and not absent and not _is_attribute(cause, name):
            raise cause from None  # the module is there, and has a fault of its own
        raise InputError(
            f"Cannot import {key}={name}: {cause}. "
            "Give module.Name, of a module that is installed or in the working directory."
        ) from None


def _is_attribute(cause: BaseException, name: str) -> bool:
    return isinstance(cause, AttributeError) and cause.name in name.split(".")


def build(key: str, node: Mapping[str, Any], root: str, *arguments: Any) -> Any:
    """Call the node's `_target_` with its other keys. Nodes inside it that have one are built first."""

    def value(path: str, item: Any) -> Any:
        if isinstance(item, dict):
            if "_target_" in item:
                return build(path, item, root)
            return {name: value(f"{path}.{name}", one) for name, one in item.items()}
        if isinstance(item, list):
            return [value(f"{path}.{index}", one) for index, one in enumerate(item)]
        return replace_text(item, DATA_ROOT, os.path.expanduser(root))

    target = locate(f"{key}._target_", node["_target_"])
    if not callable(target):
        raise InputError(f"{key}._target_={node['_target_']} cannot be called. Name a class or a function.")
    given = {name: item for name, item in node.items() if name not in ("_target_", "_convert_", "_recursive_")}
    nested = node.get("_recursive_", True)
    options = {name: value(f"{key}.{name}", item) if nested else item for name, item in given.items()}
    arguments = (*arguments, *options.pop("_args_", ()))
    if options.pop("_partial_", False):
        return functools.partial(target, *arguments, **options)
    try:
        inspect.signature(target).bind(*arguments, **options)
    except TypeError as problem:
        raise InputError(
            f"Cannot build {key} with {node['_target_']}: {problem}. "
            f"Add an argument with +{key}.NAME=VALUE, and drop one with ~{key}.NAME."
        ) from None
    except ValueError:  # a built-in without a signature
        pass
    return target(*arguments, **options)
