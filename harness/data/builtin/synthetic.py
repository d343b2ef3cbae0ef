"""Generated data. It is made of whole numbers and exact operations, so any machine makes the same."""

import math

import numpy as np
import torch

from harness.config import groups
from harness.runtime import seeding

_UNIT = 1024


def _normal(draw: np.random.RandomState, *shape: int) -> np.ndarray:
    """Nearly normal values, in 1,024ths: the sum of twelve uniform ones."""
    total = np.zeros(shape, np.int32)
    for _ in range(12):
        total += draw.randint(-_UNIT // 2, _UNIT // 2 + 1, shape, np.int16)
    return total


def regression(options: groups.Synthetic, seed: int, split: str, count: int) -> list[torch.Tensor]:
    draw = seeding.generator(seed, "synthetic", split)
    inputs = _normal(draw, count, options.inputs)
    if options.targets == "noise":
        targets = _normal(draw, count, options.outputs) / _UNIT
    else:
        teacher, width = seeding.generator(seed, "synthetic", "teacher"), 32
        first, second = _normal(teacher, options.inputs, width), _normal(teacher, width, options.outputs)
        # Sums of whole numbers below 2**53 are exact in any order.
        product = np.maximum(inputs.astype(float) @ first, 0) @ second
        targets = product / (_UNIT**3 * math.sqrt(options.inputs * width / 2))
    return [torch.from_numpy(inputs / _UNIT).float(), torch.from_numpy(targets).float()]


def ring(options: groups.Ring, seed: int) -> list[torch.Tensor]:
    draw = seeding.generator(seed, "ring")
    cluster = draw.randint(options.modes, size=options.samples, dtype=np.int64)
    angle = 2 * np.pi * cluster / options.modes
    centres = np.round(_UNIT * np.stack([np.cos(angle), np.sin(angle)], 1))
    points = (centres + _normal(draw, options.samples, 2) / 16) / _UNIT
    return [torch.from_numpy(points).float(), torch.from_numpy(cluster)]
