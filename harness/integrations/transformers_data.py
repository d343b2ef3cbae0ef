"""`TrainLoader` takes the place of the training loader that accelerate has prepared for a Trainer."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import (  # type: ignore[import-untyped]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
)
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from harness.data import loaders, streams
from harness.data.batches import Draw
from harness.integrations.attached_run import AttachedRun
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.script.batches import BatchOptions, DrawSettings, StreamSource


class TrainLoader:
    """A TrainLoader yields the batches that are left in the run's epoch, shared out among the ranks as accelerate does.

    The attributes of the prepared loader show through, for the callbacks that look at it.
    """

    def __init__(self, prepared: Any, run: AttachedRun, accelerator: Any) -> None:
        self._prepared = prepared
        self._accelerator = accelerator
        loader = _plain_loader(prepared)
        self._is_stream = streams.is_stream(loader.dataset)
        if self._is_stream and accelerator.num_processes > 1:
            self._batches = run.positioned(loader, _shared_stream(prepared, loader, accelerator))
        else:
            _require_indexed_support(prepared, loader, accelerator.num_processes)
            _expose_inner_sampler(loaders.sampler_of(loader), accelerator.num_processes)
            self._batches = run.positioned(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._prepared, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        for batch in self._batches:
            yield send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)

    def set_epoch(self, epoch: int) -> None:
        """Tell the dataset and the samplers which epoch begins. A stream is told by the source that reads it."""
        if not self._is_stream and hasattr(self._prepared, "set_epoch"):
            self._prepared.set_epoch(epoch)


def _plain_loader(prepared: Any) -> DataLoader:
    """Return the DataLoader inside accelerate's wrapper, or refuse a loader whose position cannot be set."""
    loader = prepared.base_dataloader if type(prepared) in (DataLoaderShard, DataLoaderDispatcher) else prepared
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"harness.attach does not support the {type(loader).__name__} that get_train_dataloader returns, which "
            "makes its batches in a way of its own. Return a plain DataLoader, or what accelerator.prepare makes of it."
        )
    return loader


def _require_indexed_support(prepared: Any, loader: DataLoader, ranks: int) -> None:
    if ranks > 1 and type(prepared) is DataLoaderDispatcher:
        raise InputError("harness.attach supports dispatch_batches=True only for a streaming dataset. Leave it unset.")
    if loader.persistent_workers and hasattr(loader.dataset, "set_epoch") and not streams.is_stream(loader.dataset):
        raise InputError(
            "harness.attach does not support dataloader_persistent_workers with a dataset that has set_epoch: the "
            "workers stay at the epoch in which they were started. Turn dataloader_persistent_workers off."
        )


def _expose_inner_sampler(sampler: Any, ranks: int) -> None:
    """Give accelerate's sampler for one rank the attributes by which the harness knows a distributed one."""
    if isinstance(sampler, BatchSamplerShard):
        sampler.sampler = sampler.batch_sampler  # so that the samplers within it are told the epoch, and are saved
        sampler.num_replicas = ranks  # so that all ranks draw one order, of which each takes its share


class _SharedStream(StreamSource):
    """A _SharedStream is seeded alike on all ranks, so that their shares of a shuffled stream do not overlap."""

    def draw(self, settings: DrawSettings) -> Draw:
        return super().draw(dataclasses.replace(settings, rank=0))


@dataclass(frozen=True)
class _CollateShare:
    """This collates one rank's share of the samples that all ranks have read for a batch."""

    collate: Callable[[list[Any]], Any]
    rank: int
    share: slice | None  # None if the stream gives this rank's samples alone

    def __call__(self, samples: list[Any]) -> Any:
        if self.share:  # an epoch's last batch is filled up by repeating it, so that no rank is left without samples
            samples = list(itertools.islice(itertools.cycle(samples), self.share.start, self.share.stop))
        # Without this, a collator that masks tokens would mask the same places on every rank.
        Seeder(int(torch.randint(1 << 31, ())), "share", self.rank).reseed()
        return self.collate(samples)


def _shared_stream(prepared: Any, loader: DataLoader, accelerator: Any) -> StreamSource:
    """Return the source of one rank's batches of a stream. Where rank 0 would read for all, every rank reads it."""
    if accelerator.split_batches or loader.batch_size is None:
        raise InputError(
            "harness.attach does not support split_batches, or a loader without a batch size, for a stream on several "
            "ranks. Give the stream single samples, and set per_device_train_batch_size."
        )
    stream: Any = loader.dataset
    size = loader.batch_size
    rank = accelerator.process_index
    share = None
    if type(prepared) is DataLoaderDispatcher or isinstance(stream, IterableDatasetShard):
        stream = stream.dataset if isinstance(stream, IterableDatasetShard) else stream
        share = slice(rank * size, (rank + 1) * size)
        size *= accelerator.num_processes
    options = BatchOptions(size, drop_last=loader.drop_last, collate_fn=_CollateShare(loader.collate_fn, rank, share))
    return _SharedStream(stream, options, loaders.worker_options(loader) | {"worker_init_fn": loader.worker_init_fn})
