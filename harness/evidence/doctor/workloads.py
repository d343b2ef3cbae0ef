"""These are the models and the generated data that the full test trains, beside the built-in ones."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

VOCABULARY = 256
CLASSES = 4
DROPOUT = 0.1
_HEADS = 4


def tokens(count: int, length: int) -> Dataset:
    """Return random sequences of tokens, each with its next tokens."""
    drawn = torch.randint(VOCABULARY, (count, length + 1), generator=torch.Generator().manual_seed(0))
    return TensorDataset(drawn[:, :-1], drawn[:, 1:])


class Transformer(nn.Module):
    """This language model has causal attention with dropout, by whichever fused kernel PyTorch picks."""

    def __init__(self, width: int, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(inputs)))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.projection(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        dropout = DROPOUT if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Lstm(nn.Module):
    """This language model has dropout between stacked LSTM layers, for which cuDNN keeps a random state of its own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=DROPOUT, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(inputs))[0])


class Masks(Dataset):
    """This dataset has images with a class for each pixel. Its augmentation draws from every global generator."""

    def __init__(self, count: int, size: int) -> None:
        self._images = torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self._images[index]
        classes = (image > 0).sum(0)
        classes[: index % 3] = -100  # which the loss ignores
        return image * random.uniform(0.9, 1.1) + np.random.rand() * torch.randn_like(image) / 10, classes


class Segmenter(nn.Module):
    """This model pads, pools and resizes with kernels that CUDA refuses under determinism, as does its loss."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, padding_mode="reflect"), nn.ReLU())
        self.head = nn.Conv2d(3 * width, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        means = F.interpolate(F.adaptive_avg_pool2d(features, 7), images.shape[2:], mode="bicubic")
        peaks = F.interpolate(F.adaptive_max_pool2d(features, 3), images.shape[2:], mode="bilinear")
        return self.head(torch.cat([features, means, peaks], 1))
