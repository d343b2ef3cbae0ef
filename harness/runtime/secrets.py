"""Secrets, such as tokens and passwords, are recognised here and kept out of everything that is written down.

What is written in a secret's place is a reference to an environment variable, such as `${oc.env:HF_TOKEN}`. A secret
that did not come from a variable gets one that is named after its setting, such as `HARNESS_SECRET_MODEL_API_KEY`.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any

from harness.runtime.errors import InputError

PREFIX = "HARNESS_SECRET_"
STARS = "***"

_SERVICES = "api|access|auth|oauth|bearer|refresh|session|sas|hf|hub|huggingface|github|gitlab|wandb|openai|kaggle"
_CREDENTIAL_NAME = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|authorization"
    rf"|({_SERVICES}|account|private|secret|license|subscription)[-_]?keys?([-_]?id)?|({_SERVICES})[-_]?token)$",
    re.IGNORECASE,
)
_VOCABULARY_NAME = re.compile(
    r"(pad(ding)?|[bes]o[st]|unk(nown)?|sep|cls|class|mask|blank|special|max|min|per|first|last|next|start|stop|end"
    r"|(?<![a-z])no)[-_]?token$",
    re.IGNORECASE,
)
_VOCABULARY_ENTRY = re.compile(r"-?\d{1,6}|<.*>|\[.*\]|\W+|.", re.DOTALL)
# A setting such as `pool_token: cls` is a model's, unless it is named after a service.
_QUALIFIED_TOKEN = re.compile(r"[a-z0-9][-_]token$")
_SHORT_WORD = re.compile(r"[A-Za-z]{1,8}")
_NO_VALUE = ("", "true", "false", "null", "none", "???")

_URL_USER = re.compile(r"(?:(?<=http://)|(?<=https://))[^\s/]+(?=@)|(?<=://)[^\s/:]*:[^\s/]*(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]+)")
_SIGNED_PARAMETER = re.compile(r"(^|&)([\w-]*(sig|signature|token|secret|password|credential)|(api.?)?key)=[^&]", re.I)

_DEFAULT = r"[^{}]*"
for _ in range(4):  # a default may be a further reference
    _DEFAULT = rf"(?:[^{{}}]|\{{{_DEFAULT}\}})*"
REFERENCE = re.compile(
    rf"(?P<decode>\$\{{oc\.decode:)?\$\{{oc\.env:(?P<variable>\w+)(?:,(?P<default>{_DEFAULT}))?\}}(?(decode)\}})"
)

_seen: set[str] = set()  # the secrets that this process has met, which no message may quote

Keep = Callable[[str, str], object]  # is told a secret's variable and its value


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Return whether an option, a key or a variable is named like a secret. `hf_token` is, and `pad_token` is not."""
    if name.startswith(PREFIX) or _CREDENTIAL_NAME.search(name):
        return True
    return name.lower().endswith("token") and not _VOCABULARY_NAME.search(name)


def is_secret(name: str, value: Any) -> bool:
    """Return whether `value`, given under `name`, is a secret. Switches, key files and a tokenizer's tokens are not."""
    if type(value) not in (str, int) or not is_secret_name(name):
        return False
    text = str(value).strip("'\"")
    if text.lower() in _NO_VALUE or os.path.isfile(text):
        return False
    if name.startswith(PREFIX) or _CREDENTIAL_NAME.search(name):
        return True
    is_models_word = _QUALIFIED_TOKEN.search(name) and _SHORT_WORD.fullmatch(text)
    return not (is_models_word or _VOCABULARY_ENTRY.fullmatch(text))


def variable_for(key: str) -> str:
    """Return the name of the environment variable that stands for the secret under a key or an option."""
    return PREFIX + re.sub(r"[^A-Z0-9]+", "_", key.upper()).strip("_")


def reference(variable: str, *default: Any) -> str:
    """Return the text that stands for an environment variable, with its default if one is given."""
    spelled = [value if REFERENCE.fullmatch(str(value)) else json.dumps(value) for value in default]
    return "${oc.env:" + ",".join([variable, *spelled]) + "}"


def masked(value: Any, key: str = "", keep: Keep | None = None) -> Any:
    """Return a copy of plain data, such as a script's recipe, with a reference in the place of each secret.

    `key` is the dotted name of `value` itself. `keep` is called for each secret that is taken out.
    """
    return _masked(value, key, key, keep)


def moved_to_environment(value: Any, key: str) -> Any:
    """Return `masked(value, key)`, and set the variables that it refers to for this process and its children."""
    return masked(value, key, os.environ.__setitem__)


def _masked(value: Any, key: str, name: str, keep: Keep | None) -> Any:
    """Do the work of `masked`. `name` decides whether the value is a secret, and `key` names its variable."""
    if isinstance(value, dict):
        holds_credentials = bool(_CREDENTIAL_NAME.search(name))
        copy = {}
        for child, item in value.items():
            child_name = name if holds_credentials else str(child)
            copy[child] = item if child == "_target_" else _masked(item, f"{key}.{child}", child_name, keep)
        return copy
    if isinstance(value, list):
        items = []
        for index, (before, item) in enumerate(itertools.pairwise([None, *value])):
            follows_option = isinstance(before, str) and before.startswith("--") and not str(item).startswith("-")
            items.append(_masked(item, f"{key}.{index}", str(before) if follows_option else name, keep))
        return items
    if is_secret(name, value) and "${" not in str(value):
        whole = _take_out(str(value), variable_for(key), keep)
        return whole if isinstance(value, str) else "${oc.decode:" + whole + "}"
    return _masked_text(value, key, name, keep) if isinstance(value, str) else value


def _take_out(secret: str, variable: str, keep: Keep | None) -> str:
    """Return the reference for a secret. A variable that holds it already is preferred, since a resume may have it."""
    _seen.add(secret)
    for name, value in _in_environment().items():
        if value == secret and not name.startswith(PREFIX):
            return reference(name)
    if keep:
        keep(variable, secret)
    return reference(variable)


def _in_environment() -> dict[str, str]:
    """Return the environment's secrets, but for those so plain that they might occur in other text by chance."""
    named = {name: os.environ[name] for name in os.environ if is_secret_name(name)}
    return {
        name: value
        for name, value in named.items()
        if len(value) >= (16 if value.isalpha() else 8) and is_secret(name, value)
    }


def _masked_text(text: str, key: str, name: str, keep: Keep | None) -> str:
    """Replace the secrets inside a text: a URL's credentials, a variable's value, and a reference's default."""
    numbers = itertools.count(1)

    def take_out(secret: str) -> str:
        number = next(numbers)
        return _take_out(secret, variable_for(key if number == 1 else f"{key}.{number}"), keep)

    def without_default(match: re.Match[str]) -> str:
        default = (match["default"] or "").strip()
        if "${" in default or not (is_secret(match["variable"], default) or is_secret(name, default)):
            return match[0]
        return match[0].replace(f",{match['default']}}}", "," + take_out(default.strip("'\"")) + "}", 1)

    def without_query(match: re.Match[str]) -> str:
        # A signed URL's dates change with its signature, so the whole query is the secret.
        return match[1] + take_out(match[2]) if _SIGNED_PARAMETER.search(match[2]) else match[0]

    def without_variables(part: str) -> str:
        for variable, secret in _in_environment().items():
            if not variable.startswith(PREFIX):
                part = part.replace(secret, reference(variable))
        return part

    text = REFERENCE.sub(without_default, text)
    text = _between_references(text, lambda part: _URL_QUERY.sub(without_query, part))
    text = _between_references(text, lambda part: _URL_USER.sub(lambda match: take_out(match[0]), part))
    return _between_references(text, without_variables)


def _between_references(text: str, change: Callable[[str], str]) -> str:
    """Apply `change` to each part of a text that is neither a reference nor holds another interpolation."""
    parts = REFERENCE.sub("\0", text).split("\0") if "\0" not in text else [text]
    references = [match[0] for match in REFERENCE.finditer(text)] if len(parts) > 1 else []
    changed = [part if "${" in part else change(part) for part in parts]
    return "".join(part + after for part, after in zip(changed, [*references, ""], strict=True))


def variables_in(text: str) -> list[str]:
    """Return the secret variables that a text refers to."""
    return [match["variable"] for match in REFERENCE.finditer(text) if is_secret_name(match["variable"])]


def filled(text: str, key: str) -> Any:
    """Return the value of the setting `key`, with its secrets read from the environment. Refuse if one is not there."""

    def read(match: re.Match[str]) -> Any:
        tried = []
        link: re.Match[str] | None = match
        while link:
            if (secret := os.environ.get(link["variable"])) is not None:
                _seen.add(secret)
                return int(secret) if match["decode"] and secret.isdecimal() else secret
            tried.append(link["variable"])
            default = link["default"]
            link = REFERENCE.fullmatch(default or "")
            if default is not None and link is None:
                return _parsed_default(default)
        variable = next((name for name in tried if not name.startswith(PREFIX)), tried[0])
        raise InputError(
            f"The config needs the environment variable {variable}, which no run keeps. "
            f"Set it, or give the secret again as {key}=..."
        )

    if not variables_in(text):
        return text
    if whole := REFERENCE.fullmatch(text):
        return read(whole)
    return REFERENCE.sub(lambda match: str(read(match)) if variables_in(match[0]) else match[0], text)


def _parsed_default(default: str) -> str | None:
    """Return a reference's default as OmegaConf would give it: as text, unless it is null."""
    try:
        value = json.loads(default)
    except ValueError:
        return default
    return None if value is None else str(value)


def differ_only_in_secrets(old: Any, new: Any) -> bool:
    """Return whether two masked values are equal but for their secrets.

    A reference also matches plain text, because earlier releases wrote the secret itself.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(differ_only_in_secrets(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(differ_only_in_secrets, old, new))
    return old == new or _could_stand_for(old, new) or _could_stand_for(new, old)


def _could_stand_for(template: Any, value: Any) -> bool:
    """Return whether some secrets, put in the place of the references in `template`, would give `value`."""
    if not isinstance(template, str) or not variables_in(template):
        return False
    if value is None or value == "":  # only an optional secret may be left out
        whole = REFERENCE.fullmatch(template)
        return bool(whole and whole["default"] is not None)
    pattern = ".*".join(map(re.escape, REFERENCE.sub("\0", template).split("\0")))
    return isinstance(value, str | int) and bool(re.fullmatch(pattern, str(value), re.DOTALL))


def starred(text: str) -> str:
    """Return a message with `***` in the place of each secret that this process knows."""
    known = {*_in_environment().values(), *(secret for secret in _seen.copy() if len(secret) >= 6)}
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, STARS)
    return text
