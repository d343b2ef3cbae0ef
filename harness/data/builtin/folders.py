"""This module lists and decodes image files that are sorted into one folder for each class."""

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
    """Decode all images under `root/train` and `root/test` into arrays of squares with that side."""
    train, test = listing(root / "train"), listing(root / "test")
    if not train:
        raise InputError(f"{root / 'train'} has no images. Put them in one folder for each class.")
    if unknown := test.keys() - train.keys():
        raise InputError(f"{root / 'test'} has classes that train lacks: {console.some(sorted(unknown))}.")

    def load(by_class: dict[str, list[str]]) -> Labelled:
        paths = [path for paths in by_class.values() for path in paths]
        class_numbers = [list(train).index(name) for name in by_class]
        labels = np.repeat(class_numbers, [len(class_paths) for class_paths in by_class.values()])
        pixels = cache.decoded(paths, functools.partial(_decode, paths, side)).pixels
        return Labelled(pixels, labels.astype(np.int64))

    return ImageSet(load(train), load(test) if test else None, list(train))


def listing(folder: Path, nested: bool = False) -> dict[str, list[str]]:
    """Return the image paths of each class folder, sorted by name, leaving out hidden files and other kinds of file.

    With `nested`, the images in a class folder's own subfolders count too.
    """
    if not folder.is_dir():
        return {}
    by_class = {}
    for class_folder in sorted(folder.absolute().iterdir()):
        if not class_folder.is_dir() or class_folder.name.startswith(_HIDDEN):
            continue
        if nested and any(entry.is_dir() for entry in class_folder.iterdir()):
            names = [os.path.relpath(path, class_folder) for path in _images_at_any_depth(class_folder)]
        else:
            visible = (name for name in os.listdir(class_folder) if not name.startswith("."))
            names = [name for name in visible if name.lower().endswith(_EXTENSIONS)]
        if names:
            by_class[class_folder.name] = [f"{class_folder}{os.sep}{name}" for name in sorted(names)]
    return by_class


def _images_at_any_depth(folder: Path) -> list[str]:
    paths = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(_HIDDEN) for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _EXTENSIONS and path.is_file() and not hidden:
            paths.append(str(path))
    return paths


def images_under(path: Path) -> list[str]:
    """Return the path itself if it is a file, and otherwise all images in that folder and its subfolders."""
    if not path.is_dir():
        return [str(path)]
    paths = _images_at_any_depth(path)
    if not paths:
        raise InputError(f"{path} has no images. Name files, or a folder with some.")
    return paths


def open_image(path: str, upright: bool = True) -> "Image.Image":
    """Read an image file as RGB, whatever its mode. With `upright`, a photo is turned as its EXIF data says."""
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
    """Resize an image to a square with that side, and return it as an array of (row, column, channel)."""
    from PIL import Image

    return np.atleast_3d(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)))


def _decode(paths: list[str], side: int) -> Labelled:
    """Decode the files into one array, and warn if any had to be resized. The labels are left at zero."""
    console.say(f"Decoding {console.count(len(paths), 'image')}, once.")
    pixels = np.empty((len(paths), side, side, 3), np.uint8)
    resized = []
    for index, path in enumerate(paths):
        image = open_image(path, upright=False)
        pixels[index] = pixels_of(image, side)
        if image.size != (side, side):
            resized.append(path)
    if resized:
        console.warn(f"Resized {console.count(len(resized), 'image')} to {side}x{side}, such as {resized[0]}.")
    return Labelled(pixels, np.zeros(len(paths), np.int64))
