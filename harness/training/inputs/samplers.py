"""This module decides the order of the training samples in any epoch, as `data.sampler` says."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from harness.data import sampling
from harness.data.batches import Cursor, Draw, indexed
from harness.data.order import Batching, Order
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.inputs.splits import Splits

_DATASET_ARGUMENTS = ("data_source", "dataset")
_ENDLESS_BATCHES = 1 << 40  # a stream without a length is planned for as one epoch that never ends


def training(
    settings: dict[str, Any], data: Splits, seed: int, micro_batching: MicroBatching
) -> tuple[Batching, Draw, Callable[[int], Order] | None]:
    """Return `(batching, draw, order)` for the training data.

    `batching` cuts an epoch into batches, and `draw` loads them from any position. `order(epoch)` gives that epoch's
    sample indices, and is None for a stream.
    """
    if data.streams:
        samples = data.train.length or settings["batch_size"] * _ENDLESS_BATCHES
        batching = Batching(samples, settings["batch_size"], settings["drop_last"])
        return batching, data.train.draw(micro_batching), None
    batching, order = _epochs(settings, data, seed)
    return batching, indexed(batching, order, functools.partial(data.train.load, micro_batching)), order


def names(data: Splits, order: Callable[[int], Order], cursor: Cursor) -> str:
    """Name the samples of the step in progress for a message, by file or by index in the whole training data."""
    positions = np.asarray(order(cursor.epoch)[cursor.offset : cursor.offset + cursor.used])
    indices = (np.asarray(data.train.chosen(positions)) % len(data.train.source)).tolist()
    if data.kind == "image_folder":
        return f"the files {console.some((data.train.source.dataset.paths[index] for index in indices), 1024)}"
    return f"the samples {console.some(map(str, indices), 1024)}"


def _epochs(settings: dict[str, Any], data: Splits, seed: int) -> tuple[Batching, Callable[[int], Order]]:
    """Return how an epoch is cut into batches, and a function that gives any epoch's order of samples."""
    setting = settings["sampler"]
    count = len(data.train)
    if isinstance(setting, str):
        batching = Batching(count, settings["batch_size"], settings["drop_last"])
        if setting == "shuffle":
            return batching, lambda epoch: batching.order(seed, epoch, data.version > 1)
        labels = data.labels()
        return batching, lambda epoch: sampling.numbered(sampling.balanced(labels, seed, epoch), count)
    sampler = _build(setting, data, seed)

    def order(epoch: int) -> Order:
        # Asking for one more shows a sampler that gives too many, without hanging on an endless one.
        drawn = np.array([*itertools.islice(sampling.lazily(sampler, seed, epoch), len(sampler) + 1)])
        if (
            drawn.shape != (len(sampler),)
            or drawn.dtype.kind not in "iu"
            or not 0 <= drawn.min() <= drawn.max() < count
        ):
            raise InputError(
                f"data.sampler must give len(sampler) = {len(sampler)} indices, each from 0 to {count - 1}."
            )
        return sampling.numbered(drawn, count)

    return Batching(len(sampler), settings["batch_size"], settings["drop_last"]), order


def _build(node: dict[str, Any], data: Splits, seed: int) -> Any:
    """Build the user's sampler. If its first argument is a dataset or `labels`, pass it the training split's."""
    if "_target_" not in node:
        raise InputError("data.sampler has arguments, and names nothing. Add +data.sampler._target_=module.Name.")
    target = targets.locate("data.sampler._target_", node["_target_"])
    first = next(iter(inspect.signature(target).parameters), "")
    arguments: list[Any] = []
    if first == "labels" and first not in node:
        arguments = [data.labels()]
    elif first in _DATASET_ARGUMENTS and first not in node:
        source: Any = data.train.source
        whole = getattr(source, "dataset", None) or TensorDataset(*source.tensors)
        arguments = [whole if len(whole) == len(data.train) else Subset(whole, np.asarray(data.train.indices).tolist())]
    Seeder(seed, "sampler's set-up").reseed()
    sampler = targets.build("data.sampler", node, data.root, *arguments)
    if not hasattr(sampler, "__len__"):
        raise InputError(f"{node['_target_']} has no __len__, which the length of an epoch is taken from. Give it one.")
    return sampler
