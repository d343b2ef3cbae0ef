"""A signature is a few numbers that tell one sample, or batch, from another, on any machine.

Whole numbers are hashed. Pixels and floats are not, since another CPU or JPEG library changes their last
bits: they are projected on a fixed random direction, and compared within a twentieth of their spread.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from harness.runtime import seeding, torch_private

MOST_PARTS = 16
MOST_VALUES = 1 << 16
TOLERANCE = 0.05

Signature = list[Any]


def of(sample: Any, text: bool = False) -> Signature:
    """Return the signature of a sample or a batch.

    Text counts only with `text`. In a dataset of files it may well be a path, which changes when the files move.
    """
    if isinstance(sample, Mapping):  # WebDataset adds paths to every sample
        sample = [value for key, value in sample.items() if key not in ("__url__", "__local_path__")]
    parts = torch_private.tree_leaves(sample)
    parts = parts[:: _stride(len(parts), MOST_PARTS)]
    return [_of_text(part) if text and isinstance(part, str | bytes) else _of_part(part) for part in parts]


def _stride(count: int, most: int) -> int:
    """Return the stride that picks at most `most` of `count` items."""
    return max(math.ceil(count / most), 1)


def _of_text(part: str | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(part.encode(errors="replace") if isinstance(part, str) else part)


def _of_part(part: Any) -> Any:
    """Return a hash of whole numbers, `[projection, tolerance]` for pixels and floats, or else the type's name."""
    if isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_complex():
        part = part.detach().flatten()[:: _stride(part.numel(), MOST_VALUES)].cpu()
        part = (part.float() if part.is_floating_point() else part).numpy()
    if isinstance(part, int | float | np.generic | np.ndarray) and np.asarray(part).dtype.kind in "biuf":
        values = np.ravel(part)[:MOST_VALUES]
        if values.dtype.kind in "bi":
            return xxhash.xxh3_64_hexdigest(values.astype("<i8").tobytes())
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
        signs = 2 * seeding.generator(0, "signature").randint(2, size=len(values)) - 1
        spread = np.linalg.norm(values - values.mean()) if len(values) > 1 else 0.0
        return [float(values @ signs), TOLERANCE * float(spread) + 1e-4 * float(np.linalg.norm(values))]
    return type(part).__name__


def agree(first: Signature, second: Signature) -> bool:
    """Return whether two signatures can be those of the same sample or batch."""
    return len(first) == len(second) and all(map(_parts_agree, first, second))


def _parts_agree(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        projection, tolerance = first
        return abs(projection - second[0]) <= tolerance
    return first == second
