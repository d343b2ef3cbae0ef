"""This module decides the order of the training samples in any epoch, as `data.sampler` says."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset, TensorDataset

from harness.data import sampling
from harness.data.batches import Cursor, Draw, indexed
from harness.data.order import Batching, Order
from harness.data.sampler_state import SamplerState
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.inputs.splits import Splits

SAMPLER_ENTRY = "_sampler"  # the name under which checkpoints hold the state of the user's sampler

_DATASET_ARGUMENTS = ("data_source", "dataset")
_ENDLESS_BATCHES = 1 << 40  # a stream without a length is planned for as one epoch that never ends


class Epochs(NamedTuple):
    """This record says which training batches each epoch has, and how to load them."""

    batching: Batching  # how an epoch is cut into batches
    draw: Draw  # loads the batches from any position
    order: Callable[[int], Order] | None = None  # gives an epoch's sample indices; None for a stream
    sampler_state: SamplerState | None = None  # what the user's own sampler carries from epoch to epoch


def training(settings: dict[str, Any], data: Splits, seed: int, micro_batching: MicroBatching) -> Epochs:
    """Return the epochs of the training data, for the `data.*` settings."""
    if data.streams:
        samples = data.train.length or settings["batch_size"] * _ENDLESS_BATCHES
        return Epochs(Batching(samples, settings["batch_size"], settings["drop_last"]), data.train.draw(micro_batching))
    sampler_state = None
    if isinstance(settings["sampler"], str):
        batching = Batching(len(data.train), settings["batch_size"], settings["drop_last"])
        order = _built_in_order(settings["sampler"], batching, data, seed)
    else:
        sampler = _build(settings["sampler"], data, seed)
        sampler_state = SamplerState(sampler)
        batching = Batching(len(sampler), settings["batch_size"], settings["drop_last"])
        order = functools.partial(_sampled_order, sampler, sampler_state, len(data.train), seed)
    draw = indexed(batching, order, functools.partial(data.train.load, micro_batching))
    return Epochs(batching, draw, order, sampler_state)


def names(data: Splits, order: Callable[[int], Order], cursor: Cursor) -> str:
    """Name the samples of the step in progress for a message, by file or by index in the whole training data."""
    positions = np.asarray(order(cursor.epoch)[cursor.offset : cursor.offset + cursor.used])
    indices = (np.asarray(data.train.chosen(positions)) % len(data.train.source)).tolist()
    if data.kind == "image_folder":
        return f"the files {console.some((data.train.source.dataset.paths[index] for index in indices), 1024)}"
    return f"the samples {console.some(map(str, indices), 1024)}"


def _built_in_order(name: str, batching: Batching, data: Splits, seed: int) -> Callable[[int], Order]:
    """Return the function that gives any epoch's order of samples, for the sampler "shuffle" or "balanced"."""
    if name == "shuffle":
        return lambda epoch: batching.order(seed, epoch, data.version > 1)
    labels = data.labels()
    return lambda epoch: sampling.numbered(sampling.balanced(labels, seed, epoch), len(data.train))


def _sampled_order(sampler: Any, state: SamplerState, count: int, seed: int, epoch: int) -> Order:
    """Draw an epoch's order from the user's sampler, and check that it holds indices of the `count` samples."""
    state.begin_epoch(sampler, epoch)
    # Asking for one more shows a sampler that gives too many, without hanging on an endless one.
    drawn = np.array([*itertools.islice(sampling.seeded_items(sampler, seed, epoch), len(sampler) + 1)])
    if drawn.shape != (len(sampler),) or drawn.dtype.kind not in "iu" or not 0 <= drawn.min() <= drawn.max() < count:
        raise InputError(f"data.sampler must give len(sampler) = {len(sampler)} indices, each from 0 to {count - 1}.")
    return sampling.numbered(drawn, count)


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
