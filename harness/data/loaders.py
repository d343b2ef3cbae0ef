"""A user's DataLoader, from any position. Its indices are skipped, never its samples."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from harness.data import sampling, sources
from harness.data.batches import Drawn, Note, with_last
from harness.runtime import seeding, signals
from harness.runtime.errors import InputError


class _Seeded(Dataset):
    """Makes one batch. Its randomness follows from its place in the run, whichever process makes it.

    It stands in for the dataset, which a `worker_init_fn` may ask its worker for.
    """

    def __init__(self, loader: DataLoader, seed: int, rank: int) -> None:
        generators = list(seeding.generators_in([loader.dataset, loader.collate_fn]).values())
        vars(self)["_parts"] = (
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            seed,
            rank,
            generators,
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)

    def __getitem__(self, request: tuple[int, int, Any]) -> Any:
        (epoch, number, indices), (dataset, collate, batched, seed, rank, generators) = request, self._parts
        seeding.Seeder(seed, "batch", rank, epoch, others=generators).reseed(number)
        if not batched:
            return collate(dataset[indices])
        together = getattr(dataset, "__getitems__", None)
        return collate(together(indices) if together else [dataset[index] for index in indices])


def require_plain(loader: DataLoader) -> None:
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"A {type(loader).__name__} makes its batches in a way of its own, which cannot be resumed. "
            "Give run.batches the plain DataLoader, and move each batch to the device yourself."
        )


def worker_options(loader: DataLoader) -> dict[str, Any]:
    names = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context", "persistent_workers")
    return {name: getattr(loader, name) for name in names}


def _start_worker(theirs: Callable[[int], object] | None, number: int) -> None:
    signals.obey_only_parent()
    if theirs:
        theirs(number)


class LoaderDraws:
    def __init__(self, loader: DataLoader, seed: int, rank: int) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._seed, self._in_process, self._requests = seed, not loader.num_workers, sources.Requests()
        # A sampler that knows its rank shares out one order. Any other has to draw its own on each.
        knows_rank = any(hasattr(one, "num_replicas") for one in sampling.nested(self._sampler))
        self._rank = 0 if knows_rank else rank
        self._loader = DataLoader(
            _Seeded(loader, seed, rank),
            batch_size=None,
            sampler=self._requests,
            collate_fn=sources.unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),  # or starting would draw from the global one
            **worker_options(loader),
        )

    def __call__(self, epoch: int, offset: int, expected: Note | None) -> Iterator[Drawn]:
        whole = enumerate(with_last(sampling.lazily(self._sampler, self._seed, epoch, self._rank)))
        planned, ahead = itertools.tee(itertools.islice(whole, offset, None))
        self._requests.pending = ((epoch, number, indices) for number, (indices, _) in ahead)
        with signals.deferred():
            batches = iter(self._loader)
        for (_, (indices, last)), batch in zip(
            planned, sources.apart(batches) if self._in_process else batches, strict=True
        ):
            yield Drawn(batch, 1, len(indices) if hasattr(indices, "__len__") else 1, last, None, batch)
