"""This module defines what a run can log besides numbers: `Image`, `Text` and `Histogram`.

Each copies its values when it is made, so the tensor may change afterwards. None draws a random number.
"""

import io
import math
from typing import Any

import numpy as np
import PIL.Image
import torch

from harness.runtime.errors import InputError

_CHANNELS = (1, 3, 4)
_GRID_GAP = 2  # pixels between the pictures of a batch


class Image:
    """An Image is one picture, or a batch of them laid out as a grid.

    `pixels` is a tensor or array with 1, 3 or 4 channels, first or last, a PIL image, or a matplotlib figure.
    `value_range` gives the values of black and white. Without it they are 0 and 1 for floats, and 0 and 255 for
    integers, unless some values lie outside that: then the least is black and the greatest white.
    """

    def __init__(self, pixels: Any, value_range: tuple[float, float] | None = None) -> None:
        if value_range is not None and not _is_range(value_range):
            raise InputError(f"An Image's value_range is (black, white), such as (-1, 1), and not {value_range!r}.")
        if hasattr(pixels, "savefig"):
            drawn = io.BytesIO()
            pixels.savefig(drawn, format="png")
            pixels = PIL.Image.open(drawn)
        is_pil = isinstance(pixels, PIL.Image.Image)
        if is_pil and not pixels.mode.startswith(("L", "I", "F")):
            pixels = pixels.convert("RGBA" if "A" in pixels.mode or "transparency" in pixels.info else "RGB")
        elif is_pil and pixels.mode == "LA":
            pixels = pixels.convert("RGBA")
        batch = _as_batch(_as_array(pixels, "Image"), channels_first=isinstance(pixels, torch.Tensor))
        self.pixels = _grid(_as_bytes(batch, value_range))  # uint8, of (height, width, channels)

    def png(self) -> bytes:
        """Return the picture as the content of a PNG file."""
        is_grey = self.pixels.shape[2] == 1
        file = io.BytesIO()
        PIL.Image.fromarray(self.pixels[:, :, 0] if is_grey else self.pixels).save(file, "PNG", compress_level=3)
        return file.getvalue()


class Text:
    """A Text is a string that is shown as it is: neither Markdown nor HTML means anything in it."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InputError(f"A Text needs a string, not this {type(text).__name__}. Decode it, or join its parts.")
        self.text = text


class Histogram:
    """A Histogram counts the values of a tensor, an array or a list in `bins` equal bins.

    NaN and infinite values are counted apart, as `non_finite`.
    """

    def __init__(self, values: Any, bins: int = 64) -> None:
        if type(bins) is not int or not 1 <= bins <= 512:  # W&B takes no more
            raise InputError(f"A Histogram has 1 to 512 bins, not {bins!r}.")
        array = _as_array(values, "Histogram").ravel()
        finite = array[np.isfinite(array)].astype(np.float64).clip(-1e300, 1e300)  # so that the span cannot overflow
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
        if low == high:
            margin = max(0.5, abs(low) / 1000)
            low, high = low - margin, high + margin
        counts, edges = np.histogram(finite, np.sort(np.linspace(low, high, bins + 1)))
        self.counts: list[int] = counts.tolist()
        self.edges: list[float] = edges.tolist()
        self.non_finite = array.size - finite.size


Media = Image | Text | Histogram


def _is_range(pair: Any) -> bool:
    try:
        black, white = map(float, pair)
    except (TypeError, ValueError):
        return False
    return math.isfinite(white - black) and black < white


def _as_array(values: Any, kind: str) -> np.ndarray:
    """Return real numbers as a NumPy array on the host. A list of tensors is stacked."""
    if hasattr(values, "full_tensor"):  # gathering it here would hang a script that logs on one rank only
        raise InputError(f"This {kind}'s tensor is sharded. Call full_tensor() on it, on every rank, and pass that.")
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
            values = torch.stack(list(values))
        if isinstance(values, torch.Tensor):
            tensor = values.detach().cpu().to_dense()
            is_narrow_float = tensor.is_floating_point() and tensor.dtype != torch.float64
            array = (tensor.float() if is_narrow_float else tensor).numpy()
        else:
            array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as problem:
        if isinstance(values, torch.Tensor) and isinstance(problem, RuntimeError):  # the device may be lost
            raise
        raise InputError(f"Cannot make a harness.{kind} of this: {problem}. Pass one tensor or array.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"A harness.{kind} needs real numbers, which this {type(values).__name__} does not hold.")
    return array


def _as_batch(array: np.ndarray, channels_first: bool) -> np.ndarray:
    """Return pictures as (count, height, width, channels). `channels_first` decides where both orders would fit."""
    if array.size and array.ndim == 2:
        return array[None, :, :, None]
    if array.size and array.ndim in (3, 4):
        batch = array if array.ndim == 4 else array[None]
        fits_first = batch.shape[1] in _CHANNELS
        fits_last = batch.shape[3] in _CHANNELS
        if fits_first and (channels_first or not fits_last):
            return batch.transpose(0, 2, 3, 1)
        if fits_last:
            return batch
        if array.ndim == 3:
            return array[:, :, :, None]
    raise InputError(
        f"Cannot make an Image of the shape {list(array.shape)}. Give it (height, width), the same with 1, 3 or 4 "
        "channels first or last, or a batch of those."
    )


def _as_bytes(batch: np.ndarray, value_range: tuple[float, float] | None) -> np.ndarray:
    """Scale pixel values to 0..255. NaN becomes black."""
    if batch.dtype == np.uint8 and value_range is None:
        return batch
    values = batch.astype(np.float64)
    black, white = map(float, value_range or (0, 255 if batch.dtype.kind in "iu" else 1))
    finite = values[np.isfinite(values)]
    if value_range is None and finite.size:
        least, greatest = finite.min(), finite.max()
        slack = 1e-3  # rounding may take a picture just past its range
        if least < greatest and (least < black - slack or greatest > white + slack):
            black, white = least, greatest
    scaled = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    return np.rint(255 * scaled).astype(np.uint8)


def _grid(batch: np.ndarray) -> np.ndarray:
    """Lay a batch of pictures out in a new array, row by row, in about a square."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    row_pitch = height + _GRID_GAP
    column_pitch = width + _GRID_GAP
    grid = np.full((rows * row_pitch - _GRID_GAP, columns * column_pitch - _GRID_GAP, channels), 255, np.uint8)
    for number, picture in enumerate(batch):
        top = number // columns * row_pitch
        left = number % columns * column_pitch
        grid[top : top + height, left : left + width] = picture
    return grid
