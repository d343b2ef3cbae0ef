"""Fetching a file: verified, whole or not at all, and once however many jobs want it."""

import hashlib
import http.client
import time
import urllib.request
from pathlib import Path

import filelock

from harness.runtime import console, files
from harness.runtime.errors import InputError


def fetch(url: str, target: Path, md5: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_name(f".{target.name}.lock")):
            if target.is_file():
                return
            for leftover in target.parent.glob(f".{target.name}.*.partial"):
                leftover.unlink()
            console.say(f"Downloading {url} to {target}")
            with files.replacing(target) as partial:
                if (found := _copy(url, partial)) != md5:
                    raise ValueError(f"what arrived has the MD5 {found}, not {md5}")
    except (OSError, ValueError, http.client.HTTPException) as problem:
        raise InputError(
            f"Could not download {url}: {problem}\n"
            f"Fetch it yourself and put it at {target.absolute()}, or point data.root at a copy that you have."
        ) from None


def _copy(url: str, path: Path) -> str:
    md5, said = hashlib.md5(usedforsecurity=False), time.monotonic()
    with urllib.request.urlopen(url, timeout=60) as response, open(path, "wb") as file:
        total = int(response.headers.get("Content-Length") or 0)
        while block := response.read(1 << 18):
            file.write(block)
            md5.update(block)
            if time.monotonic() - said > 5:
                console.say(f"  {file.tell() >> 20} of {total >> 20 or '?'} MiB")
                said = time.monotonic()
        if file.tell() < total:
            raise ValueError(f"the connection closed after {file.tell():,} of {total:,} bytes")
    return md5.hexdigest()
