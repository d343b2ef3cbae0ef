"""This module makes the requests to an object store, and reports each failure as an outage or as wrong input."""

import contextlib
import datetime
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import obstore
import obstore.store
from obstore import exceptions

from harness.remote import s3
from harness.runtime import files, urls
from harness.runtime.errors import InputError, Unreachable

T = TypeVar("T")

LISTING_SECONDS = 30.0  # a store that takes longer over one page of names is down
TRANSFER_SECONDS = 60.0  # for one object, at first. It grows when the link proves slow
LONGEST_TRANSFER_SECONDS = 3600.0
THROTTLED_SECONDS = 1.1  # GCS and R2 take one write a second to a name
KEYS_PER_DELETE = 1000
TRIES = 4

_RETRIES: Any = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=5)}
_FAILURES = (exceptions.BaseError, OSError, ValueError, NotImplementedError)
_DENIED = re.compile(r"\b40[13] (Unauthorized|Forbidden)|InvalidAccessKeyId|InvalidToken|ExpiredToken")
_THROTTLED = re.compile(r"\b429 Too Many|SlowDown")
_WRONG_REGION = re.compile(r"redirect without LOCATION|\b301 Moved|PermanentRedirect|AuthorizationHeaderMalformed")
_TIMED_OUT = re.compile(r"timed out|TimedOut|Timeout")
_LASTING = re.compile("Permission denied|Not a directory|Read-only|501 Not Impl")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    "file": "the folder's permissions",
}


class Listed(NamedTuple):
    """A listing says this much about an object."""

    size: int
    tag: str  # changes whenever the object is written


class Store:
    """A `Store` reads and writes the objects under one URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme, _, place = url.partition("://")
        self.folder = _local_path(place) if self._scheme == "file" else None
        self._bucket, _, path = place.partition("/")
        # Each key gets the prefix here. obstore's own URL parser would take a `#` for the end of the path.
        path = "/".join(self.folder.parts[1:]) if self.folder else urllib.parse.unquote(path)
        self._prefix = f"{path}/" if path else ""
        self._region: str | None = None  # set once S3 has corrected the configured one
        self._transfer_seconds = TRANSFER_SECONDS
        self._connect()

    def _connect(self) -> None:
        """Make the clients. The credentials and the configuration are read anew."""
        try:
            self._options = s3.options() if self._scheme == "s3" else {}
            if self._region:
                self._options["region"] = self._region
            self._for_listing = self._client(LISTING_SECONDS)
            self._for_transfer = self._client(self._transfer_seconds)
        except (exceptions.BaseError, ValueError) as problem:
            raise self._refusal(problem) from None

    def _client(self, seconds: float) -> Any:
        if self.folder:  # from the root, so that reading makes no folder
            return obstore.store.LocalStore(self.folder.anchor or "/")
        # No `read_timeout`: despite its name, it limits a whole upload.
        client: Any = {"connect_timeout": "5s", "timeout": datetime.timedelta(seconds=seconds)}
        endpoint = self._options.get("endpoint") or os.environ.get("AZURE_STORAGE_ENDPOINT", "")
        if endpoint.startswith("http://"):
            client["allow_http"] = True
        bucket = f"{self._scheme}://{self._bucket}"
        return obstore.store.from_url(bucket, client_options=client, retry_config=_RETRIES, **self._options)

    def put(self, key: str, content: bytes, if_absent: bool = False) -> bool:
        """Write an object, and return True. With `if_absent`, return False if the name is taken."""
        mode: Any = "create" if if_absent else "overwrite"

        def write() -> None:
            obstore.put(self._for_transfer, self._prefix + key, content, mode=mode, use_multipart=False)
            if self.folder:
                files.sync(self.folder / key)
                files.sync((self.folder / key).parent)

        try:
            self._request(write, is_transfer=True)
        except exceptions.AlreadyExistsError:
            return False
        return True

    def get(self, key: str) -> bytes | None:
        """Return an object's content, or None if there is no such object."""

        def read() -> bytes:
            return bytes(obstore.get(self._for_transfer, self._prefix + key).bytes())

        try:
            return self._request(read, is_transfer=True)
        except FileNotFoundError:
            return None

    def listing(self, folder: str) -> dict[str, Listed]:
        """Return the objects under a folder, by their paths inside it."""
        prefix = f"{self._prefix}{folder}/"
        objects = self._request(lambda: obstore.list(self._for_listing, prefix, chunk_size=1000).collect())
        return {entry["path"].removeprefix(prefix): _listed(entry) for entry in objects}

    def look_up(self, key: str) -> Listed | None:
        """Return what a listing would say about one object, or None if there is no such object."""
        try:
            return _listed(self._request(lambda: obstore.head(self._for_listing, self._prefix + key)))
        except FileNotFoundError:
            return None

    def folders(self) -> list[str]:
        """Return the names of the folders directly under the URL."""
        listed = self._request(lambda: obstore.list_with_delimiter(self._for_listing, self._prefix or None))
        return sorted(path.rpartition("/")[2] for path in listed["common_prefixes"])

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects, many to a request. Those that are gone already are passed over."""
        for first in range(0, len(keys), KEYS_PER_DELETE):
            batch = keys[first : first + KEYS_PER_DELETE]
            try:
                self._delete_batch(batch)
            except FileNotFoundError:  # some stores give up the rest of a batch then
                for key in batch:
                    with contextlib.suppress(FileNotFoundError):
                        self._delete_batch([key])

    def _delete_batch(self, keys: Sequence[str]) -> None:
        paths = [self._prefix + key for key in keys]
        self._request(lambda: obstore.delete(self._for_transfer, paths))

    def looks_unmounted(self) -> bool:
        """Return whether a `file://` URL leads to an empty mount point, or into a folder that is not there."""
        if not self.folder:
            return False
        nearest = self.folder if self.folder.is_dir() else self.folder.parent
        return not nearest.is_dir() or not any(nearest.iterdir())

    def _request(self, send: Callable[[], T], is_transfer: bool = False) -> T:
        """Make a request, and repeat it after each failure that can be cured from here."""
        tries = 1
        while True:
            try:
                return send()
            except _FAILURES as problem:
                if tries == TRIES or not self._cure(str(problem), tries, is_transfer):
                    raise self._explained(problem) from None
            tries += 1

    def _cure(self, failure: str, tries: int, is_transfer: bool) -> bool:
        """Remove the cause of a failure, and return whether another try is worth making."""
        if self.folder:
            return False
        if _THROTTLED.search(failure):
            time.sleep(THROTTLED_SECONDS)
            return True
        if "error sending request" in failure and not _TIMED_OUT.search(failure):
            # MinIO hangs up after it has refused a write, which the next request may be the first to notice.
            # obstore repeats only reads then, but each of our requests is safe to repeat.
            return tries == 1
        if self._scheme == "s3" and _WRONG_REGION.search(failure):
            self._region = s3.region_of(self._bucket, self._options.get("endpoint"))
            if not self._region:
                return False
        elif is_transfer and _TIMED_OUT.search(failure):
            self.listing("records")  # if the store answers this, it is only the link that is slow
            self._transfer_seconds = min(4 * self._transfer_seconds, LONGEST_TRANSFER_SECONDS)
        elif not (_DENIED.search(failure) and tries == 1):  # a login tool may have renewed the file of credentials
            return False
        self._connect()
        return True

    def _explained(self, problem: Exception) -> Exception:
        """Return the error to raise for a failure: `Unreachable` if it may pass, and `InputError` if it will not."""
        text = str(problem)
        if re.search("NoSuchBucket|ContainerNotFound", text):
            return InputError(f"The bucket of {self.url} does not exist. Make it, or correct the URL.")
        if isinstance(problem, FileNotFoundError | exceptions.AlreadyExistsError):
            return problem
        if _WRONG_REGION.search(text):
            return InputError(f"The bucket of {self.url} is in another region. Set AWS_REGION to the bucket's.")
        may_pass = isinstance(problem, exceptions.GenericError | OSError)
        if may_pass and not _DENIED.search(text) and not _LASTING.search(text):
            return Unreachable(f"Cannot reach {self.url}: {_reason(problem)}.")
        return self._refusal(problem)

    def _refusal(self, problem: Exception) -> InputError:
        return InputError(
            f"Cannot use {self.url}: {_reason(problem)}. Check the URL, and {_CREDENTIALS[self._scheme]}."
        )


def _listed(entry: Any) -> Listed:
    return Listed(entry["size"], entry["e_tag"] or str(entry["last_modified"]))


def _local_path(place: str) -> Path:
    if os.name != "nt":
        return Path(urllib.parse.unquote(place))
    from urllib.request import url2pathname  # slow to import

    return Path(url2pathname(place))


def _reason(problem: Exception) -> str:
    """Return a store's verdict without the rest of its answer, which may quote the request and its keys."""
    verdict = re.search(r"<Code>(.*?)</Code>\s*<Message>([^<\n]*)", str(problem))
    if verdict:
        reason = f"{verdict[1]}: {verdict[2]}"
    else:
        first_line = next(iter(str(problem).splitlines()), type(problem).__name__)
        reason = re.sub(r"Error performing .*? - ", "", first_line).partition("<")[0]
    return urls.redacted(reason)[:300].rstrip(". ")
