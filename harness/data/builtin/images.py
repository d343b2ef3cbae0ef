"""This module keeps small images on the device as one uint8 tensor, and augments them a batch at a time."""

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
    """This record holds the decoded images of one split, and their class numbers."""

    pixels: np.ndarray  # uint8, as (image, row, column, channel)
    labels: np.ndarray


@dataclass(frozen=True)
class ImageSet:
    """This record holds a whole data set of decoded images."""

    train: Labelled
    test: Labelled | None
    classes: list[str] | None = None  # if the files name them


class Images:
    """This sample source makes batches of cropped, flipped and normalised images on the device."""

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
        # These are repeated along a whole row of pixels, since three values would be too few for the vector units.
        self._mean = (255 * torch.tensor(options.mean)).expand(self._side, channels).contiguous().to(device)
        self._std = (255 * torch.tensor(options.std)).expand(self._side, channels).contiguous().to(device)

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._pixels, self._labels

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[list]:
        """Yield `[images, labels]` for each span of `order`. They are augmented unless `epoch` is None."""
        earlier_draws, order = np.divmod(np.asarray(order), len(self))
        indices = torch.from_numpy(order).to(self._device)
        moves = None
        if epoch is not None and (self._options.crop or self._options.flip):
            moves = self._moves_of_epoch(epoch, order, is_repeat=earlier_draws > 0)
        size = self._size_in(epoch)
        for span in spans:
            pixels = self._pixels.index_select(0, indices[span])
            if moves is not None:
                pixels = self._augment(pixels, moves[span])
            yield [self._as_model_input(pixels, size), self._labels.index_select(0, indices[span])]

    def _size_in(self, epoch: int | None) -> int:
        """Return the side of the images in a training epoch, or in evaluation if `epoch` is None."""
        early_sizes = self._options.early_sizes
        return early_sizes[epoch] if epoch is not None and epoch < len(early_sizes) else self._options.size

    def _moves_of_epoch(self, epoch: int, order: np.ndarray, is_repeat: np.ndarray) -> torch.Tensor:
        """Return the crop and flip for each position in an epoch. An image that is drawn again gets new ones."""
        moves = self._draw_moves(len(self), "augmentation", epoch)[order]
        if self._options.flip == "alternate":
            moves[:, 2] = self._draw_moves(len(self), "augmentation", 0)[order, 2] ^ (epoch % 2)
        if is_repeat.any():
            moves[is_repeat] = self._draw_moves(int(is_repeat.sum()), "repeats", epoch)
        return torch.from_numpy(moves).to(self._device)

    def _draw_moves(self, count: int, *seed_labels: object) -> np.ndarray:
        """Draw `count` rows of (top of the crop, left of the crop, whether to mirror)."""
        generator = seeding.generator(self._seed, *seed_labels)
        corners = generator.randint(2 * self._options.crop + 1, size=(count, 2), dtype=np.int64)
        mirrored = generator.randint(2, size=(count, 1), dtype=np.int64)
        if not self._options.flip:
            mirrored[:] = 0
        return np.hstack([corners, mirrored])

    def _augment(self, pixels: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
        """Crop and mirror each image as its row of `moves` says, by picking first its rows and then its columns."""
        count, side, _, channels = pixels.shape
        margin = self._options.crop
        top, left, mirrored = moves[:, 0:1], moves[:, 1:2], moves[:, 2:3]
        offsets = torch.arange(side, device=self._device)
        rows = top + offsets
        columns = left + torch.where(mirrored > 0, side - 1 - offsets, offsets)
        if self._options.padding == "reflect":  # reflecting the indices saves making a padded copy
            padded = pixels
            rows = _reflected(rows - margin, side)
            columns = _reflected(columns - margin, side)
        else:
            padded = F.pad(pixels, (0, 0, margin, margin, margin, margin))
        padded_side = padded.shape[1]
        rows = torch.arange(count, device=self._device)[:, None] * padded_side + rows
        strips = padded.view(count * padded_side, padded_side * channels).index_select(0, rows.view(-1))
        picks = (columns[:, :, None] * channels + torch.arange(channels, device=self._device)).view(count, 1, -1)
        return strips.view(count, side, -1).gather(2, picks.expand(-1, side, -1)).view(pixels.shape)

    def _as_model_input(self, pixels: torch.Tensor, size: int) -> torch.Tensor:
        """Normalise and resize a batch of bytes, and return it as floats of (image, channel, row, column)."""
        images = pixels.float().sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)
        if size < self._side:
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        elif size > self._side:
            # `interpolate` would take 36 operators on a GPU, to have a deterministic gradient that is not needed here.
            images = torch.ops.aten.upsample_bilinear2d(images, [size, size], False, None)
        return images if self.channels_last else images.contiguous()


def _reflected(indices: torch.Tensor, side: int) -> torch.Tensor:
    """Fold pixel indices that lie beyond either edge of an image back into it, as a mirror would."""
    last = side - 1
    return last - (last - indices.abs()).abs()
