"""This module implements `data=image_folder`: images of any size, which are read and augmented one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate
from torchvision.transforms import v2

from harness.config.groups import ImageFolder
from harness.data.builtin import cells, folders, pixels
from harness.runtime import console
from harness.runtime.errors import InputError


class Pictures(Dataset):
    """This dataset reads an image file and transforms it each time that the sample is asked for."""

    def __init__(
        self,
        paths: list[str],
        targets: list[int],
        transform: Callable[[Any], torch.Tensor],
        ranges: pixels.Ranges | None,
    ) -> None:
        self.paths = paths
        self.targets = targets
        self.transform = transform
        self._ranges = ranges

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(folders.open_image(self.paths[index], self._ranges)), self.targets[index]


def listings(root: Path, all_formats: bool) -> dict[str, dict[str, list[str]]]:
    """Return the image paths by class, for each of train/, val/ and test/ that has any, and warn of other folders."""
    by_split = {name: folders.listing(root / name, True, all_formats) for name in ("train", "val", "test")}
    if not by_split["train"]:
        raise InputError(f"{root / 'train'} has no images. Point data.root at a folder with train/<class>/ in it.")
    for misnamed in ("valid", "validation"):
        if not by_split["val"] and (root / misnamed).is_dir():
            raise InputError(f"{root} has a folder named {misnamed}. Rename it to val, or move it out.")
    read = [root / name for name in by_split if (root / name).is_dir()]
    others = [path for path in sorted(root.iterdir()) if path.is_dir() and not any(map(path.samefile, read))]
    if unread := [path.name for path in others if folders.has_images(path)]:
        console.warn(f"Passing over {console.some(unread)} in {root}: only train, val and test are read.")
    return {name: by_class for name, by_class in by_split.items() if by_class}


def labelled(folder: Path, by_class: dict[str, list[str]], classes: list[str]) -> tuple[list[str], list[int]]:
    """Return a split's paths, and for each the position of its class among `classes`."""
    lookup = cells.Categories(classes, ".")
    paths: list[str] = []
    labels: list[int] = []
    for name, class_paths in by_class.items():
        label = lookup.index(name)
        if label is None:
            unknown = [other for other in by_class if lookup.index(other) is None]
            raise InputError(f"{folder} has classes that train lacks: {console.some(unknown)}.")
        paths += class_paths
        labels += [label] * len(class_paths)
    return paths, labels


def transform(image: pixels.Preprocessing, options: ImageFolder | None = None) -> Callable[[Any], torch.Tensor]:
    """Return the function that turns a PIL image into a normalised tensor. With `options`, it augments as they say."""
    interpolation = v2.InterpolationMode(image["interpolation"])
    if options and options.min_area < 1:
        steps = [v2.RandomResizedCrop(image["size"], (options.min_area, 1), interpolation=interpolation)]
    else:
        resized = [image["resize"]] * (2 if image["fit"] == "squash" else 1)
        steps = [v2.Resize(resized, interpolation), v2.CenterCrop(image["size"])]
    if options and options.flip:
        steps.append(v2.RandomHorizontalFlip())
    if options and options.color_jitter:
        strength = options.color_jitter
        steps.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
    if options and options.rand_augment:
        steps.append(v2.RandAugment(magnitude=options.rand_augment))
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(image["mean"], image["std"])]
    if options and options.erase > 0:
        steps.append(v2.RandomErasing(options.erase))
    return v2.Compose(steps)


class Mixing:
    """This collate function applies mixup or cutmix. If both are on, it picks one at random for each batch."""

    def __init__(self, options: ImageFolder, classes: int) -> None:
        kinds = {v2.MixUp: options.mixup, v2.CutMix: options.cutmix}
        self._mix = v2.RandomChoice([kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds.items() if alpha])

    def __call__(self, samples: list[Any]) -> list[torch.Tensor]:
        return list(self._mix(*default_collate(samples)))
