"""This module defines multilayer perceptrons, and a GAN that is made of two."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, dropout: float = 0.0, batch_norm: bool = False
) -> nn.Sequential:
    """Return a perceptron that flattens its input and has one ReLU layer for each width in `hidden`."""
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers.append(nn.Linear(inputs, width))
        if batch_norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Rescale(nn.Module):
    """This layer maps standardised outputs to the target's units, which weights would take very long to reach."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.std + self.mean


class Gan(nn.Module):
    """This model pairs a generator, which maps `latent` noise values to a sample, with a discriminator."""

    def __init__(self, features: int, latent: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.latent = latent
        self.generator = mlp(latent, hidden, features)
        self.discriminator = mlp(features, hidden, 1)
