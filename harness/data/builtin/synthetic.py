"""This module generates toy data from whole numbers and exact operations, so every machine gets the same bits."""

import math

import numpy as np
import torch

from harness.config import groups
from harness.runtime import seeding

_UNIT = 1024


def _normal(generator: np.random.RandomState, *shape: int) -> np.ndarray:
    """Draw integers that are nearly standard normal once divided by `_UNIT`. Each is a sum of 12 uniform ones."""
    total = np.zeros(shape, np.int32)
    for _ in range(12):
        total += generator.randint(-_UNIT // 2, _UNIT // 2 + 1, shape, np.int16)
    return total


def regression(options: groups.Synthetic, seed: int, split: str, count: int) -> list[torch.Tensor]:
    """Return `[inputs, targets]` for a split. The targets are noise, or the outputs of a fixed random network."""
    generator = seeding.generator(seed, "synthetic", split)
    inputs = _normal(generator, count, options.inputs)
    if options.targets == "noise":
        targets = _normal(generator, count, options.outputs) / _UNIT
    else:
        teacher = seeding.generator(seed, "synthetic", "teacher")
        width = 32
        first_layer = _normal(teacher, options.inputs, width)
        second_layer = _normal(teacher, width, options.outputs)
        # Sums of whole numbers below 2**53 are exact in any order.
        product = np.maximum(inputs.astype(float) @ first_layer, 0) @ second_layer
        targets = product / (_UNIT**3 * math.sqrt(options.inputs * width / 2))
    return [torch.from_numpy(inputs / _UNIT).float(), torch.from_numpy(targets).float()]


def ring(options: groups.Ring, seed: int) -> list[torch.Tensor]:
    """Return `[points, cluster numbers]` for small clusters that are evenly spaced around the unit circle."""
    generator = seeding.generator(seed, "ring")
    cluster = generator.randint(options.modes, size=options.samples, dtype=np.int64)
    angle = 2 * np.pi * cluster / options.modes
    centres = np.round(_UNIT * np.stack([np.cos(angle), np.sin(angle)], 1))
    points = (centres + _normal(generator, options.samples, 2) / 16) / _UNIT
    return [torch.from_numpy(points).float(), torch.from_numpy(cluster)]
