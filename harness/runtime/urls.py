"""URLs are recognised here where a path may stand, and their credentials are refused or removed."""

import os
import re
from typing import Any

from harness.runtime import secrets
from harness.runtime.errors import InputError

STORES = ("s3", "gs", "az", "file")


def is_url(value: Any) -> bool:
    """Return whether a value is text that begins with a scheme. A Windows drive letter is no scheme."""
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.-]+://", value))


def of_store(key: str, url: str) -> str:
    """Check that the setting `key` names a place in an object store, and return the URL without a final slash."""
    require_no_credentials(key, url)
    scheme, _, place = url.partition("://")
    if scheme not in STORES or not place.strip("/") or (scheme == "file") != place.startswith("/"):
        raise InputError(
            f"{key}: {url} is no place in a store. Write s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH "
            "or file:///PATH."
        )
    return url.rstrip("/")


def require_no_credentials(key: str, url: str) -> None:
    """Refuse a URL with a user, a password or a query, for a setting that is written into the run's files."""
    clean = without_credentials(url)
    if clean != url:
        raise InputError(
            f"{key} would put a credential into the run's files. Write {clean}, and give the rest through the "
            "environment."
        )


def without_credentials(text: str) -> str:
    """Return the text with the user, password and query removed from each URL in it."""
    without_user = re.sub(r"(://)[^\s/]*@", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", without_user)


def redacted(text: str) -> str:
    """Return another program's message without secrets. It may quote the request that it was sent."""
    for name, value in os.environ.items():
        if len(value) >= 6 and secrets.is_secret_name(name):
            text = text.replace(value, secrets.STARS)
    return without_credentials(secrets.starred(text))
