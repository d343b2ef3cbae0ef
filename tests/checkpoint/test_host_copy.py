import math

import pytest
import torch

from harness.checkpoint import tree
from harness.checkpoint.host_copy import HostCopy


def copied(tensor):
    (copy := HostCopy(tensor, False)).fill(tensor, False)
    copy.put_channels_first()
    return copy


@pytest.mark.parametrize("shape", [(4, 3, 7, 7), (300, 64, 3, 3), (2, 5, 1, 3), (2, 3, 300, 300), (0, 4, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_channels_last_is_stored_in_the_plain_order(shape, dtype):
    plain = (200 * torch.rand(shape)).to(dtype)
    copy = copied(plain.contiguous(memory_format=torch.channels_last))
    assert torch.equal(copy.tensor, plain) and copy.describe() == tree.describe(plain)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_only_infinity_and_nan_are_not_finite(dtype):
    limits = torch.finfo(dtype)
    for value in (limits.max, limits.min, limits.tiny, -0.0, math.inf, -math.inf, math.nan, -math.nan):
        values = torch.randn(300_000, dtype=torch.float64)
        values[-1] = value
        assert copied(values.to(dtype)).is_finite() == math.isfinite(value), value


def test_the_copy_is_on_the_host_whatever_the_default_device():
    source = torch.rand(3)
    with torch.device("meta"):
        assert copied(source).describe() == tree.describe(source)
