"""From `data.*` to the training, validation and test splits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config import schema
from harness.config.settings import kind_of, options_of
from harness.data import cache, cifar10, fashion_mnist, order, signature, sources, synthetic
from harness.data.images import Images
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets

SIGNED_SAMPLES = 8


@dataclass(frozen=True)
class Split:
    source: sources.SampleSource
    indices: order.Order

    def __len__(self) -> int:
        return len(self.indices)

    def chosen(self, positions: order.Order) -> order.Order:
        return self.indices[np.asarray(positions) if isinstance(self.indices, np.ndarray) else positions]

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
        self.named[name] = Split(source, order.in_order(len(source)))

    def signatures(self) -> dict[str, list[signature.Signature]]:
        """Of a fixed few of the user's training samples, as far as they are the same each time that they are read."""
        if self.kind != "custom":
            return {}  # the fingerprint covers all their content
        source: Any = self.train.source
        count = len(source)
        chosen = np.linspace(0, count - 1, min(count, SIGNED_SAMPLES)).astype(np.int64)
        once, again = ([signature.of(source.sample(int(index))) for index in chosen] for _ in range(2))
        return {"train": once} if all(map(signature.agree, once, again)) else {}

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
        if not self.classes and len(self.train) > order.HUGE:
            raise InputError("data.train is too long to be searched for its classes. Give it a list named `classes`.")
        return self.classes or 1 + max(int(batch[1].max()) for batch in self._all())

    def _all(self) -> Iterator[Any]:
        for split in self.named.values():
            yield from split.source.batches(split.indices, order.Batching(len(split), 256).spans(), None)


def load(settings: dict[str, Any], seed: int, device: torch.device, modern: bool = True) -> Splits:
    """`modern` is false for a run that began with the first version of the data's rules."""
    kind = kind_of(settings)
    options = schema.GROUPS["data"][kind](**options_of(settings))
    splits, held_out_from = Splits(kind, options.root, device), None
    if isinstance(options, schema.OwnData):
        held_out_from = _add_own(splits, options, seed, modern)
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
        kept, held = order.hold_out(len(source), options.val_fraction, seed, modern)
        splits.named.update(train=Split(source, kept), val=Split(held_out_from or source, held))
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


def _add_own(splits: Splits, options: schema.OwnData, seed: int, modern: bool) -> sources.SampleSource | None:
    """Gives the training data as validation would batch it, if that is another way."""
    collate = targets.function("data.collate_fn", options.collate_fn, options.root)
    for_evaluation = targets.function("data.val_collate_fn", options.val_collate_fn, options.root) or collate
    source = functools.partial(
        sources.of_dataset, seed=seed, workers=options.workers, device=splits.device, own_generators=modern
    )
    held_out_from = None
    for name, node in {"train": options.train, "val": options.val, "test": options.test}.items():
        if node and node.get("_target_"):
            Seeder(seed, "dataset", name).reseed()
            try:
                dataset = targets.build(f"data.{name}", node, options.root)
            except FileNotFoundError as problem:
                raise InputError(f"Cannot build data.{name}: {problem}. Check its path and data.root.") from None
            splits.add(name, source(dataset, collate=collate if name == "train" else for_evaluation))
            if name == "train" and options.val_collate_fn:
                held_out_from = source(dataset, collate=for_evaluation)
            splits.fingerprint[f"length of data.{name}"] = len(dataset)
            if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
                splits.classes = splits.classes or len(classes)
        elif name == "train" or (node and node.keys() - {"_target_"}):
            raise InputError(f"data.{name} names no Dataset. Add data.{name}._target_=module.Name.")
    return held_out_from
