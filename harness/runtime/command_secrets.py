"""A command line is recorded without its secrets here, and gets them back from the environment for a rerun."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from harness.runtime import secrets
from harness.runtime.errors import InputError

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*|\w+(\.\w+)+")  # --api-key, or DB.PASSWORD as yacs takes it
_ASSIGNMENT = re.compile(r"([-+~]*[\w.-]+)=(.*)", re.DOTALL)
_INNER_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]+)(["']?\s*[:=]\s*["']?)((?<=")[^"]*|(?<=')[^']*|(?:Bearer )?[^\s,;"'{}\[\]]+)"""
)


def masked(argv: Sequence[str]) -> list[str]:
    """Return the arguments with a reference to an environment variable in the place of each secret."""
    arguments = []
    for index, (name, lead, value) in enumerate(_named(argv)):
        value = secrets.masked(value, name or f"argument {index}")
        arguments.append(lead + _INNER_ASSIGNMENT.sub(_without_inner_secret, value))
    return arguments


def _named(argv: Sequence[str]) -> list[tuple[str, str, str]]:
    """Split each argument into the name of its option, the text before its value, and the value."""
    named = []
    for before, argument in itertools.pairwise(["", *argv]):
        follows_option = _OPTION.fullmatch(before) and not argument.startswith("-")
        assignment = _ASSIGNMENT.fullmatch(argument)
        if assignment and not (follows_option and secrets.is_secret_name(before)):
            named.append((assignment[1], f"{assignment[1]}=", assignment[2]))
        else:
            named.append((before if follows_option else "", "", argument))
    return named


def _without_inner_secret(match: re.Match[str]) -> str:
    """Mask one pair inside an argument that is JSON, a dict in Hydra's grammar, or a connection string."""
    name, separator, value = match.groups()
    if value == "$" or not secrets.is_secret(name, value):  # the first is the start of a reference
        return match[0]
    return name + separator + secrets.masked(value, name)


def starred(argv: Sequence[str]) -> list[str]:
    """Return the arguments with `***` in the place of each secret."""
    return [
        argument if template == argument else secrets.REFERENCE.sub(secrets.STARS, template)
        for argument, template in zip(argv, masked(argv), strict=True)
    ]


def recorded(argv: Sequence[str]) -> dict[str, Any]:
    """Return a script's command as attempts.jsonl has it: the `words`, and by position those that had `secrets`."""
    templates = {str(index): template for index, template in enumerate(masked(argv)) if template != argv[index]}
    return {"words": starred(argv), "secrets": templates}


def to_run_again(script: Mapping[str, Any]) -> list[str]:
    """Return a recorded script's command with its secrets read from the environment. Refuse if one is not there."""
    argv = list(script["words"])
    templates = script["secrets"] if "secrets" in script else _templates_of_stars(argv)
    for index, (name, _, _) in enumerate(_named(argv)):
        if (template := templates.get(str(index))) is None:
            continue
        try:
            argv[index] = str(secrets.filled(template, name))
        except InputError:
            missing = next(variable for variable in secrets.variables_in(template) if variable not in os.environ)
            raise InputError(
                f"The value of {name or f'argument {index}'} was left out of the recorded command, as a secret. "
                f"To run the script again, put it in the environment variable {missing}."
            ) from None
    return argv


def _templates_of_stars(argv: Sequence[str]) -> dict[str, str]:
    """Name a variable for each `***` in a command that an earlier release recorded, which named none."""
    templates = {}
    for index, (name, lead, value) in enumerate(_named(argv)):
        if secrets.STARS in value:
            variable = secrets.variable_for(name or f"argument {index}")
            templates[str(index)] = lead + value.replace(secrets.STARS, secrets.reference(variable))
    return templates
