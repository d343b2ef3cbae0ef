"""A model and a dataset of your own. Neither knows of the harness."""

import torch
from torch import nn
from torch.utils.data import Dataset


class Net(nn.Module):
    def __init__(self, width: int, arms: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(width, arms)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(points))


class Spirals(Dataset):
    """Points on the arms of a spiral, shaken anew each time they are read."""

    def __init__(self, count: int, arms: int) -> None:
        self.labels = torch.arange(count) % arms
        radius = torch.linspace(0.2, 2, count)
        angle = 2.5 * radius + 2 * torch.pi * self.labels / arms
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.points[index] + 0.1 * torch.randn(2), self.labels[index]
