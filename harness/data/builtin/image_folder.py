"""`data=image_folder`: images of any size, read and augmented one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate
from torchvision.transforms import v2

from harness.config.groups import ImageFolder
from harness.data.builtin import folders
from harness.runtime import console
from harness.runtime.errors import InputError


class Pictures(Dataset):
    def __init__(self, paths: list[str], targets: list[int], transform: Callable[[Any], torch.Tensor]) -> None:
        self.paths, self.targets, self.transform = paths, targets, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(folders.open_image(self.paths[index])), self.targets[index]


def listed(root: Path) -> tuple[list[str], dict[str, tuple[list[str], list[int]]]]:
    """The classes, and for each split that is there, its paths and their labels."""
    found = {
        name: listing for name in ("train", "val", "test") if (listing := folders.listing(root / name, nested=True))
    }
    if "train" not in found:
        raise InputError(f"{root / 'train'} has no images. Point data.root at a folder with train/<class>/ in it.")
    for other in ("valid", "validation"):
        if "val" not in found and (root / other).is_dir():
            raise InputError(f"{root} has a folder named {other}. Rename it to val, or move it out.")
    labels = {name: label for label, name in enumerate(found["train"])}
    for name, listing in found.items():
        if unknown := listing.keys() - labels.keys():
            raise InputError(f"{root / name} has classes that train lacks: {console.some(sorted(unknown))}.")
    return list(labels), {
        name: ([path for paths in one.values() for path in paths], [labels[key] for key in one for _ in one[key]])
        for name, one in found.items()
    }


def transform(options: ImageFolder, training: bool) -> Callable[[Any], torch.Tensor]:
    for name, values in {"mean": options.mean, "std": options.std}.items():
        if len(values) not in (1, 3):
            raise InputError(f"data.{name} has {len(values)} values. Give one, or three.")
    steps = [v2.Resize(options.size), v2.CenterCrop(options.size)]
    if training:
        steps = [v2.RandomResizedCrop(options.size, (options.min_area, 1))] if options.min_area < 1 else steps
        steps += [v2.RandomHorizontalFlip()] * options.flip
        steps += [v2.ColorJitter(*[options.color_jitter] * 3)] * bool(options.color_jitter)
        steps += [v2.RandAugment(magnitude=options.rand_augment)] * bool(options.rand_augment)
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(options.mean, options.std)]
    return v2.Compose(steps + [v2.RandomErasing(options.erase)] * (training and options.erase > 0))


class Mixing:
    """A collate function that applies mixup or cutmix, one of the two for each batch."""

    def __init__(self, options: ImageFolder, classes: int) -> None:
        kinds = {v2.MixUp: options.mixup, v2.CutMix: options.cutmix}
        self._mix = v2.RandomChoice([kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds.items() if alpha])

    def __call__(self, samples: list[Any]) -> list[torch.Tensor]:
        return list(self._mix(*default_collate(samples)))
