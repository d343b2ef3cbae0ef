"""This module reads Fashion-MNIST from its IDX files, packed or not.

torchvision's reader takes only unpacked files, and its import adds 0.3 s to each start.
"""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from harness.data.builtin import cache, download
from harness.data.builtin.images import ImageSet, Labelled
from harness.runtime.errors import InputError

MD5 = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
SIDE = 28
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_USUAL_FOLDERS = (".", "fashion-mnist", "fashion_mnist", "fashion", "FashionMNIST/raw", "FashionMNIST", "raw")


def load(root: Path, url: str) -> ImageSet:
    """Read Fashion-MNIST from `root` or one of its usual subfolders, and download any missing file from `url`."""
    candidates = (root / name for name in _USUAL_FOLDERS if _find(root / name, "train-images-idx3-ubyte"))
    folder = next(candidates, root / "fashion-mnist").absolute()
    paths = []
    for name, md5 in MD5.items():
        path = _find(folder, name)
        if path is None:
            path = folder / f"{name}.gz"
            download.fetch(f"{url}/{name}.gz", path, md5)
        paths.append(path)
    return ImageSet(_split(*paths[:2]), _split(*paths[2:]))


def _find(folder: Path, name: str) -> Path | None:
    """Return the path of an IDX file under any common spelling of its name, or None if the folder lacks it."""
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)


def _split(images: Path, labels: Path) -> Labelled:
    """Read and validate one split from its file of images and its file of labels."""

    def decode() -> Labelled:
        pixels, numbers = _read_idx(images, 3), _read_idx(labels, 1)
        if len(pixels) != len(numbers):
            raise InputError(f"{images} and {labels} differ in length. Delete both to have them downloaded.")
        if not len(numbers) or numbers.max() > 9 or not pixels[-1].any():
            raise InputError(f"{images} or {labels} is damaged. Delete both to have them downloaded.")
        return Labelled(pixels[..., None].copy(), numbers.astype(np.int64))

    return cache.decoded([images, labels], decode)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Return the array of bytes in an IDX file, which may be gzipped and must have that many dimensions."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an IDX file of bytes")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as problem:
        raise InputError(f"Cannot read {path}: {problem}\nDelete it to have it downloaded again.") from None
