"""Images in {train,test}/<class>/ folders."""

import functools
import os
from pathlib import Path

import numpy as np

from harness.data import cache
from harness.data.images import ImageSet, Labelled
from harness.runtime import console
from harness.runtime.errors import InputError

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def read(root: Path, side: int) -> ImageSet:
    train, test = _listing(root / "train"), _listing(root / "test")
    if not train:
        raise InputError(f"{root / 'train'} has no images. Put them in one folder for each class.")
    if unknown := test.keys() - train.keys():
        raise InputError(f"{root / 'test'} has classes that train lacks: {console.some(sorted(unknown))}.")

    def load(listing: dict[str, list[str]]) -> Labelled:
        paths = [path for paths in listing.values() for path in paths]
        labels = np.repeat([list(train).index(name) for name in listing], [len(p) for p in listing.values()])
        pixels = cache.decoded(paths, functools.partial(_decode, paths, side)).pixels
        return Labelled(pixels, labels.astype(np.int64))

    return ImageSet(load(train), load(test) if test else None)


def _listing(folder: Path) -> dict[str, list[str]]:
    """The images of each class, sorted by name. Hidden files, and those that are no images, are passed over."""
    found = {}
    for entry in sorted(folder.absolute().iterdir()) if folder.is_dir() else []:
        if entry.is_dir() and not entry.name.startswith((".", "__MACOSX", "@eaDir")):
            names = [n for n in os.listdir(entry) if n.lower().endswith(_EXTENSIONS) and not n.startswith(".")]
            if names:
                found[entry.name] = [f"{entry}{os.sep}{name}" for name in sorted(names)]
    return found


def _decode(paths: list[str], side: int) -> Labelled:
    from PIL import Image

    console.say(f"Decoding {console.count(len(paths), 'image')}, once.")
    pixels, resized = np.empty((len(paths), side, side, 3), np.uint8), []
    for index, path in enumerate(paths):
        try:
            with Image.open(path) as opened:
                deep = opened.mode.startswith("I")  # converting 16-bit grey would clip it to white
                image = Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)) if deep else opened
                image = image.convert("RGBA") if "transparency" in image.info else image
                image = image.convert("RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
            raise InputError(f"Cannot read the image {path}: {problem}\nReplace it, or move it out.") from None
        if image.size != (side, side):
            image = image.resize((side, side), Image.Resampling.BILINEAR)
            resized.append(path)
        pixels[index] = np.asarray(image)
    if resized:
        console.warn(f"Resized {console.count(len(resized), 'image')} to {side}x{side}, such as {resized[0]}.")
    return Labelled(pixels, np.zeros(len(paths), np.int64))
