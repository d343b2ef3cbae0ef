"""This module caches decoded images in the user's cache folder, so that the data's own folder may be read-only."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import platformdirs
import safetensors.numpy
import xxhash

from harness.data.builtin.images import Labelled
from harness.runtime import console, files


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """Return a hash of the arrays' dtypes, shapes and contents."""
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def decoded(sources: Iterable[str | Path], decode: Callable[[], Labelled], part: str = "") -> Labelled:
    """Return the result of `decode`, from the cache unless one of the source files has changed since.

    `part` tells apart several results that come from the same files, such as the splits in one archive.
    """
    path = _cache_file(sources, part)
    cached = _read(path)
    if cached is not None:
        return cached
    images = decode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            metadata = {"fingerprint": fingerprint(vars(images).values())}
            safetensors.numpy.save_file(vars(images), partial, metadata)
    except (OSError, safetensors.SafetensorError) as problem:
        console.warn(f"Could not cache the decoded images: {problem}. Set XDG_CACHE_HOME to a writable folder.")
    return images


def _cache_file(sources: Iterable[str | Path], part: str) -> Path:
    """Return the path of the cache entry, which is named after the source files' paths, sizes and times."""
    key = xxhash.xxh3_128(part.encode())
    for source in sources:
        stat = os.stat(source)
        key.update(os.fsencode(f"{source} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n"))
    home = Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir())
    return home / "harness" / f"{key.hexdigest()}.safetensors"


def _read(path: Path) -> Labelled | None:
    """Return the images in a cache entry, or None if the entry is missing or damaged."""
    unusable = contextlib.suppress(OSError, KeyError, safetensors.SafetensorError)
    with unusable, safetensors.safe_open(path, "np") as file:
        cached = Labelled(file.get_tensor("pixels"), file.get_tensor("labels"))
        if fingerprint(vars(cached).values()) == (file.metadata() or {})["fingerprint"]:
            return cached
    return None
