import errno
import os
import resource
from pathlib import Path

import pytest
import safetensors.torch
import torch

from harness.checkpoint import manifest, state_file
from harness.checkpoint.host_copy import HostCopy

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.int16, torch.float16, torch.bfloat16]
DTYPES += [torch.int32, torch.float32, torch.float64, torch.int64]


def written(tensors):
    copies = {name: HostCopy(one, False) for name, one in tensors.items()}
    for name, copy in copies.items():
        copy.fill(tensors[name], False)
    path = Path("state.safetensors")
    assert state_file.write(path, copies) == manifest.checksum(path)
    return path


@pytest.mark.parametrize("large", [0, state_file.BLOCK_BYTES // 2, state_file.BLOCK_BYTES // 2 + 1001])
def test_the_file_is_the_one_that_safetensors_writes(large):
    tensors = {f"{name}/{dtype}": (9 * torch.rand(3, 5)).to(dtype) for dtype in DTYPES for name in ('é"\n', "b", "a")}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "large": torch.rand(large)}
    assert written(tensors).read_bytes() == safetensors.torch.save(tensors)


def test_a_state_without_tensors_gives_a_file_too():
    assert safetensors.torch.load_file(written({})) == {}


def test_a_file_that_outgrows_its_limit_fails_for_that_reason():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (state_file.BLOCK_BYTES + 1001, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            written({"large": torch.rand(state_file.BLOCK_BYTES)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
