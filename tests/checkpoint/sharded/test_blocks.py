"""Format 2's checksum of a tensor, and the proof that shards cover it."""

import itertools

import pytest
import torch
import xxhash

from harness.checkpoint.sharded import blocks
from harness.runtime.errors import RunError


def cut_at(tensor, *rows):
    bounds = itertools.pairwise([0, *rows, len(tensor)])
    return [blocks.summarize(tensor[start:stop], start, tensor.shape) for start, stop in bounds]


@pytest.mark.parametrize("shape", [(10_001,), (301, 37), (7, 5000), (90, 3, 8, 8), (5, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_is_the_same_wherever_the_rows_are_cut(shape, dtype):
    tensor = torch.randn(shape, dtype=dtype)
    for cuts in (1, 2, 6, 63):
        rows = torch.randint(len(tensor) + 1, (cuts,)).sort().values.tolist()
        assert blocks.combine("x", cut_at(tensor, *rows)[::-1]) == blocks.describe(tensor)


def test_the_checksum_is_the_one_that_the_manual_defines():
    tensor = torch.arange(21_000.0).view(21, 1000)  # 4,000 bytes a row, so eight rows to a block
    hashes = [xxhash.xxh3_128_intdigest(tensor[8 * seed : 8 * seed + 8].numpy().tobytes(), seed) for seed in range(3)]
    assert int(blocks.describe(tensor)["checksum"], 16) == sum(hashes) % 2**128


def test_blocks_that_change_places_or_one_bit_change_the_checksum():
    tensor = torch.randn(4, 4096)
    flipped = tensor.clone()
    flipped.view(torch.int32)[3, -1] ^= 1
    assert len({blocks.describe(each)["checksum"] for each in (tensor, tensor[[1, 0, 2, 3]], flipped)}) == 3


def test_shards_that_miss_or_repeat_rows_or_have_another_shape_are_refused():
    tensor = torch.randn(9, 4)
    first, second, third = cut_at(tensor, 3, 6)
    wrong = {
        "lack row 3": [first, third],
        "lack row 6": [first, second],
        "hold row 3 twice": [first, second, second, third],
        "have 12 rows instead of 9": [first, second, blocks.summarize(tensor[3:], 6, (9, 4))],
        r"as float32\[9, 4\] and as float64": [first, second, blocks.summarize(tensor[6:].double(), 6, (9, 4))],
    }
    for message, summaries in wrong.items():
        with pytest.raises(RunError, match=message):
            blocks.combine("x", summaries)
    with pytest.raises(RunError, match="no part of"):
        blocks.summarize(tensor[:3, :2], 0, (9, 4))
