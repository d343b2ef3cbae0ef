from pathlib import Path

import numpy as np

from harness.data.builtin import fashion_mnist

from image_files import (
    LABELS,
    NOWHERE,
    PIXELS,
    as_idx,
)


def test_fashion_mnist_is_read_from_idx_files():
    found = fashion_mnist.load(as_idx(Path("fashion-mnist")).parent, NOWHERE)
    assert np.array_equal(found.test.pixels, PIXELS[50:, :28, :28, :1])
    assert np.array_equal(found.train.labels, LABELS[:50])
