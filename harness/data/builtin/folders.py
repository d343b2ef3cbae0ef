"""Images in {train,test}/<class>/ folders."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from harness.data.builtin import cache
from harness.data.builtin.images import ImageSet, Labelled
from harness.runtime import console
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

_HIDDEN = (".", "__MACOSX", "@eaDir")
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def read(root: Path, side: int) -> ImageSet:
    train, test = listing(root / "train"), listing(root / "test")
    if not train:
        raise InputError(f"{root / 'train'} has no images. Put them in one folder for each class.")
    if unknown := test.keys() - train.keys():
        raise InputError(f"{root / 'test'} has classes that train lacks: {console.some(sorted(unknown))}.")

    def load(found: dict[str, list[str]]) -> Labelled:
        paths = [path for paths in found.values() for path in paths]
        labels = np.repeat([list(train).index(name) for name in found], [len(p) for p in found.values()])
        pixels = cache.decoded(paths, functools.partial(_decode, paths, side)).pixels
        return Labelled(pixels, labels.astype(np.int64))

    return ImageSet(load(train), load(test) if test else None, list(train))


def listing(folder: Path, nested: bool = False) -> dict[str, list[str]]:
    """The images of each class, sorted by name. Hidden files, and those that are no images, are passed over."""
    found = {}
    for entry in sorted(folder.absolute().iterdir()) if folder.is_dir() else []:
        if entry.is_dir() and not entry.name.startswith(_HIDDEN):
            names = [n for n in os.listdir(entry) if n.lower().endswith(_EXTENSIONS) and not n.startswith(".")]
            if nested and any(one.is_dir() for one in entry.iterdir()):
                names = [os.path.relpath(one, entry) for one in _images(entry)]
            if names:
                found[entry.name] = [f"{entry}{os.sep}{name}" for name in sorted(names)]
    return found


def _images(folder: Path) -> list[str]:
    files = (one for one in sorted(folder.rglob("*")) if one.suffix.lower() in _EXTENSIONS and one.is_file())
    return [str(one) for one in files if not any(part.startswith(_HIDDEN) for part in one.relative_to(folder).parts)]


def images_under(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    if not (found := _images(path)):
        raise InputError(f"{path} has no images. Name files, or a folder with some.")
    return found


def open_image(path: str, upright: bool = True) -> "Image.Image":
    """As RGB, whatever its mode. `upright` turns a photo as its EXIF data says."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened) if upright else opened
            if image.mode.startswith("I"):  # converting 16-bit grey would clip it to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        raise InputError(f"Cannot read the image {path}: {problem}\nReplace it, or move it out.") from None


def pixels_of(image: "Image.Image", side: int) -> np.ndarray:
    from PIL import Image

    return np.atleast_3d(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)))


def _decode(paths: list[str], side: int) -> Labelled:
    console.say(f"Decoding {console.count(len(paths), 'image')}, once.")
    pixels, resized = np.empty((len(paths), side, side, 3), np.uint8), []
    for index, path in enumerate(paths):
        pixels[index] = pixels_of(image := open_image(path, upright=False), side)
        resized += [path] * (image.size != (side, side))
    if resized:
        console.warn(f"Resized {console.count(len(resized), 'image')} to {side}x{side}, such as {resized[0]}.")
    return Labelled(pixels, np.zeros(len(paths), np.int64))
