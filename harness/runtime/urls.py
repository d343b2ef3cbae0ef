"""URLs where a path may stand, and keeping credentials out of what is written down."""

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

from harness.runtime.errors import InputError

STORES = ("s3", "gs", "az", "file")

_SECRET = r"(?:secret|passw(?:or)?d|credentials?|token|(?:api|access|account|private|sas)[-_]?key(?:_id)?)"
_SECRET_NAME = re.compile(rf"{_SECRET}$", re.IGNORECASE)
_OF_A_TOKENIZER = re.compile(r"(pad|[be]os|eot|unk|sep|cls|mask|max|per|first|last|start|stop|end)[-_]?token$", re.I)
SECRET_VARIABLE = re.compile(rf"(?<!\\)\$\{{oc\.env:(\w*{_SECRET})\}}", re.IGNORECASE)


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.-]+://", value))


def of_store(key: str, url: str) -> str:
    """The URL of a place in an object store, in its one spelling."""
    require_no_credentials(key, url)
    scheme, _, place = url.partition("://")
    if scheme not in STORES or not place.strip("/") or (scheme == "file") != place.startswith("/"):
        raise InputError(
            f"{key}: {url} is no place in a store. Write s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH "
            "or file:///PATH."
        )
    return url.rstrip("/")


def require_no_credentials(key: str, url: str) -> None:
    if (clean := without_credentials(url)) != url:
        raise InputError(
            f"{key} would put a credential into the run's files. Write {clean}, and give the rest through the "
            "environment."
        )


def without_credentials(text: str) -> str:
    """Each URL in the text, less its user, password and query."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(://)[^\s/]*@", r"\1", text))


def redacted(text: str) -> str:
    """Another program's message, which may quote the request that it was sent."""
    for name, value in os.environ.items():
        if len(value) >= 6 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return without_credentials(text)


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command line, less the values of options such as --api-key."""
    kept = []
    for before, word in itertools.pairwise(["", *words]):
        name, equals, value = word.partition("=")
        if before.startswith("--") and "=" not in before and _names_a_secret(before) and word[:1] != "-":
            word = "***"
        elif equals and _names_a_secret(name) and "${" not in value:
            word = f"{name}=***"
        kept.append(redacted(word))
    return kept


def _names_a_secret(option: str) -> bool:
    return bool(_SECRET_NAME.search(option)) and not _OF_A_TOKENIZER.search(option)
