from pathlib import Path

import pytest
import torch
from torch import nn

from harness.checkpoint import manifest

from support import checkpoints, own_loop


def test_every_flipped_bit_of_a_manifest_is_damage():
    own_loop(model := nn.Linear(4, 1), torch.optim.SGD(model.parameters(), 0.1), 1)
    path = checkpoints("run")[-1] / manifest.NAME
    content = path.read_bytes()
    for position in range(len(content)):
        for bit in range(8) if position < 80 else [position % 8]:
            path.write_bytes(content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :])
            with pytest.raises(manifest.Damaged):
                manifest.read(path.parent)


@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b'{"a":' * 500 + b"1" + b"}" * 500, None], ids=["open", "deep", "large"]
)
def test_a_manifest_beyond_any_real_size_is_refused(content):
    with open(manifest.NAME, "wb") as file:
        file.write(content) if content else file.truncate(1 << 30)
    with pytest.raises(manifest.Damaged, match="limit of"):
        manifest.read(Path())
