"""The training, validation and test data, and what can be learnt from looking at it."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from harness.data import order, signature, sources
from harness.data.builtin import features
from harness.data.builtin.images import Images
from harness.runtime.errors import InputError
from harness.training import tasks
from harness.training.inputs.micro_batches import MicroBatches, MicroBatching
from harness.training.inputs.stream_splits import StreamSplit

SIGNED_SAMPLES = 8


@dataclass(frozen=True)
class Split:
    source: sources.SampleSource
    indices: order.Order

    def __len__(self) -> int:
        return len(self.indices)

    def chosen(self, positions: order.Order) -> order.Order:
        if not isinstance(self.indices, np.ndarray) and not isinstance(positions, np.ndarray):
            return self.indices[positions]
        again, first = np.divmod(np.asarray(positions), len(self))
        return self.indices[first] + again * len(self.source)

    @property
    def length(self) -> int | None:
        return len(self)

    def whole(self, sharing: MicroBatching) -> Iterator[MicroBatches]:
        return sharing.load(
            self, order.in_order(len(self)), order.Batching(len(self), sharing.batch_size).spans(), None
        )

    def first(self, count: int) -> Any:
        return next(self.source.batches(self.indices, [slice(0, count)], None))


@dataclass(frozen=True)
class Description:
    """What a model is built for, and what new inputs need. A checkpoint has it, so that the data need not be there."""

    shape: list[int] | None = None  # of one input
    outputs: int | None = None
    classes: list[str] | None = None
    encoding: features.Encoding | None = None  # of a table's columns
    target_scale: list[float] | None = None  # the mean and standard deviation of a table's quantity


@dataclass
class Splits:
    kind: str
    root: str
    device: torch.device
    version: int
    fingerprint: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    encoding: features.Encoding | None = None
    target_scale: list[float] | None = None
    named: dict[str, Any] = field(default_factory=dict)
    plain_source: sources.SampleSource | None = None  # the training data as validation reads it, if that differs

    @property
    def train(self) -> Any:
        """A Split, or a StreamSplit."""
        return self.named["train"]

    @property
    def streams(self) -> bool:
        return isinstance(self.train, StreamSplit)

    def add(self, name: str, source: sources.SampleSource) -> None:
        if not len(source):
            raise InputError(f"data.{name} has no samples. Check its arguments and data.root.")
        self.named[name] = Split(source, order.in_order(len(source)))

    def signatures(self) -> dict[str, list[signature.Signature]]:
        """Of a fixed few of the user's training samples, as far as they are the same each time that they are read."""
        if self.kind not in ("custom", "image_folder") or self.streams:
            return {}  # the fingerprint covers all their content, and a stream is checked at the seam
        source: Any = self.plain_source or self.train.source
        count = len(source)
        chosen = np.linspace(0, count - 1, min(count, SIGNED_SAMPLES)).astype(np.int64)
        once, again = ([signature.of(source.sample(int(index))) for index in chosen] for _ in range(2))
        return {"train": once} if all(map(signature.agree, once, again)) else {}

    def set_channels_last(self, wanted: bool) -> None:
        for split in self.named.values():
            if isinstance(split, Split) and isinstance(split.source, Images):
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

    def describe(self, sized: bool) -> Description:
        """`sized` asks for what a built-in model needs too."""
        return self._sized if sized else Description(classes=self.classes, encoding=self.encoding)

    @functools.cached_property
    def _sized(self) -> Description:
        inputs, target = self.pair()
        if target.is_floating_point() and not self.has_classes():
            outputs = math.prod(target.shape)
        else:
            outputs = len(self.classes or ()) or 1 + max(int(self._labels(one).max()) for one in self.named.values())
        return Description(list(inputs.shape[1:]), outputs, self.classes, self.encoding, self.target_scale)

    def _target(self) -> torch.Tensor:
        batch = self.train.first(1)
        return tasks.target_of(batch) if isinstance(batch, Mapping) else self.pair()[1]

    def has_classes(self) -> bool:
        return self.kind == "image_folder" or not self._target().is_floating_point()  # mixup's labels are fractions

    def labels(self) -> np.ndarray:
        """Of the training samples."""
        known = getattr(getattr(self.train.source, "dataset", None), "targets", None)
        labels = self._labels(self.train) if known is None else np.asarray(known)[np.asarray(self.train.indices)]
        if labels.ndim != 1 or labels.dtype.kind not in "iub":
            raise InputError("data.sampler needs one class for each sample, and this data has none. Use shuffle.")
        return labels

    def _labels(self, split: Split) -> np.ndarray:
        if isinstance(split, StreamSplit) or len(split) > order.HUGE:
            raise InputError("This data cannot be searched for its classes. Give it a list of them, named `classes`.")
        if tensors := getattr(split.source, "tensors", None):
            return tensors[1].cpu().numpy()[np.asarray(split.indices)]
        batches = split.source.batches(split.indices, order.Batching(len(split), 256).spans(), None)
        parts = [tasks.target_of(batch).cpu() for batch in batches]
        return torch.cat(
            parts if parts[0].dim() == 1 else [part.flatten()[None, :].amax(1, True) for part in parts]
        ).numpy()
