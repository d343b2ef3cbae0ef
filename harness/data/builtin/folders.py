"""This module lists and decodes image files that are sorted into one folder for each class."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping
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
_FURTHER_EXTENSIONS = (".jfif", ".jpe", ".pjpeg", ".avif", ".apng", ".pbm", ".pnm", ".jp2", ".tga")  # not in older runs
_LITTER = ("thumbs.db", "desktop.ini")  # what Windows leaves in folders of pictures
_MOST_NAMED = 3  # how many files are named for one kind of fault

_times_named: Counter[str] = Counter()  # by kind of fault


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


def listing(folder: Path, nested: bool = False, all_formats: bool = False) -> dict[str, list[str]]:
    """Return the image paths of each class folder, sorted by name, and warn of what is passed over.

    With `nested`, the images in a class folder's own subfolders count too. Without `all_formats`, only the files that
    older runs read are listed.
    """
    if not folder.is_dir():
        return {}
    extensions = _EXTENSIONS + _FURTHER_EXTENSIONS if all_formats else _EXTENSIONS
    by_class = {}
    passed_over = []
    for entry in sorted(folder.absolute().iterdir()):
        if _is_hidden(entry.name) or entry.name.startswith("."):
            continue
        if not entry.is_dir():
            passed_over.append(str(entry))
            continue
        paths = sorted(_files_in(str(entry), nested, follow_links=all_formats))
        images = [path for path in paths if _is_image(path, extensions)]
        passed_over += sorted(set(paths).difference(images)) if paths else [f"{entry}{os.sep}"]
        if images:
            by_class[entry.name] = images
    _warn_of_passed_over(passed_over, "images in a class's folder")
    return by_class


def _is_hidden(name: str) -> bool:
    """Return whether a file or folder is one that a system keeps for itself, and that no warning need name."""
    is_dotted_image = name.lower().endswith(_EXTENSIONS) and not name.startswith("._")
    return (name.startswith(_HIDDEN) and not is_dotted_image) or name.lower() in _LITTER


def _is_image(path: str, extensions: tuple[str, ...]) -> bool:
    return path.lower().endswith(extensions) and not os.path.basename(path).startswith(".")


def _files_in(folder: str, nested: bool, follow_links: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of a folder's files. A subfolder that is not entered is yielded with a separator at its end."""
    above = (*above, os.path.realpath(folder))
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not _is_hidden(entry.name)]
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
            continue
        is_barred_link = entry.is_symlink() and (not follow_links or os.path.realpath(entry) in above)
        if nested and not is_barred_link and not entry.name.startswith("."):
            yield from _files_in(entry.path, nested, follow_links, above)
        else:
            yield entry.path + os.sep


def _warn_of_passed_over(paths: list[str], wanted: str) -> None:
    """Name the files and folders that are not read, with one of each extension first."""
    if paths:
        one_of_each = {os.path.splitext(path)[1].lower(): path for path in reversed(paths)}
        named = dict.fromkeys([*sorted(one_of_each.values()), *paths])
        console.warn(
            f"Passing over {console.some(named, max(_MOST_NAMED, min(len(one_of_each), 8)))}. "
            f"Only {wanted} are read: convert or move any that are meant to count."
        )


def has_images(folder: Path) -> bool:
    """Return whether a visible folder has an image, in it or one level down."""
    if _is_hidden(folder.name):
        return False
    nearby = itertools.chain(itertools.islice(folder.glob("*"), 100), itertools.islice(folder.glob("*/*"), 100))
    return any(_is_image(str(path), _EXTENSIONS + _FURTHER_EXTENSIONS) for path in nearby)


def images_under(path: Path) -> list[str]:
    """Return the path itself if it is a file, and otherwise all images in that folder and its subfolders."""
    if not path.is_dir():
        return [str(path)]
    in_order = sorted(_files_in(str(path), nested=True, follow_links=True), key=Path)
    images = [str(Path(file)) for file in in_order if _is_image(file, _EXTENSIONS + _FURTHER_EXTENSIONS)]
    if not images:
        raise InputError(f"{path} has no images. Name files, or a folder with some.")
    _warn_of_passed_over(
        [file for file in in_order if not _is_image(file, _EXTENSIONS + _FURTHER_EXTENSIONS)], "images"
    )
    return images


def open_image(path: str, ranges: Mapping[str, list[float]] | None = None, upright: bool = True) -> "Image.Image":
    """Read an image file as `pixels.read` does, with a clear error for a bad file."""
    from PIL import Image

    from harness.data.builtin import pixels

    try:
        return pixels.read(path, ranges, _warn_of_image, upright)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        raise InputError(f"Cannot read the image {path}: {problem}\nReplace it, or move it out.") from None


def _warn_of_image(path: str, fault: str) -> None:
    """Warn that an image loses content. Each epoch reads it again, so only the first few of a kind are named."""
    kind = fault[:12]  # the words before any number
    _times_named[kind] += 1
    if _times_named[kind] <= _MOST_NAMED:
        more = " Further such images are not named." if _times_named[kind] == _MOST_NAMED else ""
        console.warn(f"{path} {fault}{more}")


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
