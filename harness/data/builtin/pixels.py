"""This module reads an image file of any mode as 8-bit RGB, and prepares it for a model.

It needs only Pillow and NumPy, so a copy of this file can prepare an exported model's inputs.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

# A preprocessing has these keys:
#   mode            "RGB" or "L"
#   fit             "crop" resizes the shorter side to `resize`, and "squash" both sides; each then cuts out the middle.
#                   "stretch" resizes both sides to `resize`, normalises, and then scales the whole image to `size`.
#   resize, size    in pixels; the model gets a square of `size`
#   interpolation   "nearest", "bilinear", "bicubic" or "lanczos"
#   mean, std       one value, or one for each channel, for pixels from 0 to 1
#   ranges          the values that become black and white in "integer" and "float" images of more than 8 bits.
#                   If it is None, such images are cut to 8 bits and transparency is dropped, as in older runs.
Preprocessing = dict[str, Any]
Ranges = Mapping[str, list[float]]
Warn = Callable[[str, str], None]  # takes a file's path, and what is wrong with that file

_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # floats up to 1, and 8, 10, 12, 14 and 16 bits


def _python_warning(path: str, fault: str) -> None:
    warnings.warn(f"{path} {fault}", stacklevel=2)


def prepare(path: str, preprocessing: Preprocessing) -> np.ndarray:
    """Return an image file as the model's input: float32 values of (channel, row, column)."""
    image = read(path, preprocessing["ranges"]).convert(preprocessing["mode"])
    resize = preprocessing["resize"]
    size = preprocessing["size"]
    resampling = Image.Resampling[preprocessing["interpolation"].upper()]
    if preprocessing["fit"] == "crop":
        shorter = min(image.size)
        image = image.resize((resize * image.width // shorter, resize * image.height // shorter), resampling)
    else:
        image = image.resize((resize, resize), resampling)
    if preprocessing["fit"] != "stretch":
        left = round((image.width - size) / 2)
        top = round((image.height - size) / 2)
        image = image.crop((left, top, left + size, top + size))
    values = (np.atleast_3d(np.asarray(image)) / 255 - preprocessing["mean"]) / preprocessing["std"]
    channels = values.transpose(2, 0, 1).astype(np.float32)
    return np.stack([np.asarray(Image.fromarray(channel).resize((size, size), resampling)) for channel in channels])


def read(path: str, ranges: Ranges | None, warn: Warn = _python_warning, upright: bool = True) -> Image.Image:
    """Read an image file as RGB, and warn if that loses content. With `upright`, it is turned as its EXIF data says.

    `ranges` gives the values that become black and white in grey images of more than 8 bits, as in
    `{"integer": [0, 4095]}`. None asks for the reading of older runs, which keeps only the upper 8 of 16 bits and
    drops transparency.
    """
    with Image.open(path) as opened:
        has_deep_colour = opened.mode.startswith("RGB") and any(";16" in str(tile[3]) for tile in opened.tile)
        if getattr(opened, "is_animated", False) and opened.format != "MPO":  # a camera's further frames are previews
            warn(path, "has several frames, and only the first is read. Save each frame as a file of its own.")
        image = ImageOps.exif_transpose(opened) if upright else opened
        if ranges is None:
            return _cut_to_rgb(path, image, warn)
        if kind := _deep_kind(image):
            return _scaled_to_bytes(path, np.asarray(image), ranges.get(kind), warn).convert("RGB")
        converted = _on_background(image.convert("RGBA")) if _has_alpha(image) else image.convert("RGB")
        if has_deep_colour and np.asarray(converted).max() < 16:
            warn(path, "has 16-bit colours, and is nearly black in the upper 8 bits that are read. Save it with 8.")
        return converted


def ranges_of(paths: Iterable[str]) -> dict[str, list[float]]:
    """Return the values that are to become black and white, for the integer and for the float images among these.

    One range serves all images of a kind, so that a darker image stays darker.
    """
    extremes: dict[str, list[float]] = {}
    for path in paths:
        try:
            with Image.open(path) as image:
                if kind := _deep_kind(image):
                    extremes.setdefault(kind, []).extend(_extremes(np.asarray(image)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            continue  # a bad file is named when it is read as a sample
    return {kind: _range_around(min(values), max(values)) for kind, values in extremes.items()}


def _deep_kind(image: Image.Image) -> str | None:
    """Return "integer" or "float" for a grey image of more than 8 bits, and None for any other."""
    return {"I": "integer", "F": "float"}.get(image.mode[0])


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest finite value."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _range_around(lowest: float, highest: float) -> list[float]:
    """Return the usual range that holds these values, such as 0 to 4095, or their own if they fill little of it."""
    white = next((white for white in _USUAL_WHITES if highest <= white), None)
    if white and lowest >= 0 and (highest - lowest >= white / 8 or highest == lowest):
        return [0.0, float(white)]
    return [lowest, highest if highest > lowest else lowest + 1]


def _scaled_to_bytes(path: str, values: np.ndarray, limits: list[float] | None, warn: Warn) -> Image.Image:
    """Map the values between two limits to 8-bit grey. Without limits, the image's own values decide."""
    lowest, highest = _extremes(values)
    if limits is None:
        limits = _range_around(lowest, highest)
        warn(path, f"has more than 8 bits, unlike the other images. It is read from {limits[0]:g} to {limits[1]:g}.")
    black, white = limits
    if not np.isfinite(values).all():
        warn(path, "has pixels that are not finite, which are read as black or white.")
    levels = np.nan_to_num((values.astype(np.float64) - black) * (256 / (white - black)))
    grey = levels.clip(0, 255).astype(np.uint8)
    is_clipped = np.mean((levels < -8) | (levels > 264)) > 0.01
    if is_clipped or (highest > lowest and grey.min() == grey.max()):
        warn(
            path,
            f"has values from {lowest:g} to {highest:g}, and loses content in the range of the training images, "
            f"{black:g} to {white:g}. Save all images on one scale.",
        )
    return Image.fromarray(grey)


def _has_alpha(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def _on_background(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if all that it shows is nearly white."""
    if image.getchannel("A").getextrema() == (255, 255):
        return image.convert("RGB")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.asarray(on_white).min() < 224:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


def _cut_to_rgb(path: str, image: Image.Image, warn: Warn) -> Image.Image:
    """Convert an image as older runs did: integers lose their lower 8 bits, and transparency is dropped."""
    is_transparent = _has_alpha(image) and np.asarray(image.convert("RGBA"))[..., 3].min() < 255
    if is_transparent or _deep_kind(image):
        warn(path, "is transparent or has more than 8 bits, which this run cannot read. Save it as plain RGB.")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
