"""`Batches` is what `run.batches` returns. Behind it is one of three sources: indexed data, a loader or a stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Protocol

from torch.utils.data import DataLoader, default_collate

from harness.data import batches, loaders, sources, streams
from harness.data.batches import Draw
from harness.data.order import Batching
from harness.data.sampler_state import SamplerState
from harness.runtime.errors import InputError


@dataclass(frozen=True)
class BatchOptions:
    """BatchOptions are the arguments of `run.batches` that say how a dataset is cut into batches."""

    batch_size: int | None = None
    shuffle: bool | None = None
    drop_last: bool = False
    num_workers: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    shuffle_window: int | None = None


@dataclass(frozen=True)
class DrawSettings:
    """DrawSettings hold what a source needs to know of the run to draw the same batches in every attempt."""

    seed: int
    rank: int
    data_version: int
    sampler_state: SamplerState | None = None


class Source(Protocol):
    """A Source is one kind of data that `run.batches` takes."""

    batch_offset: int  # how far a full batch moves the position
    keeper: Any  # if not None, the `Draw` must outlive an epoch for as long as this same object is given

    def __len__(self) -> int:
        """Return the number of batches in an epoch, or raise TypeError if that is not known."""

    def fingerprint(self, ranks: int) -> dict[str, Any]:
        """Return what must stay the same throughout a run for a position to keep its meaning."""

    def draw(self, settings: DrawSettings) -> Draw:
        """Return the function that gives the rest of any epoch."""


class IndexedSource:
    """An IndexedSource shuffles and batches a map-style dataset."""

    keeper = None

    def __init__(self, dataset: Any, options: BatchOptions) -> None:
        sources.require_indexed(dataset)
        self._dataset = dataset
        self._options = options
        self.batch_offset = options.batch_size or 1
        self._batching()  # this refuses data that makes no batch

    def _batching(self) -> Batching:
        shuffle = self._options.shuffle is not False
        return Batching(len(self._dataset), self.batch_offset, self._options.drop_last, shuffle)

    def __len__(self) -> int:
        return self._batching().count()

    def fingerprint(self, ranks: int) -> dict[str, Any]:
        if ranks > 1:
            raise InputError("Under torchrun, give run.batches a DataLoader with a DistributedSampler.")
        return vars(self._batching())

    def draw(self, settings: DrawSettings) -> Draw:
        batching = self._batching()
        is_current = settings.data_version > 1
        samples = sources.of_dataset(
            self._dataset, settings.seed, self._options.num_workers, self._options.collate_fn, own_generators=is_current
        )
        return batches.indexed(
            batching, lambda epoch: batching.order(settings.seed, epoch, is_current), samples.batches, proved=True
        )


class LoaderSource:
    """A LoaderSource uses a DataLoader's own sampler, collate function and workers."""

    batch_offset = 1

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.keeper = loader if loader.persistent_workers else None

    def __len__(self) -> int:
        return len(self.loader)

    def fingerprint(self, ranks: int) -> dict[str, Any]:
        loader = self.loader
        dataset: Any = loader.dataset
        return {
            "size": loader.batch_size,
            "drop_last": loader.drop_last,
            "ranks": ranks,
            "samples": len(dataset) if hasattr(dataset, "__len__") else None,
            "samplers": [type(loader.batch_sampler).__name__, type(loader.sampler).__name__],
        }

    def draw(self, settings: DrawSettings) -> Draw:
        return loaders.LoaderDraws(self.loader, settings.seed, settings.rank, settings.sampler_state)


class StreamSource:
    """A StreamSource reads an iterable dataset as one sequence, whether or not it came inside a DataLoader."""

    def __init__(self, stream: Any, options: BatchOptions, workers: dict[str, Any]) -> None:
        self.keeper = stream  # its `Draw` remembers the state in which it was first seen
        self._options = options
        self._workers = workers
        self.batch_offset = options.batch_size or 1

    @staticmethod
    def of_loader(loader: DataLoader, shuffle_window: int | None) -> "StreamSource":
        """Take the stream out of a loader, along with the loader's settings."""
        collate = loader.collate_fn if loader.batch_size else _ReadyBatch(loader.collate_fn)
        options = BatchOptions(loader.batch_size, None, loader.drop_last, 0, collate, shuffle_window)
        workers = loaders.worker_options(loader) | {"worker_init_fn": loader.worker_init_fn}
        return StreamSource(loader.dataset, options, workers)

    def __len__(self) -> int:
        return Batching(len(self.keeper), self.batch_offset, self._options.drop_last).count()

    def fingerprint(self, ranks: int) -> dict[str, Any]:
        options = self._options
        return {
            "size": options.batch_size,
            "drop_last": options.drop_last,
            "ranks": ranks,
            "shuffle_window": options.shuffle_window,
        }

    def draw(self, settings: DrawSettings) -> Draw:
        options = self._options
        return streams.Stream(
            self.keeper,
            settings.seed,
            self.batch_offset,
            options.collate_fn or default_collate,
            options.shuffle_window,
            options.drop_last,
            self._workers,
            settings.rank,
        )


@dataclass(frozen=True)
class _ReadyBatch:
    """This is the collate function for a stream whose items are whole batches already."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        return self.convert(items[0])


def source_for(data: Any, options: BatchOptions) -> Source:
    """Return the source for a DataLoader, a dataset or a stream. Options that do not apply to it are refused."""
    is_loader = isinstance(data, DataLoader)
    is_stream = streams.is_stream(data.dataset if is_loader else data)
    if is_loader:
        loaders.require_plain(data)
        for option in fields(options):
            if option.name != "shuffle_window" and getattr(options, option.name) != option.default:
                raise InputError(f"A DataLoader has its own {option.name}. Set it there, not in run.batches.")
    elif not isinstance(options.batch_size, int) or options.batch_size < 1:
        raise InputError(f"batch_size must be a whole number from 1, not {options.batch_size}.")
    if is_stream and options.shuffle and not options.shuffle_window:
        raise InputError("A stream cannot be shuffled whole. Give shuffle_window=N, the samples to shuffle together.")
    if options.shuffle_window is not None and not (is_stream and options.shuffle_window > 0):
        raise InputError("shuffle_window is for streams, and from 1. Other data is shuffled whole.")
    if is_stream and is_loader:
        return StreamSource.of_loader(data, options.shuffle_window)
    if is_stream:
        return StreamSource(data, options, {"num_workers": options.num_workers})
    return LoaderSource(data) if is_loader else IndexedSource(data, options)


@dataclass(frozen=True)
class Request:
    """A Request is one call of `run.batches`: the data, and the part that it plays in the loop."""

    source: Source
    name: str | None = None  # set for a further loader beside the first
    endless: bool = False


class Batches:
    """Iterating over Batches gives the batches from where the run stands. A DataLoader's attributes show through."""

    def __init__(self, data: Any, request: Request, iterate: Callable[[Request], Iterator[Any]]) -> None:
        self.dataset = data.dataset if isinstance(data, DataLoader) else data
        self._data = data
        self._request = request
        self._iterate = iterate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not isinstance(self._data, DataLoader):
            raise AttributeError(name)
        return getattr(self._data, name)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._request)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch."""
        return len(self._request.source)


def data_behind(given: Batches) -> Any:
    """Return the DataLoader, dataset or stream that `run.batches` was called with."""
    return given._data
