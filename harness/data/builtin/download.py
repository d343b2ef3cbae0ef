"""This module downloads a file: verified, whole or not at all, and only once however many jobs want it."""

import hashlib
import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import filelock

from harness.runtime import console
from harness.runtime.errors import InputError

PAUSES = (0.0, 1.0, 4.0)  # seconds before the next try, after tries in a row that brought nothing new
REPORT_SECONDS = 5.0
_BLOCK_BYTES = 1 << 18


def fetch(url: str, target: Path, md5: str) -> None:
    """Download `url` to `target` unless that exists. The file appears only once its MD5 is the expected one."""
    staging = target.with_name(f".{target.name}.download")
    partial = staging / "partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_name(f".{target.name}.lock")):
            if target.is_file():
                return
            console.say(f"Downloading {url} to {target}")
            staging.mkdir(exist_ok=True)
            _download(url, partial)
            actual = _md5_of(partial)
            if actual != md5:
                partial.unlink()  # or the next try would go on from the wrong bytes
                raise ValueError(f"its MD5 is {actual}, and should be {md5}")
            os.replace(partial, target)
            shutil.rmtree(staging)
    except (OSError, ValueError, http.client.HTTPException) as problem:
        raise InputError(
            f"Could not download {url}: {problem}\n"
            f"Run the command again, fetch it yourself and put it at {target.absolute()}, "
            "or point data.root at a copy that you have."
        ) from None


def _md5_of(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _download(url: str, partial: Path) -> None:
    """Complete the partial file, which a killed command may have begun, and retry for as long as it keeps growing."""
    partial.touch()
    pauses = iter(PAUSES)
    largest_size = partial.stat().st_size
    while True:
        try:
            _request_rest(url, partial)
            return
        except (OSError, http.client.HTTPException) as problem:
            status = problem.code if isinstance(problem, urllib.error.HTTPError) else None
            if status == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is complete already
                return
            size = partial.stat().st_size
            if size > largest_size:
                largest_size = size
                pauses = iter(PAUSES)
            pause = next(pauses, None)
            if not largest_size or pause is None:
                raise
            time.sleep(pause)


def _request_rest(url: str, partial: Path) -> None:
    """Append the missing bytes with one request, or start the file again if the server ignores ranges."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    with (
        urllib.request.urlopen(request, timeout=60) as response,
        open(partial, "ab" if response.status == http.HTTPStatus.PARTIAL_CONTENT else "wb") as file,
    ):
        total = file.tell() + int(response.headers.get("Content-Length", 0))
        reported_at = time.monotonic()
        while block := response.read(_BLOCK_BYTES):
            file.write(block)
            if time.monotonic() - reported_at > REPORT_SECONDS:
                console.say(f"  {file.tell() >> 20} of {total >> 20 or '?'} MiB")
                reported_at = time.monotonic()
        if file.tell() < total:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {total:,} bytes")
