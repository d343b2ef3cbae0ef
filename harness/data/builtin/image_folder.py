"""This module implements `data=image_folder`: images of any size, which are read and augmented one at a time."""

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
    """This dataset reads an image file and transforms it each time that the sample is asked for."""

    def __init__(self, paths: list[str], targets: list[int], transform: Callable[[Any], torch.Tensor]) -> None:
        self.paths, self.targets, self.transform = paths, targets, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(folders.open_image(self.paths[index])), self.targets[index]


def listed(root: Path) -> tuple[list[str], dict[str, tuple[list[str], list[int]]]]:
    """Return the class names, and the `(paths, labels)` of each split that has images under `root`."""
    listings = {name: folders.listing(root / name, nested=True) for name in ("train", "val", "test")}
    if not listings["train"]:
        raise InputError(f"{root / 'train'} has no images. Point data.root at a folder with train/<class>/ in it.")
    for misnamed in ("valid", "validation"):
        if not listings["val"] and (root / misnamed).is_dir():
            raise InputError(f"{root} has a folder named {misnamed}. Rename it to val, or move it out.")
    label_of = {class_name: label for label, class_name in enumerate(listings["train"])}
    splits = {}
    for name, by_class in listings.items():
        if unknown := by_class.keys() - label_of.keys():
            raise InputError(f"{root / name} has classes that train lacks: {console.some(sorted(unknown))}.")
        if by_class:
            paths = [path for class_paths in by_class.values() for path in class_paths]
            labels = [label_of[class_name] for class_name, class_paths in by_class.items() for _ in class_paths]
            splits[name] = paths, labels
    return list(label_of), splits


def transform(options: ImageFolder, training: bool) -> Callable[[Any], torch.Tensor]:
    """Return the function that turns a PIL image into a normalised tensor, with augmentation if it is for training."""
    for name, values in {"mean": options.mean, "std": options.std}.items():
        if len(values) not in (1, 3):
            raise InputError(f"data.{name} has {len(values)} values. Give one, or three.")
    if training and options.min_area < 1:
        steps = [v2.RandomResizedCrop(options.size, (options.min_area, 1))]
    else:
        steps = [v2.Resize(options.size), v2.CenterCrop(options.size)]
    if training and options.flip:
        steps.append(v2.RandomHorizontalFlip())
    if training and options.color_jitter:
        strength = options.color_jitter
        steps.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
    if training and options.rand_augment:
        steps.append(v2.RandAugment(magnitude=options.rand_augment))
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(options.mean, options.std)]
    if training and options.erase > 0:
        steps.append(v2.RandomErasing(options.erase))
    return v2.Compose(steps)


class Mixing:
    """This collate function applies mixup or cutmix. If both are on, it picks one at random for each batch."""

    def __init__(self, options: ImageFolder, classes: int) -> None:
        kinds = {v2.MixUp: options.mixup, v2.CutMix: options.cutmix}
        self._mix = v2.RandomChoice([kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds.items() if alpha])

    def __call__(self, samples: list[Any]) -> list[torch.Tensor]:
        return list(self._mix(*default_collate(samples)))
