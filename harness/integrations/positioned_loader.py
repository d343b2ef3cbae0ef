"""`PositionedLoader` takes the place of a trainer's DataLoader, and gives the batches from where the run stands."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from harness.runtime import seeding
from harness.script.batches import BatchOptions, Request, Source, source_for
from harness.script.feed import Feed


class PositionedLoader:
    """A PositionedLoader yields the batches that are left in the run's epoch, each made with a seed of its own.

    It is no DataLoader, so that no trainer builds it again. Nothing is drawn before the first `next`.
    """

    def __init__(self, loader: DataLoader, feed: Feed, source: Source | None = None) -> None:
        """`source` reads the loader in another way than the usual one."""
        self.loader = loader
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self._feed = feed
        self._request = Request(source_for(loader, BatchOptions()) if source is None else source)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._feed.main(self._request).rest_of_epoch():
            seeding.drop_cached_normal()  # so that it does not matter whether a worker made the batch
            yield batch

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, which a drill cuts short. A stream may raise TypeError."""
        length = self._feed.epoch_length(self._request)
        if length is None:
            raise TypeError("This stream has no length.")
        return length
