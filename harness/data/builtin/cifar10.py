"""This module reads CIFAR-10 from Python or binary batches, from their archives, or from folders of images.

torchvision reads only one of those forms, through an unrestricted pickle, and its import adds 0.3 s to each start.
"""

import contextlib
import functools
import pickle
import re
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np

from harness.data.builtin import cache, download, folders
from harness.data.builtin.images import ImageSet, Labelled
from harness.runtime import console, unpickling
from harness.runtime.errors import InputError

ARCHIVE = "cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
SIDE = 32
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]

_TRAIN = [f"data_batch_{number}" for number in range(1, 6)]
_TEST = ["test_batch"]
_RECORD_BYTES = 1 + 3 * SIDE * SIDE  # in a binary batch: the label, and then the pixels


def load(root: Path, url: str) -> ImageSet:
    """Read CIFAR-10 from `root` or from a folder directly inside it. If it is not there, download it from `url`."""
    if root.is_file():
        return _from_archive(root)
    if read := _reader_for(root):
        return read()
    readers = _readers_of_subfolders(root)
    named = {path: read for path, read in readers.items() if re.search(r"cifar[-_ ]?10(?!0)", path.name.lower())}
    candidates = named or readers
    if not candidates:
        download.fetch(url, root / ARCHIVE, MD5)
        return _from_archive(root / ARCHIVE)
    # The Python and the binary batches hold the same images, so they may lie side by side.
    if len(candidates) > 1 and not all("-batches-" in path.name for path in candidates):
        raise InputError(
            f"{root} holds several data sets: {console.some(map(str, candidates))}. Name one in data.root."
        )
    path, read = next(iter(candidates.items()))
    if not named:
        console.say(f"Taking {path} for CIFAR-10.")
    return read()


def _readers_of_subfolders(root: Path) -> dict[Path, Callable[[], ImageSet]]:
    """Return a reading function for each visible subfolder that looks like a data set."""
    if not root.is_dir():
        return {}
    readers = {}
    for path in sorted(root.iterdir()):
        if path.is_dir() and not path.name.startswith(".") and (read := _reader_for(path)):
            readers[path] = read
    return readers


def _reader_for(folder: Path) -> Callable[[], ImageSet] | None:
    """Return a function that reads the data set in the folder, or None if the folder holds no known form of it."""
    with contextlib.suppress(PermissionError):  # such as for lost+found
        for suffix in ("", ".bin"):
            if (folder / f"{_TRAIN[0]}{suffix}").is_file():
                return functools.partial(_from_batches, folder, suffix)
        for name in (ARCHIVE, "cifar-10-binary.tar.gz"):
            if (folder / name).is_file():
                return functools.partial(_from_archive, folder / name)
        if (folder / "train").is_dir():
            return functools.partial(folders.read, folder, SIDE)
    return None


def _from_batches(folder: Path, suffix: str) -> ImageSet:
    """Read the unpacked batch files in a folder. `suffix` is ".bin" for binary ones, and empty for pickled ones."""

    def split(names: list[str]) -> Labelled:
        paths = [folder.absolute() / f"{name}{suffix}" for name in names]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise InputError(f"{folder} lacks {console.some(missing)}. Unpack CIFAR-10 there again.")
        sizes = {path: path.stat().st_size for path in paths}
        too_short = [path for path in paths if sizes[path] < 0.99 * max(sizes.values())]
        for path in too_short:
            console.warn(f"{path} is shorter than the other batches. If it was cut short, get the data set again.")
        return cache.decoded(paths, lambda: _joined([_batch(str(path), path.read_bytes()) for path in paths]))

    return ImageSet(split(_TRAIN), split(_TEST))


def _from_archive(path: Path) -> ImageSet:
    """Read the batches in a tar archive, which is opened only if the cache lacks them."""

    @functools.cache
    def batches() -> dict[str, Labelled]:
        unpacked = {}
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name.removesuffix(".bin")
                    if name in _TRAIN + _TEST and member.isfile() and (file := archive.extractfile(member)):
                        unpacked[name] = _batch(f"{path}: {member.name}", file.read())
                while archive.fileobj.read(1 << 20):  # gzip checks its CRC only at the end
                    pass
        except (OSError, EOFError, tarfile.TarError, zlib.error) as problem:
            raise InputError(f"Cannot read {path}: {problem}\nDelete it to have it downloaded again.") from None
        if missing := [name for name in _TRAIN + _TEST if name not in unpacked]:
            raise InputError(f"{path} is not CIFAR-10: it lacks {console.some(missing)}. Correct data.root.")
        return unpacked

    def split(names: list[str]) -> Labelled:
        return cache.decoded([path.absolute()], lambda: _joined([batches()[name] for name in names]), names[0])

    return ImageSet(split(_TRAIN), split(_TEST))


def _batch(name: str, content: bytes) -> Labelled:
    """Decode and validate the bytes of one batch file. `name` gives its format, and appears in errors."""
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            loaded = unpickling.loads(content, encoding="latin1")
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
            pixels, labels = batch["data"], batch["labels"]
        labels = np.asarray(labels, np.int64)
        if pixels.dtype != np.uint8 or not 0 <= labels.min() <= labels.max() < 10:
            raise ValueError("it does not hold bytes and labels from 0 to 9")
        is_black = ~pixels.reshape(len(labels), -1).any(1)
        blank = np.flatnonzero(is_black & (labels == 0))
        if blank.size:
            raise ValueError(f"its image {blank[0]} and that one's label are all zeros, as after a broken copy")
        return Labelled(pixels.reshape(len(labels), 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels)
    except (pickle.UnpicklingError, ValueError, EOFError, LookupError, AttributeError, TypeError) as problem:
        raise InputError(f"{name} is not a batch of CIFAR-10: {problem}\nGet the data set again.") from None


def _joined(batches: list[Labelled]) -> Labelled:
    """Concatenate batches into one split."""
    pixels = np.ascontiguousarray(np.concatenate([batch.pixels for batch in batches]))
    return Labelled(pixels, np.concatenate([batch.labels for batch in batches]))
