"""Ordinary models that CUDA refuses under deterministic algorithms."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

import mine

IGNORED = 255


class Masks(mine.Samples):
    """Images with a class for each pixel, and a border that does not count."""

    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        classes = (self.images[index] > 1).sum(0)
        classes[: index % 3] = IGNORED
        return image, classes


class Segmenter(nn.Module):
    """A small PSPNet."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.Dropout(0.1))
        self.mix = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3))
        self.peak = nn.AdaptiveMaxPool2d(1)
        self.head = nn.Conv2d(12, 4, 1)

    def forward(self, x):
        x = self.mix(self.stem(x)).relu()
        coarse = F.interpolate(adaptive_avg_pool2d(x, 3), x.shape[2:], mode="bicubic")
        peaks = F.interpolate(self.peak(x), x.shape[2:], mode="bilinear")
        return self.head(torch.cat([x, coarse, peaks], 1))


class Segment(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1, 2, 0.5, 3]), ignore_index=IGNORED, label_smoothing=0.1)

    def loss(self, model, batch, objective):
        return {"loss": self.criterion(model(batch[0]), batch[1])}

    def evaluate(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], ignore_index=IGNORED).expand(len(batch[0]))}


def torchvisions(name):
    """torchvision's model with its own layers, but with a narrow classifier, since the real one has 200 MB or more."""
    import torchvision

    linear = nn.Linear.__init__

    def narrow(layer, inputs, outputs):
        linear(layer, *(8 if size == 4096 else size for size in (inputs, outputs)))

    with mock.patch.object(nn.Linear, "__init__", narrow):
        model = torchvision.models.get_model(name, weights=None, num_classes=4)
    return nn.Sequential(nn.Upsample(size=64 if name == "alexnet" else 32), model)


class Warp(nn.Module):
    def __init__(self, on_cpu=False):
        super().__init__()
        self.on_cpu = on_cpu

    def forward(self, x):
        grid = x[:, :2].permute(0, 2, 3, 1).tanh()
        if self.on_cpu:
            return F.grid_sample(x.cpu(), grid.cpu(), align_corners=False).to(x.device)
        return F.grid_sample(x, grid, align_corners=False)


class Unpool(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.MaxUnpool2d(2)

    def forward(self, x):
        return self.up(*F.max_pool2d(x, 2, return_indices=True))


class Median(nn.Module):
    def __init__(self, in_training=False):
        super().__init__()
        self.in_training = in_training

    def forward(self, x):
        return x - x.median(1, keepdim=True).values if self.training == self.in_training else x


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.sums = nn.EmbeddingBag(2, 1, mode="sum")
        self.maxima = nn.EmbeddingBag(2, 1, mode="max")

    def forward(self, x):
        tokens = (x[:, 0, 0] > 0).long()
        return x + (self.sums(tokens) + self.maxima(tokens))[:, :, None, None]


def around(layer, **options):
    block = nn.Sequential(nn.ReLU(), globals()[layer](**options))
    return nn.Sequential(nn.Conv2d(3, 3, 1), block, nn.Flatten(), nn.Linear(192, 4))


class Transcribe:
    def loss(self, model, batch, objective):
        scores = model(batch[0]).log_softmax(1).expand(3, -1, -1)
        count = len(batch[1])
        return {"loss": F.ctc_loss(scores, batch[1].clamp(min=1), [3] * count, [1] * count)}

    def evaluate(self, model, batch):
        return {"loss": model(batch[0])}


def compile_without_inductor():
    """Inductor has no code for the simulated device. This backend runs the traced graph, which has no layers either."""
    torch.compile = functools.partial(torch.compile, backend="eager")
