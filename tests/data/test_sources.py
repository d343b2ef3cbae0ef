import numpy as np
import torch

from harness.data import sources


class Summing(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randn(300_000).sum()


def test_a_large_sum_in_a_dataset_has_the_same_bits_with_and_without_workers():
    torch.set_num_threads(2)
    try:
        made = [next(sources.of_dataset(Summing(), 0, n).batches(np.arange(4), [slice(0, 4)], 0)) for n in (0, 1)]
    finally:
        torch.set_num_threads(1)
    assert torch.equal(*made)
