"""Secrets are taken out of typed overrides here, before Hydra composes anything."""

import json
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from harness.config.groups import GROUPS
from harness.config.settings import is_built_in
from harness.runtime import secrets


def out_of_override(line: str) -> str:
    """Move an override's secrets into the environment, and return it with references in their place.

    This comes before Hydra sees the line, since a sweep writes its overrides into files and folder names.
    """
    try:
        parsed = OverridesParser.create().parse_overrides([line])[0]
    except HydraException:
        return line  # composing reports it
    key = parsed.key_or_group
    if parsed.is_delete() or not key.startswith((*(f"{group}." for group in GROUPS), "eval.metrics", "hydra.")):
        return line
    choices: dict[str, Any]
    if parsed.is_choice_sweep():
        choices = {f"choice_{number}.{key}": choice for number, choice in enumerate(parsed.sweep_iterator(), 1)}
    elif parsed.is_sweep_override():
        return line
    else:
        choices = {key: parsed.value()}
    given = [_unquoted(choice) for choice in choices.values()]
    if is_built_in(key) and key != "data.url" and not any(isinstance(value, dict) for value in given):
        return line
    hidden = [secrets.moved_to_environment(value, name) for name, value in zip(choices, given, strict=True)]
    if hidden == given and not secrets.variables_in(line):
        return line
    # `resume=RUN +model.token=...` gives a key that the run has already, which a single + would refuse.
    prefix = "++" if line.startswith("+") else ""
    return f"{prefix}{key}={','.join(map(_spelled, hidden))}"


def _unquoted(value: Any) -> Any:
    """Return a value of Hydra's parser as plain data."""
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return value.text if isinstance(value, QuotedString) else value


def _spelled(value: Any) -> str:
    """Return plain data in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return repr(value) if isinstance(value, float) else json.dumps(value)
