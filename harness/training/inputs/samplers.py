"""From `data.*` to the training batches of any epoch."""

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

_DATASET = ("data_source", "dataset")


def training(
    settings: dict[str, Any], data: Splits, seed: int, sharing: MicroBatching
) -> tuple[Batching, Draw, Callable[[int], Order] | None]:
    """The last is the order of any epoch, unless the data is a stream."""
    if data.streams:  # one without a length is planned for as one epoch that never ends
        batching = Batching(
            data.train.length or settings["batch_size"] << 40, settings["batch_size"], settings["drop_last"]
        )
        return batching, data.train.draw(sharing), None
    batching, order = _epochs(settings, data, seed)
    return batching, indexed(batching, order, functools.partial(sharing.load, data.train)), order


def names(data: Splits, order: Callable[[int], Order], cursor: Cursor) -> str:
    """The samples of the step in progress: their files, or their indices in the whole training data."""
    positions = np.asarray(order(cursor.epoch)[cursor.offset : cursor.offset + cursor.used])
    indices = (np.asarray(data.train.chosen(positions)) % len(data.train.source)).tolist()
    if data.kind == "image_folder":
        return f"the files {console.some((data.train.source.dataset.paths[index] for index in indices), 1024)}"
    return f"the samples {console.some(map(str, indices), 1024)}"


def _epochs(settings: dict[str, Any], data: Splits, seed: int) -> tuple[Batching, Callable[[int], Order]]:
    """How an epoch is cut into batches, and the order of any epoch."""
    setting, count = settings["sampler"], len(data.train)
    if isinstance(setting, str):
        batching = Batching(count, settings["batch_size"], settings["drop_last"])
        if setting == "shuffle":
            return batching, lambda epoch: batching.order(seed, epoch, data.version > 1)
        labels = data.labels()
        return batching, lambda epoch: sampling.numbered(sampling.balanced(labels, seed, epoch), count)
    sampler = _build(setting, data, seed)

    def order(epoch: int) -> Order:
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
    """A sampler whose first argument is a dataset, or `labels`, is given that."""
    if "_target_" not in node:
        raise InputError("data.sampler has arguments, and names nothing. Add +data.sampler._target_=module.Name.")
    first = next(iter(inspect.signature(targets.locate("data.sampler._target_", node["_target_"])).parameters), "")
    given: list[Any] = []
    if first == "labels" and first not in node:
        given = [data.labels()]
    elif first in _DATASET and first not in node:
        source: Any = data.train.source
        whole = getattr(source, "dataset", None) or TensorDataset(*source.tensors)
        given = [whole if len(whole) == len(data.train) else Subset(whole, np.asarray(data.train.indices).tolist())]
    Seeder(seed, "sampler's set-up").reseed()
    if not hasattr(sampler := targets.build("data.sampler", node, data.root, *given), "__len__"):
        raise InputError(f"{node['_target_']} has no __len__, which the length of an epoch is taken from. Give it one.")
    return sampler
