"""This module defines a wide, shallow network for 32 px images, after the design of Keller Jordan's airbench."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 2  # the side of the whitening layer's filters


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    """Return a 3x3 convolution that starts as the identity, in as many channels as it can."""
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:inputs])
    return conv


def _norm(width: int) -> nn.BatchNorm2d:
    """Return a BatchNorm layer that learns a shift but no scale."""
    norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm


def _block(inputs: int, width: int) -> nn.Sequential:
    """Return two convolutions, the first of which is followed by pooling that halves the image's side."""
    layers = OrderedDict[str, nn.Module](conv1=_conv(inputs, width), pool=nn.MaxPool2d(2), norm1=_norm(width))
    layers.update(gelu1=nn.GELU(), conv2=_conv(width, width), norm2=_norm(width), gelu2=nn.GELU())
    return nn.Sequential(layers)


def smallest_side(blocks: int) -> int:
    """Return the side of the smallest image that still has a pixel after the whitening layer and that many blocks."""
    return 2**blocks + PATCH - 1


def most_blocks(side: int) -> int:
    """Return how many blocks an image of that side allows. This is the inverse of `smallest_side`."""
    return (side - PATCH + 1).bit_length() - 1


class Airbench(nn.Module):
    """This classifier has a fixed whitening layer, one block for each of `widths`, and a linear head.

    In eval mode it averages over `views` of each image: 1 is the image alone, 2 adds its mirror image, and more adds
    two shifted copies of both.
    """

    def __init__(self, channels: int, outputs: int, widths: Sequence[int], views: int) -> None:
        super().__init__()
        self.views = views
        whitened = 2 * channels * PATCH**2
        self.whiten = nn.Conv2d(channels, whitened, PATCH, bias=False).requires_grad_(False)
        self.blocks = nn.Sequential(*map(_block, [whitened, *widths], widths))
        self.head = nn.Linear(widths[-1], outputs, bias=False)
        nn.init.normal_(self.head.weight)

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Set the first layer's filters so that they decorrelate the patches of these images.

        Each filter comes with its negative, so that the GELU after it loses nothing.
        """
        patches = F.unfold(images.cpu().double(), PATCH).transpose(0, 1).flatten(1)
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions / (variances + 5e-4).sqrt()).T.float()
        self.whiten.weight.copy_(torch.cat([filters, -filters]).reshape(self.whiten.weight.shape))

    def _logits(self, images: Tensor) -> Tensor:
        features = self.blocks(F.gelu(self.whiten(images)))
        if torch.compiler.is_compiling() and features.is_cpu and features.dtype != torch.float32:
            peaks = features.flatten(2).max(2).values  # there, the compiled gradient of `amax` is NaN
        else:
            peaks = features.amax((2, 3))
        return self.head(peaks) / self.head.in_features

    def forward(self, images: Tensor) -> Tensor:
        if self.training or self.views == 1:
            return self._logits(images)
        if self.views == 2:
            return self._both_ways(images)
        padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
        shifted = self._both_ways(padded[..., :-2, :-2]) + self._both_ways(padded[..., 2:, 2:])
        return self._both_ways(images) / 2 + shifted / 4

    def _both_ways(self, images: Tensor) -> Tensor:
        """Return the mean of the logits for the images and for their mirror images."""
        return (self._logits(images) + self._logits(images.flip(-1))) / 2
