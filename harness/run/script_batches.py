"""What `run.batches` returns: a dataset, a DataLoader or a stream, as batches from where the run stands."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate

from harness.data import batches, loaders, sources, streams
from harness.data.order import Batching
from harness.runtime.errors import InputError

_USUAL = {"shuffle": None, "drop_last": False, "num_workers": 0, "collate_fn": None, "shuffle_window": None}


class Batches:
    def __init__(
        self, iterate: Callable[["Batches"], Iterator[Any]], data: Any, batch_size: int | None, **options: Any
    ) -> None:
        self._iterate, self._data, self._size, self._options = iterate, data, batch_size, options
        self.dataset = data.dataset if isinstance(data, DataLoader) else data
        self._is_stream, self._is_loader = streams.is_stream(self.dataset), isinstance(data, DataLoader)
        given = [name for name in _USUAL if options[name] != _USUAL[name]] + ["batch_size"] * (batch_size is not None)
        if self._is_loader:
            loaders.require_plain(data)
            if odd := [name for name in given if name != "shuffle_window"]:
                raise InputError(f"A DataLoader has its own {odd[0]}. Set it there, not in run.batches.")
        elif not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size must be a whole number from 1, not {batch_size}.")
        if self._is_stream and options["shuffle"] and not options["shuffle_window"]:
            raise InputError(
                "A stream cannot be shuffled whole. Give shuffle_window=N, the samples to shuffle together."
            )
        if options["shuffle_window"] is not None and not (self._is_stream and options["shuffle_window"] > 0):
            raise InputError("shuffle_window is for streams, and from 1. Other data is shuffled whole.")
        if not self._is_stream and not self._is_loader:
            sources.of_dataset(data, 0)
            len(self)

    def __getattr__(self, name: str) -> Any:
        """A DataLoader's `sampler`, `batch_size` and the rest."""
        if name.startswith("_") or not self._is_loader:
            raise AttributeError(name)
        return getattr(self._data, name)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self)

    def __len__(self) -> int:
        """That of a whole epoch."""
        return len(self._data) if self._is_loader else self._batching().count()

    def _batching(self) -> Batching:
        shuffle = self._options["shuffle"] is not False
        return Batching(len(self._data), self._size or 0, self._options["drop_last"], shuffle)

    def steps_left(self, offset: int) -> int | None:
        """In an epoch of which `offset` is used up, if that can be known."""
        try:
            whole = len(self)
        except TypeError:
            return None
        size = self._data.batch_size or 1 if self._is_loader else self._size
        return whole - (offset if self._is_loader and not self._is_stream else offset // (size or 1))

    def fingerprint(self, ranks: int) -> dict[str, Any]:
        """What must stay the same for a position to mean the same."""
        if not self._is_loader and not self._is_stream:
            if ranks > 1:
                raise InputError("Under torchrun, give run.batches a DataLoader with a DistributedSampler.")
            return vars(self._batching())
        size, drop_last = (
            (self._data.batch_size, self._data.drop_last)
            if self._is_loader
            else (self._size, self._options["drop_last"])
        )
        found = {"size": size, "drop_last": drop_last, "ranks": ranks}
        if self._is_stream:
            return {**found, "shuffle_window": self._options["shuffle_window"]}
        samplers = [type(one).__name__ for one in (self._data.batch_sampler, self._data.sampler)]
        return {
            **found,
            "samples": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "samplers": samplers,
        }

    def draw(self, seed: int, rank: int, modern: bool, kept: dict[int, Any]) -> batches.Draw:
        """`kept` holds what has to outlive an epoch: persistent workers, and a stream's first state."""
        if not self._is_loader and not self._is_stream:
            batching, workers, collate = self._batching(), self._options["num_workers"], self._options["collate_fn"]
            samples = sources.of_dataset(self._data, seed, workers, collate, own_generators=modern)
            return batches.indexed(batching, lambda epoch: batching.order(seed, epoch, modern), samples.batches, True)
        if not self._is_stream and not self._data.persistent_workers:
            return loaders.LoaderDraws(self._data, seed, rank)
        owner: Any = self.dataset if self._is_stream else self._data
        if id(owner) not in kept:
            kept.clear()
            kept[id(owner)] = (
                owner,
                self._stream(seed, rank) if self._is_stream else loaders.LoaderDraws(owner, seed, rank),
            )
        return kept[id(owner)][1]

    def _stream(self, seed: int, rank: int) -> streams.Stream:
        data, options, window = self._data, self._options, self._options["shuffle_window"]
        if not self._is_loader:
            collate, workers = options["collate_fn"] or default_collate, {"num_workers": options["num_workers"]}
            return streams.Stream(data, seed, self._size or 1, collate, window, options["drop_last"], workers, rank)
        collate = data.collate_fn if data.batch_size else _Single(data.collate_fn)
        workers = loaders.worker_options(data) | {"worker_init_fn": data.worker_init_fn}
        return streams.Stream(data.dataset, seed, data.batch_size or 1, collate, window, data.drop_last, workers, rank)


class _Single:
    """For a stream that makes its own batches."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __call__(self, samples: list[Any]) -> Any:
        return self._convert(samples[0])
