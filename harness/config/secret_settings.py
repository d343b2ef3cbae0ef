"""A config holds only references to secrets, however they were given. They are read when the user's code is built."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from harness.config.settings import Settings, flatten, is_built_in
from harness.runtime import secrets
from harness.runtime.errors import InputError


def _targets(node: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each outermost mapping that names the user's code by `_target_`, with its dotted key."""
    if isinstance(node, dict) and "_target_" in node:
        yield key, node
    elif isinstance(node, dict):
        for name, child in node.items():
            yield from _targets(child, f"{key}.{name}" if key else name)


def out_of_composed(composed: DictConfig) -> None:
    """Move the secrets that config files or a saved run spell out into the environment, and leave references."""
    raw: Any = OmegaConf.to_container(composed)
    # A sweep writes Hydra's own settings into multirun.yaml too.
    for key, node in [*_targets(raw), ("hydra.job.env_set", raw["hydra"]["job"]["env_set"])]:
        hidden = secrets.moved_to_environment(node, key)
        for name in node:
            if repr(hidden[name]) != repr(node[name]):
                OmegaConf.select(composed, key)[name] = hidden[name]


@contextlib.contextmanager
def left_unread(raw: Settings) -> Iterator[None]:
    """Make `${oc.env:...}` resolve to its own text if the variable is a secret.

    A variable is one if it is named so, or if `raw`, the unresolved config, gives it to a key that is named so.
    """
    key_of_variable = {
        match["variable"]: key
        for key, value in flatten(raw).items()
        if secrets.is_secret_name(key)
        for match in secrets.REFERENCE.finditer(str(value))
    }

    def env(variable: str, *default: Any) -> Any:
        name = variable if secrets.is_secret_name(variable) else key_of_variable.get(variable, variable)
        value = os.environ.get(variable)
        if not (secrets.is_secret(name, value) if value else secrets.is_secret_name(name)):
            return oc.env(variable, *default)
        unread = secrets.reference(variable, *default)
        # Only references to variables that are named like secrets are read later, so any other goes inside one.
        return unread if name == variable else secrets.reference(secrets.variable_for(name), unread)

    def decode(text: Any, _parent_: Any, _node_: Any) -> Any:
        if isinstance(text, str) and secrets.variables_in(text):
            return "${oc.decode:" + text + "}"
        return oc.decode(text, _parent_, _node_)

    _set_resolvers(env, decode)
    try:
        yield
    finally:
        _set_resolvers(oc.env, oc.decode)


def _set_resolvers(env: Callable[..., Any], decode: Callable[..., Any]) -> None:
    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    OmegaConf.register_new_resolver("oc.decode", decode, replace=True)


def out_of_resolved(settings: Settings) -> None:
    """Take out the secrets that only resolving has shown, and refuse one in a setting that has to be written down."""
    targets = dict(_targets(settings))
    for key, node in targets.items():
        node.update(secrets.moved_to_environment(node, key))
    inside_targets = tuple(f"{key}." for key in targets)
    for key, value in flatten(settings).items():
        variables = secrets.variables_in(str(value))
        if not variables or key.startswith((*inside_targets, "run.sweep.")):
            continue
        if key == "data.url":  # `settings_of` takes the secret out again
            settings["data"]["url"] = secrets.filled(value, key)
        elif is_built_in(key):
            raise InputError(
                f"{key} would put the secret {variables[0]} into the run's files. Only data.url and the arguments of "
                "your own code can take one. If it is no secret, give the variable another name."
            )


def out_of_file(content: bytes) -> bytes:
    """Return a YAML file with a reference in the place of each secret, and otherwise byte for byte."""
    try:
        text = content.decode()
        edits = {(node.start_mark.index, node.end_mark.index): hidden for node, hidden in _secret_scalars(text)}
    except (ValueError, yaml.YAMLError):
        return content  # Hydra could not have composed it
    for (start, end), hidden in sorted(edits.items(), reverse=True):
        line_break = "\n" if text[start:end].endswith("\n") else ""  # a block scalar includes its own
        text = text[:start] + json.dumps(hidden) + line_break + text[end:]
    return text.encode()


def _secret_scalars(text: str) -> Iterator[tuple[yaml.Node, str]]:
    """Yield each scalar of a YAML text that holds a secret, with its masked value."""

    def plain(node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {str(key.value): plain(child) for key, child in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [plain(child) for child in node.value]
        return node and node.value

    def changed(node: Any, hidden: Any) -> Iterator[tuple[yaml.Node, str]]:
        if isinstance(node, yaml.MappingNode):
            for key, child in {str(key.value): child for key, child in node.value}.items():
                yield from changed(child, hidden[key])
        elif isinstance(node, yaml.SequenceNode):
            for child, item in zip(node.value, hidden, strict=True):
                yield from changed(child, item)
        elif node and node.value != hidden:
            yield node, hidden

    root = yaml.compose(text, yaml.SafeLoader)
    yield from changed(root, secrets.masked(plain(root)))
