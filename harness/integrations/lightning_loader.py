"""`TrainingLoader` is what a Lightning trainer holds in place of its training DataLoader."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness.data.batches import Cursor
from harness.integrations.lightning_private import Loops
from harness.integrations.positioned_loader import PositionedLoader


class TrainingLoader:
    """A TrainingLoader gives the training loop the run's batches. To any other code it is the user's DataLoader.

    A callback may iterate over `trainer.train_dataloader`, and that must not move the run's position.
    """

    def __init__(self, positioned: PositionedLoader, cursor: Cursor, loops: Loops) -> None:
        self._positioned = positioned
        self._cursor = cursor
        self._loops = loops
        self._is_for_training = False
        self.is_set_up = False  # until then Lightning makes an iterator, which the host never lets it use

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._positioned.loader, name)

    def __len__(self) -> int:
        return len(self._positioned)

    def __iter__(self) -> Iterator[Any]:
        if self._is_for_training:
            return self._rest_of_epoch()
        return iter(self._positioned.loader if self.is_set_up else ())

    @contextlib.contextmanager
    def from_position(self) -> Iterator[None]:
        """Have the iterators that are made inside the with-block give the run's batches."""
        self._is_for_training = True
        try:
            yield
        finally:
            self._is_for_training = False

    def _rest_of_epoch(self) -> Iterator[Any]:
        for batch in self._positioned:
            if self._cursor.ends_epoch:
                self._loops.mark_last_batch()
            yield batch

    def fit_limits_to_drill(self, trainer: Any) -> None:
        """If a drill has cut the epochs short, change the limits that Lightning would refuse for so few batches."""
        try:
            batches = len(self._positioned)
            is_cut_short = batches < len(self._positioned.loader)
        except TypeError:
            return
        if not is_cut_short:
            return
        if isinstance(trainer.val_check_interval, int):
            trainer.val_check_interval = min(trainer.val_check_interval, batches)
        if isinstance(trainer.limit_train_batches, float):
            trainer.limit_train_batches = 1.0
