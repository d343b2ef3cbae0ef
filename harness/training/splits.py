"""From `data.*` to the training, validation and test splits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config import schema
from harness.config.settings import kind_of, options_of
from harness.data import cache, cifar10, fashion_mnist, order, sources, synthetic
from harness.data.images import Images
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets


@dataclass(frozen=True)
class Split:
    source: sources.SampleSource
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, count: int) -> Any:
        return next(self.source.batches(self.indices, [slice(0, count)], None))


@dataclass
class Splits:
    kind: str
    root: str
    device: torch.device
    fingerprint: dict[str, Any] = field(default_factory=dict)
    classes: int | None = None
    named: dict[str, Split] = field(default_factory=dict)

    @property
    def train(self) -> Split:
        return self.named["train"]

    def add(self, name: str, source: sources.SampleSource) -> None:
        if not len(source):
            raise InputError(f"data.{name} has no samples. Check its arguments and data.root.")
        self.named[name] = Split(source, np.arange(len(source)))

    def set_channels_last(self, wanted: bool) -> None:
        for split in self.named.values():
            if isinstance(split.source, Images):
                split.source.channels_last = wanted

    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A batch of one sample, from which the built-in models and tasks learn their sizes."""
        batch = self.train.first(1)
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
            raise InputError(
                "The built-in models and tasks need samples of (input, target), as tensors or numbers. "
                "For other samples use model=custom and task=custom."
            )
        return batch[0], batch[1]

    def outputs(self) -> int:
        """The number of classes, or of values in a target."""
        if (target := self.pair()[1]).is_floating_point():
            return math.prod(target.shape)
        return self.classes or 1 + max(int(batch[1].max()) for batch in self._all())

    def _all(self) -> Iterator[Any]:
        for split in self.named.values():
            yield from split.source.batches(split.indices, order.Batching(len(split), 256).spans(), None)


def load(settings: dict[str, Any], seed: int, device: torch.device) -> Splits:
    kind = kind_of(settings)
    options = schema.GROUPS["data"][kind](**options_of(settings))
    splits = Splits(kind, options.root, device)
    if isinstance(options, schema.OwnData):
        _add_own(splits, options, seed)
    elif isinstance(options, schema.Images):
        _add_images(splits, options, seed)
    else:
        _add_generated(splits, options, seed)
    if options.workers and kind != "custom":
        console.say(f"data.workers has no effect on data={kind}, which is batched on the device.")
    if options.val_fraction:
        if "val" in splits.named:
            key = "data.val._target_=null" if kind == "custom" else "data.val_samples=0"
            raise InputError(f"This data has a validation split already. Drop data.val_fraction, or add {key}.")
        source = splits.train.source
        kept, held = order.hold_out(len(source), options.val_fraction, seed)
        splits.named.update(train=Split(source, kept), val=Split(source, held))
    return splits


def _add_generated(splits: Splits, options: Any, seed: int) -> None:
    if isinstance(options, schema.Ring):
        made = {"train": synthetic.ring(options, seed)}
    else:
        counts = {"train": options.samples, "val": options.val_samples}
        made = {name: synthetic.regression(options, seed, name, count) for name, count in counts.items() if count}
    splits.fingerprint["content"] = cache.fingerprint(one.numpy() for pair in made.values() for one in pair)
    for name, tensors in made.items():
        splits.add(name, sources.TensorSource(*(tensor.to(splits.device) for tensor in tensors)))


def _add_images(splits: Splits, options: schema.Images, seed: int) -> None:
    reader = cifar10 if splits.kind == "cifar10" else fashion_mnist
    found = {name: one for name, one in vars(reader.load(Path(options.root).expanduser(), options.url)).items() if one}
    content = cache.fingerprint(array for one in found.values() for array in (one.pixels, one.labels))
    splits.fingerprint["content"], splits.classes = content, 1 + max(int(one.labels.max()) for one in found.values())
    for name, labelled in found.items():
        splits.add(name, Images(labelled, options, seed, splits.device))


def _add_own(splits: Splits, options: schema.OwnData, seed: int) -> None:
    collate = targets.locate("data.collate_fn", options.collate_fn) if options.collate_fn else None
    for name, node in {"train": options.train, "val": options.val, "test": options.test}.items():
        if node and node.get("_target_"):
            Seeder(seed, "dataset", name).reseed()
            try:
                dataset = targets.build(f"data.{name}", node, options.root)
            except FileNotFoundError as problem:
                raise InputError(f"Cannot build data.{name}: {problem}. Check its path and data.root.") from None
            splits.add(name, sources.of_dataset(dataset, seed, options.workers, collate, splits.device))
            splits.fingerprint[f"length of data.{name}"] = len(dataset)
            if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
                splits.classes = splits.classes or len(classes)
        elif name == "train" or (node and node.keys() - {"_target_"}):
            raise InputError(f"data.{name} names no Dataset. Add data.{name}._target_=module.Name.")
