"""A place in an object store, whose failures are put as an outage or as wrong input."""

import contextlib
import datetime
import os
import re
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import obstore
import obstore.store
from obstore import exceptions

from harness.runtime import files, urls
from harness.runtime.errors import InputError, Unreachable

_RETRIES: Any = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=5)}
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "10m"}
_DENIED = re.compile(r"\b40[13] (Unauthorized|Forbidden)|InvalidAccessKeyId|InvalidToken|ExpiredToken")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    "file": "the folder's permissions",
}


class Store:
    def __init__(self, url: str) -> None:
        self.url, (self._scheme, _, place) = url, url.partition("://")
        self._folder = Path(urllib.request.url2pathname(place)) if self._scheme == "file" else None
        self._prefix = ""
        try:
            if self._folder:  # from the root, so that reading makes no folder
                self._store: Any = obstore.store.LocalStore(self._folder.anchor or "/")
                self._prefix = "/".join(self._folder.parts[1:]) + "/"
            else:
                options = _for_s3() if self._scheme == "s3" else {}
                endpoint = options.get("endpoint") or os.environ.get("AZURE_STORAGE_ENDPOINT", "")
                client: Any = _TIMEOUTS | ({"allow_http": True} if endpoint.startswith("http://") else {})
                self._store = obstore.store.from_url(url, client_options=client, retry_config=_RETRIES, **options)
        except (exceptions.BaseError, ValueError) as problem:
            raise self._refusal(problem) from None

    def _refusal(self, problem: Exception) -> InputError:
        return InputError(
            f"Cannot use {self.url}: {_reason(problem)}. Check the URL, and {_CREDENTIALS[self._scheme]}."
        )

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as problem:
            if re.search("NoSuchBucket|ContainerNotFound", str(problem)):
                raise InputError(f"The bucket of {self.url} does not exist. Make it, or correct the URL.") from None
            if isinstance(problem, FileNotFoundError | exceptions.AlreadyExistsError):
                raise
            passing = isinstance(problem, exceptions.GenericError | OSError) and not _DENIED.search(str(problem))
            if passing and not re.search("Permission denied|Not a directory|Read-only|501 Not Impl", str(problem)):
                raise Unreachable(f"Cannot reach {self.url}: {_reason(problem)}.") from None
            raise self._refusal(problem) from None

    def put(self, key: str, content: bytes, if_absent: bool = False) -> bool:
        """Gives whether it was written."""
        try:
            with self._request():
                mode: Any = "create" if if_absent else "overwrite"
                obstore.put(self._store, self._prefix + key, content, mode=mode, use_multipart=False)
                for path in (self._folder / key, (self._folder / key).parent) if self._folder else ():
                    files.sync(path)
        except exceptions.AlreadyExistsError:
            return False
        return True

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._request():
            return bytes(obstore.get(self._store, self._prefix + key).bytes())
        return None

    def names(self, folder: str) -> list[str]:
        """Of the objects in a folder, in order."""
        with self._request():
            found = obstore.list(self._store, self._prefix + folder).collect()
        return sorted(one["path"].rpartition("/")[2] for one in found)

    def folders(self) -> list[str]:
        with self._request():
            found = obstore.list_with_delimiter(self._store, self._prefix or None)["common_prefixes"]
        return sorted(path.rpartition("/")[2] for path in found)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError), self._request():
                obstore.delete(self._store, self._prefix + key)


def _for_s3() -> dict[str, Any]:
    """obstore reads the environment. Profiles, single sign-on and roles are botocore's to find."""
    endpoint = next(
        filter(None, map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))), None
    )
    options: dict[str, Any] = {"endpoint": endpoint}
    if not os.environ.get("AWS_ACCESS_KEY_ID") and not os.environ.get("AWS_SKIP_SIGNATURE"):
        import botocore.exceptions
        import botocore.session

        try:
            credentials = (session := botocore.session.get_session()).get_credentials()
            profile = session.get_scoped_config()
        except botocore.exceptions.BotoCoreError as problem:
            raise ValueError(problem) from None
        if credentials is None:
            raise ValueError("there are no credentials")

        def provide() -> dict[str, Any]:
            key, secret, token = credentials.get_frozen_credentials()[:3]
            soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=10)
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": soon}

        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        options.update(credential_provider=provide, endpoint=endpoint or profile.get("endpoint_url"), region=region)
    return {key: value for key, value in options.items() if value}


def _reason(problem: Exception) -> str:
    """A store's answer may quote the request, so only its verdict is kept."""
    verdict = re.search(r"<Code>(.*?)</Code>\s*<Message>([^<\n]*)", str(problem))
    first = re.sub(r"Error performing .*? - ", "", next(iter(str(problem).splitlines()), type(problem).__name__))
    return urls.redacted(f"{verdict[1]}: {verdict[2]}" if verdict else first.partition("<")[0])[:300].rstrip(". ")
