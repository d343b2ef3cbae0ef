"""`LoaderDraws` reads a user's DataLoader from any position. It skips the indices before that, and loads no sample."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from harness.data import sampling, sources
from harness.data.batches import BatchNote, Drawn, with_last
from harness.data.sampler_state import SamplerState
from harness.runtime import seeding, signals
from harness.runtime.errors import InputError


class _SeededBatches(Dataset):
    """This makes one batch for each request, with randomness that follows from the batch's place in the run.

    It also stands in for the user's dataset, which a `worker_init_fn` may ask its worker for. So it passes every
    attribute on to that, and keeps its own in one tuple.
    """

    def __init__(self, loader: DataLoader, seed: int, rank: int) -> None:
        generators = list(seeding.generators_in([loader.dataset, loader.collate_fn]).values())
        is_batched = loader.batch_sampler is not None
        vars(self)["_parts"] = (loader.dataset, loader.collate_fn, is_batched, seed, rank, generators)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)

    def __getitem__(self, request: tuple[int, int, Any]) -> Any:
        epoch, number, indices = request
        dataset, collate, is_batched, seed, rank, generators = self._parts
        seeding.Seeder(seed, "batch", rank, epoch, others=generators).reseed(number)
        if not is_batched:
            return collate(dataset[indices])
        get_many = getattr(dataset, "__getitems__", None)
        return collate(get_many(indices) if get_many else [dataset[index] for index in indices])


def require_plain(loader: DataLoader) -> None:
    """Refuse a subclass of DataLoader that iterates in a way of its own."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"A {type(loader).__name__} makes its batches in a way of its own, which cannot be resumed. "
            "Give run.batches the plain DataLoader, and move each batch to the device yourself."
        )


def sampler_of(loader: DataLoader) -> Any:
    """Return the sampler that a loader takes its requests from: its batch sampler, if it has one."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """Return a loader's settings for its worker processes, as arguments for another DataLoader."""
    names = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context", "persistent_workers")
    return {name: getattr(loader, name) for name in names}


def _start_worker(users_init: Callable[[int], object] | None, number: int) -> None:
    signals.obey_only_parent()
    if users_init:
        users_init(number)


class LoaderDraws:
    """A LoaderDraws is the `Draw` for a DataLoader over a map-style dataset. Its offsets count batches."""

    def __init__(self, loader: DataLoader, seed: int, rank: int, sampler_state: SamplerState | None = None) -> None:
        self._sampler = sampler_of(loader)
        self._sampler_state = sampler_state or SamplerState()
        self._seed = seed
        self._in_process = not loader.num_workers
        self._requests = sources.Requests()
        # A sampler that knows its rank shares out one order. Any other has to draw its own on each rank.
        knows_rank = any(hasattr(sampler, "num_replicas") for sampler in sampling.nested(self._sampler))
        self._rank = 0 if knows_rank else rank
        self._loader = DataLoader(
            _SeededBatches(loader, seed, rank),
            batch_size=None,
            sampler=self._requests,
            collate_fn=sources.unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),  # or starting would draw from the global one
            **worker_options(loader),
        )

    def __call__(self, epoch: int, offset: int, expected: BatchNote | None) -> Iterator[Drawn]:
        """Yield the batches of an epoch, from batch number `offset` on."""
        self._sampler_state.begin_epoch(self._sampler, epoch)
        numbered = enumerate(with_last(sampling.seeded_items(self._sampler, self._seed, epoch, self._rank)))
        collections.deque(itertools.islice(numbered, offset), maxlen=0)
        self._sampler_state.caught_up()
        # The workers take their requests ahead of the loop, so each side needs its own iterator over them.
        for_loop, for_workers = itertools.tee(numbered)
        self._requests.pending = ((epoch, number, indices) for number, (indices, _) in for_workers)
        with signals.deferred():
            batches: Iterator[Any] = iter(self._loader)
        if self._in_process:
            batches = sources.as_in_worker(batches)
        for (_, (indices, last)), batch in zip(for_loop, batches, strict=True):
            samples = len(indices) if hasattr(indices, "__len__") else 1
            yield Drawn(batch, 1, samples, last, None, batch)
