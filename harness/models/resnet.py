"""This module defines ResNet-20 and ResNet-50.

ResNet-50 has the layers, names and initialisation of torchvision's, so weights pass between the two. It is written
out because torchvision has neither ResNet-20 nor the 3x3 stem, and its import adds 0.3 s to each start.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    """Return a block's skip connection: the identity, or a 1x1 projection if the block changes the shape."""
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class Basic(nn.Module):
    """This residual block has two 3x3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.relu_(self.bn1(self.conv1(x)))
        return F.relu_(self.bn2(self.conv2(y)).add_(self.downsample(x)))


class Bottleneck(nn.Module):
    """This residual block narrows to a quarter of its width for its one 3x3 convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1 = _conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.relu_(self.bn1(self.conv1(x)))
        y = F.relu_(self.bn2(self.conv2(y)))
        return F.relu_(self.bn3(self.conv3(y)).add_(self.downsample(x)))


def _resnet(
    stem: nn.Conv2d,
    pool: bool,
    block: Callable[[int, int, int], nn.Module],
    stages: Sequence[tuple[int, int]],
    outputs: int,
) -> nn.Sequential:
    """Assemble and initialise a residual network. Each of `stages` is a pair of (width, number of blocks)."""
    width = stem.out_channels
    layers = OrderedDict[str, nn.Module](conv1=stem, bn1=nn.BatchNorm2d(width), relu=nn.ReLU(inplace=True))
    if pool:
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for number, (stage_width, depth) in enumerate(stages, 1):
        first = block(width, stage_width, 1 if number == 1 else 2)
        layers[f"layer{number}"] = nn.Sequential(first, *(block(stage_width, stage_width, 1) for _ in range(depth - 1)))
        width = stage_width
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, outputs))
    model = nn.Sequential(layers)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return model


def resnet20(channels: int, outputs: int) -> nn.Sequential:
    """Return the ResNet-20 that is usual for CIFAR-10."""
    return _resnet(_conv(channels, 16, 3), False, Basic, [(16, 3), (32, 3), (64, 3)], outputs)


def resnet50(channels: int, outputs: int, stem: str) -> nn.Sequential:
    """Return a ResNet-50. The "imagenet" stem shrinks images fourfold, and any other keeps their size."""
    first = _conv(channels, 64, 7, 2) if stem == "imagenet" else _conv(channels, 64, 3)
    stages = [(256, 3), (512, 4), (1024, 6), (2048, 3)]
    return _resnet(first, stem == "imagenet", Bottleneck, stages, outputs)
