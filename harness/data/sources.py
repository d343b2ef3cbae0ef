"""These sources make batches from samples that are read by index: tensors in memory, and any map-style Dataset."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from harness.data import transfer
from harness.data.order import Order
from harness.runtime import seeding, signals
from harness.runtime.errors import HarnessError, InputError
from harness.runtime.hardware import capabilities


class SampleSource(Protocol):
    """A SampleSource makes batches of the samples at given indices."""

    def __len__(self) -> int: ...

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[Any]:
        """Yield the batch of `order[span]` for each span. `epoch` is None when evaluating.

        An index past the length stands for a further draw of the same sample.
        """


class TensorSource:
    """A TensorSource slices batches out of tensors that are in memory, which is much faster than a DataLoader."""

    def __init__(self, *tensors: torch.Tensor, device: torch.device | None = None) -> None:
        """Hold tensors of equal length. Batches are moved to `device`, if one is given."""
        self.tensors = tensors
        self._device = None if all(tensor.device == device for tensor in tensors) else device

    def __len__(self) -> int:
        return len(self.tensors[0])

    def sample(self, index: int) -> Any:
        return [tensor[index] for tensor in self.tensors]

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[Any]:
        indices = torch.from_numpy(np.asarray(order) % len(self)).to(self.tensors[0].device)
        for span in spans:
            chosen = indices[span]
            batch = [tensor.index_select(0, chosen) for tensor in self.tensors]
            yield [transfer.tensor_to(tensor, self._device) for tensor in batch] if self._device else batch


class _Seeded(Dataset):
    """This dataset's items are whole batches, in which a sample's randomness follows from its epoch and index alone."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int, own_generators: bool) -> None:
        self._dataset = dataset
        self._collate = collate
        self._seed = seed
        self._generators = list(seeding.generators_in([dataset, collate]).values()) if own_generators else []

    def samples(self, epoch: int | None, indices: list[int]) -> Iterator[Any]:
        """Yield the samples at these indices, seeding the generators anew for each."""
        seeder = seeding.Seeder(self._seed, "sample", epoch, others=self._generators)
        for index in indices:
            seeder.reseed(index)
            yield self._dataset[index % len(self._dataset)]

    def __getitem__(self, request: tuple[int | None, list[int]]) -> Any:
        try:
            return self._collate(list(self.samples(*request)))
        except HarnessError as problem:  # raised in a worker, it would come back wrapped in a traceback
            return problem


class Requests:
    """Requests is a DataLoader's sampler whose content can be replaced, so that the workers outlive an epoch."""

    pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


class DatasetSource:
    """A DatasetSource reads a map-style Dataset, and gives the same batches with any number of workers."""

    def __init__(
        self,
        dataset: Any,
        seed: int,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        device: torch.device | None = None,
        own_generators: bool = True,
    ) -> None:
        """`own_generators` also seeds the generators that the dataset holds. Runs of data version 1 did not."""
        self.dataset = dataset
        self._device = device
        self._seeded = _Seeded(dataset, collate or default_collate, seed, own_generators)
        self._requests = Requests()
        self._loader: DataLoader | None = None
        if workers:
            self._loader = DataLoader(
                self._seeded,
                batch_size=None,
                sampler=self._requests,
                num_workers=workers,
                collate_fn=unchanged,
                pin_memory=device is not None and capabilities.pins_memory(device),
                worker_init_fn=_start_worker,
                persistent_workers=True,
                generator=torch.Generator(),  # or starting the workers would draw from the global one
            )

    def __len__(self) -> int:
        return len(self.dataset)

    def batches(self, order: Order, spans: Iterable[slice], epoch: int | None) -> Iterator[Any]:
        requests = ((epoch, order[span].tolist()) for span in spans)
        if self._loader is None:
            batches: Iterator[Any] = map(self._fetch, requests)
        else:
            self._requests.pending = requests
            with signals.deferred():
                batches = iter(self._loader)
        return (transfer.moved(_raising(batch), self._device) for batch in batches)

    def sample(self, index: int) -> Any:
        """Return one sample as evaluation would read it, and leave the generators as they were."""
        with _one_thread(), seeding.preserved():
            return next(self._seeded.samples(None, [index]))

    def _fetch(self, request: tuple[int | None, list[int]]) -> Any:
        """Make a batch in this process. A training step is seeded before its batch is made, so its seeds are kept."""
        epoch, _ = request
        keep_seeds = contextlib.nullcontext() if epoch is None else seeding.preserved()
        with _one_thread(), keep_seeds:
            return self._seeded[request]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Compute as a worker does: a large sum has other bits when several threads share it."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def as_in_worker(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield each batch, made as a worker would make it: in one thread, and leaving the generators as they were."""
    end = object()
    try:
        while True:
            with _one_thread(), seeding.preserved():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch
    finally:
        if hasattr(batches, "close"):
            batches.close()


def _raising(batch: Any) -> Any:
    """Return the batch, or raise the error that a worker has sent in its place."""
    if isinstance(batch, HarnessError):
        raise batch
    return batch


def unchanged(batch: Any) -> Any:
    """Return the batch as it is. This is the collate function of a DataLoader whose items are whole batches."""
    return batch


def _start_worker(number: int) -> None:
    signals.obey_only_parent()


def require_indexed(dataset: Any) -> None:
    """Refuse an object that cannot be read by index."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise InputError(f"A {type(dataset).__name__} is no data set. Give it __len__ and __getitem__, or __iter__.")


def of_dataset(
    dataset: Any,
    seed: int,
    workers: int = 0,
    collate: Callable[[list[Any]], Any] | None = None,
    device: torch.device | None = None,
    own_generators: bool = True,
) -> SampleSource:
    """Return the source of batches for a map-style dataset. A plain TensorDataset is sliced without a loader."""
    require_indexed(dataset)
    if type(dataset) is TensorDataset and collate is None and not workers:
        return TensorSource(*dataset.tensors, device=device)
    return DatasetSource(dataset, seed, workers, collate, device, own_generators)
