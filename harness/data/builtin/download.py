"""Fetching a file: verified, whole or not at all, and once however many jobs want it."""

import functools
import http.client
import logging
import os
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import filelock
import pooch

from harness.runtime import console
from harness.runtime.errors import InputError

PAUSES = (0.0, 1.0, 4.0)  # seconds before the next try, after tries in a row that brought nothing new
REPORT_SECONDS = 5.0


def fetch(url: str, target: Path, md5: str) -> None:
    staging = target.with_name(f".{target.name}.download")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():
                console.say(f"Downloading {url} to {target}")
                downloader = functools.partial(_download, staging / "partial")
                os.replace(pooch.retrieve(url, f"md5:{md5}", target.name, staging, downloader=downloader), target)
                shutil.rmtree(staging)
    except (OSError, ValueError, http.client.HTTPException) as problem:
        raise InputError(
            f"Could not download {url}: {problem}\n"
            f"Run the command again, fetch it yourself and put it at {target.absolute()}, "
            "or point data.root at a copy that you have."
        ) from None


def _download(partial: Path, url: str, output: str, _: object) -> None:
    """pooch's own downloader starts again from the first byte. This goes on, even after a kill."""
    partial.touch()
    pauses, most = iter(PAUSES), partial.stat().st_size
    while True:
        try:
            _continue(url, partial)
            break
        except (OSError, http.client.HTTPException) as problem:
            status = problem.code if isinstance(problem, urllib.error.HTTPError) else None
            if status == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # it is all there
                break
            if (size := partial.stat().st_size) > most:
                pauses, most = iter(PAUSES), size
            if not most or (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
    os.replace(partial, output)


def _continue(url: str, partial: Path) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    with (
        urllib.request.urlopen(request, timeout=60) as response,
        open(partial, "ab" if response.status == http.HTTPStatus.PARTIAL_CONTENT else "wb") as file,
    ):
        total, said = file.tell() + int(response.headers.get("Content-Length", 0)), time.monotonic()
        while block := response.read(1 << 18):
            file.write(block)
            if time.monotonic() - said > REPORT_SECONDS:
                console.say(f"  {file.tell() >> 20} of {total >> 20 or '?'} MiB")
                said = time.monotonic()
        if file.tell() < total:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {total:,} bytes")
