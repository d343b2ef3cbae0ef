"""Epochs and batches that begin where the attempt does, each with its own randomness."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from harness.data.order import Batching
from harness.metrics import rows as metrics
from harness.run.attempt import Attempt
from harness.runtime import devices
from harness.runtime.seeding import Seeder

T = TypeVar("T")


class Loop:
    def __init__(self, attempt: Attempt, used: Iterable[torch.device], last_step: int | None = None) -> None:
        """`used` are the devices to seed. The loop ends at `last_step`, even inside an epoch."""
        self.attempt, self._last_step = attempt, last_step
        self.in_step = False
        self.values: dict[str, Any] = {}  # of the row that is being made
        self._unrecorded = 0  # the samples of an epoch's last step, whose row waits for the epoch's end
        self.used_up = False
        self._span = slice(0, 0)
        seed, rank, seeders = attempt.options.seed, attempt.options.ranks.rank, devices.seeders(used)
        self._step_stream = Seeder(seed, "step", rank, devices=seeders)
        self._epoch_stream = Seeder(seed, "epoch", rank, devices=seeders)

    def epochs(self, count: int | None) -> Iterator[int]:
        """A save that is due at an epoch's last step comes after the code that ends the epoch."""
        attempt = self.attempt

        def more() -> bool:
            return attempt.step != self._last_step and (count is None or attempt.epoch < count)

        if more() and attempt.step == attempt.stop_at:
            attempt.between_steps()
        while more():
            self._epoch_stream.reseed(attempt.epoch)
            yield attempt.epoch
            self.record(last=attempt.step == self._last_step or attempt.epoch + 1 == count)
            if self.used_up or attempt.step != self._last_step:
                attempt.end_epoch()
            if more():
                attempt.between_steps()
        self._epoch_stream.reseed(attempt.epoch)

    def steps(
        self, batching: Batching, load: Callable[[np.ndarray, Iterable[slice], int], Iterator[T]]
    ) -> Generator[T, None, None]:
        """The rest of this epoch. A step counts once the caller asks for the next."""
        attempt = self.attempt
        order, left = batching.order(attempt.options.seed, attempt.epoch), batching.count(attempt.offset)
        batches = load(order, batching.spans(attempt.offset), attempt.epoch)
        self.used_up = not left
        for span, batch in zip(batching.spans(attempt.offset), batches, strict=True):
            self._step_stream.reseed(attempt.step + 1)
            self.in_step = True
            try:
                yield batch
            finally:
                self.in_step = False
                self._span = span
            self.count_step()
            left -= 1
            self.used_up = not left
            if attempt.step == self._last_step:
                return
            if left:
                self.record()
                attempt.between_steps()

    def count_step(self) -> None:
        self.attempt.step += 1
        self.attempt.offset = self._span.stop
        self._unrecorded = self._span.stop - self._span.start

    def log(self, values: dict[str, Any]) -> None:
        """Add scalars to the current row. A value on an accelerator stays there for now."""
        for key, value in values.items():
            if metrics.is_score(key):
                value = self.attempt.scores[key] = float(value)
            elif isinstance(value, torch.Tensor):
                value = float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()
            self.values[key] = value

    def record(self, last: bool = False) -> None:
        if self._unrecorded:
            values, samples, self.values, self._unrecorded = self.values, self._unrecorded, {}, 0
            self.attempt.record(values, samples, last)
