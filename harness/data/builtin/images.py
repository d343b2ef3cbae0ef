"""Images that stay on the device as one uint8 tensor, and are augmented a batch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from harness.config import groups
from harness.data.order import Order
from harness.runtime import seeding
from harness.runtime.errors import InputError


@dataclass(frozen=True)
class Labelled:
    pixels: np.ndarray  # uint8, as (image, row, column, channel)
    labels: np.ndarray


@dataclass(frozen=True)
class ImageSet:
    train: Labelled
    test: Labelled | None
    classes: list[str] | None = None  # if the files name them


class Images:
    def __init__(self, source: Labelled, options: groups.Images, seed: int, device: torch.device) -> None:
        self.channels_last = False
        self._options, self._seed, self._device = options, seed, device
        _, self._side, _, channels = source.pixels.shape
        for name, values in {"mean": options.mean, "std": options.std}.items():
            if len(values) not in (1, channels):
                raise InputError(f"data.{name} has {len(values)} values. Give one, or one for each channel.")
        if options.crop >= self._side:
            raise InputError(f"data.crop={options.crop} would shift the image out of sight. Lower it.")
        self._pixels = torch.from_numpy(source.pixels).to(device)
        self._labels = torch.from_numpy(source.labels).long().to(device)
        # One value for each byte of an image's row: three alone would be too few for the vector units.
        self._mean, self._std = (
            (255 * torch.tensor(values)).expand(self._side, channels).contiguous().to(device)
            for values in (options.mean, options.std)
        )

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._pixels, self._labels

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[list]:
        again, order = np.divmod(np.asarray(order), len(self))  # how often each has been drawn before
        indices, moves = torch.from_numpy(order).to(self._device), None
        if epoch is not None and (self._options.crop or self._options.flip):
            drawn = self._moves(len(self), "augmentation", epoch)[order]
            if self._options.flip == "alternate":
                drawn[:, 2] = self._moves(len(self), "augmentation", 0)[order, 2] ^ (epoch % 2)
            if again.any():
                drawn[again > 0] = self._moves(int((again > 0).sum()), "repeats", epoch)
            moves = torch.from_numpy(drawn).to(self._device)
        for span in spans:
            pixels = self._pixels.index_select(0, indices[span])
            if moves is not None:
                pixels = self._augment(pixels, moves[span])
            yield [self._finish(pixels), self._labels.index_select(0, indices[span])]

    def _moves(self, count: int, *labels: object) -> np.ndarray:
        """For each image: the top and left of its crop, and whether it is mirrored."""
        draw = seeding.generator(self._seed, *labels)
        corners = draw.randint(2 * self._options.crop + 1, size=(count, 2), dtype=np.int64)
        mirrored = draw.randint(2, size=(count, 1), dtype=np.int64) * bool(self._options.flip)
        return np.hstack([corners, mirrored])

    def _augment(self, pixels: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
        count, side, _, channels = pixels.shape
        margin = self._options.crop
        along = torch.arange(side, device=self._device)
        rows, columns = moves[:, 0:1] + along, moves[:, 1:2] + torch.where(moves[:, 2:3] > 0, side - 1 - along, along)
        if self._options.padding == "reflect":
            wide, padded = side, pixels
            rows, columns = (side - 1 - (side - 1 - (one - margin).abs()).abs() for one in (rows, columns))
        else:
            wide, padded = side + 2 * margin, F.pad(pixels, (0, 0, margin, margin, margin, margin))
        rows = torch.arange(count, device=self._device)[:, None] * wide + rows
        strips = padded.view(count * wide, wide * channels).index_select(0, rows.view(-1))
        picks = (columns[:, :, None] * channels + torch.arange(channels, device=self._device)).view(count, 1, -1)
        return strips.view(count, side, -1).gather(2, picks.expand(-1, side, -1)).view(pixels.shape)

    def _finish(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.float().sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)
        if (size := self._options.size) < self._side:
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        elif size > self._side:
            # For a deterministic gradient, which is not needed here, `interpolate` would take 36 operators on a GPU.
            images = torch.ops.aten.upsample_bilinear2d(images, [size, size], False, None)
        return images if self.channels_last else images.contiguous()
