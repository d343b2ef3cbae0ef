"""This module holds the training, validation and test data, and works out shapes and classes from it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.data import order, signature, sources
from harness.data.builtin import cells
from harness.data.builtin.images import Images
from harness.data.builtin.tabular.tables import Table
from harness.runtime.errors import InputError
from harness.training import tasks
from harness.training.inputs.description import Description
from harness.training.inputs.micro_batches import MicroBatches, MicroBatching, first_batch
from harness.training.inputs.stream_splits import StreamSplit

SIGNED_SAMPLES = 8


@dataclass(frozen=True)
class Split:
    """This record is one split of data that can be read by index: a source, and which of its samples belong."""

    source: sources.SampleSource
    indices: order.Order

    def __len__(self) -> int:
        return len(self.indices)

    def chosen(self, positions: order.Order) -> order.Order:
        """Convert positions in this split to indices in its source.

        In both, a value past the length stands for a repeated draw of a sample.
        """
        if not isinstance(self.indices, np.ndarray) and not isinstance(positions, np.ndarray):
            return self.indices[positions]
        earlier_draws, positions = np.divmod(np.asarray(positions), len(self))
        return self.indices[positions] + earlier_draws * len(self.source)

    @property
    def length(self) -> int | None:
        return len(self)

    def load(
        self, micro_batching: MicroBatching, positions: order.Order, spans: Iterable[slice], epoch: int | None
    ) -> Iterator[MicroBatches]:
        """Yield this rank's micro-batches for each span of `positions`. `epoch` is None when evaluating."""
        yield from micro_batching.load(self.source, self.chosen(positions), spans, epoch)

    def whole(self, micro_batching: MicroBatching) -> Iterator[MicroBatches]:
        """Yield the whole split once, in order, as evaluation reads it."""
        spans = order.Batching(len(self), micro_batching.batch_size).spans()
        return self.load(micro_batching, order.in_order(len(self)), spans, None)

    def first(self, count: int) -> Any:
        """Return one batch of the split's first `count` samples, or of more if the collate function drops those."""
        return first_batch(lambda size: next(self.source.batches(self.indices, [slice(0, size)], None)), count)


class Origin(NamedTuple):
    """This record says where a sample comes from."""

    number: int  # its index in the dataset or the table
    file: str | None = None  # its image, or the CSV file
    row: int | None = None  # in the CSV file, as a spreadsheet numbers it
    cells: dict[str, str] | None = None  # that row's text, by column


@dataclass
class Splits:
    """This record holds a run's splits by name, together with what was learnt while loading them."""

    kind: str
    root: str
    device: torch.device
    version: int  # the run's data_version, which keeps older runs' orders and splits as they were
    fingerprint: dict[str, Any] = field(default_factory=dict)  # by which a resume recognises the data
    classes: list[str] | None = None
    encoding: cells.Encoding | None = None
    target_scale: list[float] | None = None
    table: dict[str, Any] | None = None
    image: dict[str, Any] | None = None
    text: Table | None = None  # the cells of the CSV file
    named: dict[str, Any] = field(default_factory=dict)
    plain_source: sources.SampleSource | None = None  # the training data as validation reads it, if that differs

    @property
    def train(self) -> Any:
        """Return the training split, which is a `Split` or a `StreamSplit`."""
        return self.named["train"]

    @property
    def streams(self) -> bool:
        """Return whether the training data is a stream."""
        return isinstance(self.train, StreamSplit)

    def add(self, name: str, source: sources.SampleSource) -> None:
        """Add a split that is made of all the source's samples."""
        if not len(source):
            raise InputError(f"data.{name} has no samples. Check its arguments and data.root.")
        self.named[name] = Split(source, order.in_order(len(source)))

    def origin(self, name: str, position: int) -> Origin:
        """Return where a split's sample comes from. `position` counts in the order in which evaluation reads it."""
        split = self.named[name]
        if isinstance(split, StreamSplit):
            return Origin(position)
        index = int(np.asarray(split.indices[position : position + 1])[0])
        if self.text:
            row_cells = {column: texts[index] for column, texts in self.text.columns.items()}
            return Origin(index, str(self.text.path), self.text.rows[index], row_cells)
        return Origin(index, split.source.dataset.paths[index] if self.kind == "image_folder" else None)

    def signatures(self) -> dict[str, list[signature.Signature]]:
        """Return signatures of a few fixed training samples, by which a resume notices that the data has changed.

        The result is empty if those samples differ from one reading to the next, or if the data needs no such check.
        """
        if self.kind not in ("custom", "image_folder") or self.streams:
            return {}  # the fingerprint covers all their content, and a stream is checked at the seam
        source: Any = self.plain_source or self.train.source
        count = len(source)
        chosen = np.linspace(0, count - 1, min(count, SIGNED_SAMPLES)).astype(np.int64)
        once = [signature.of(source.sample(int(index))) for index in chosen]
        again = [signature.of(source.sample(int(index))) for index in chosen]
        return {"train": once} if all(map(signature.agree, once, again)) else {}

    def set_channels_last(self, wanted: bool) -> None:
        """Make the built-in image sources give their batches in channels_last format, or stop doing so."""
        for split in self.named.values():
            if isinstance(split, Split) and isinstance(split.source, Images):
                split.source.channels_last = wanted

    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `(inputs, target)` for a batch of one sample, from which built-in models and tasks learn sizes."""
        batch = self.train.first(1)
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
            raise InputError(
                "The built-in models and tasks need samples of (input, target), as tensors or numbers. "
                "For other samples use model=custom and task=custom."
            )
        return batch[0], batch[1]

    def describe(self, sized: bool) -> Description:
        """Return the data's description. With `sized`, it includes the shapes that a built-in model needs."""
        learnt = Description(classes=self.classes, encoding=self.encoding, table=self.table, image=self.image)
        if not sized:
            return learnt
        shape, outputs = self._sizes
        return dataclasses.replace(learnt, shape=shape, outputs=outputs, target_scale=self.target_scale)

    @functools.cached_property
    def _sizes(self) -> tuple[list[int], int]:
        """Return the shape of one input, and the number of outputs that the targets call for."""
        inputs, target = self.pair()
        if target.is_floating_point() and not self.has_classes():
            outputs = math.prod(target.shape)
        else:
            outputs = self._class_count()
        return list(inputs.shape[1:]), outputs

    def _class_count(self) -> int:
        if self.classes:
            return len(self.classes)
        return 1 + max(int(self._labels(split).max()) for split in self.named.values())

    def _first_target(self) -> torch.Tensor:
        batch = self.train.first(1)
        return tasks.target_of(batch) if isinstance(batch, Mapping) else self.pair()[1]

    def has_classes(self) -> bool:
        """Return whether the targets are classes, and not quantities."""
        if self.kind == "image_folder":  # its labels are fractions under mixup
            return True
        return not self._first_target().is_floating_point()

    def labels(self) -> np.ndarray:
        """Return each training sample's class, from the dataset's `targets` if it has them, or else by reading it."""
        known = getattr(getattr(self.train.source, "dataset", None), "targets", None)
        labels = self._labels(self.train) if known is None else np.asarray(known)[np.asarray(self.train.indices)]
        if labels.ndim != 1 or labels.dtype.kind not in "iub":
            raise InputError("data.sampler needs one class for each sample, and this data has none. Use shuffle.")
        if len(labels) != len(self.train):
            raise InputError(
                "data.sampler needs each sample's class, and the collate function drops some samples. "
                "Give the dataset a list of all their classes, named `targets`."
            )
        return labels

    def _labels(self, split: Split) -> np.ndarray:
        """Read all of a split's labels. Where a sample has many, as in segmentation, keep each batch's largest."""
        if isinstance(split, StreamSplit) or len(split) > order.HUGE:
            raise InputError("This data cannot be searched for its classes. Give it a list of them, named `classes`.")
        if tensors := getattr(split.source, "tensors", None):
            return tensors[1].cpu().numpy()[np.asarray(split.indices)]
        # The spans are of one size, since a short last one might hold only samples that the collate function drops.
        edges = np.linspace(0, len(split), 2 + len(split) // 256).astype(int).tolist()
        batches = split.source.batches(split.indices, itertools.starmap(slice, itertools.pairwise(edges)), None)
        parts = [tasks.target_of(batch).cpu() for batch in batches]
        if parts[0].dim() != 1:
            parts = [part.flatten()[None, :].amax(1, keepdim=True) for part in parts]
        return torch.cat(parts).numpy()
