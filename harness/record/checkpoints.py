"""Every resume and every reading command finds a run's newest good checkpoint through this module."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from harness.checkpoint import store
from harness.checkpoint.manifest import Damaged
from harness.runtime import console
from harness.runtime.errors import RunError

Checkpoint = TypeVar("Checkpoint")  # a manifest, or whatever else the caller opens a checkpoint as


@dataclass(frozen=True)
class NewestGood(Generic[Checkpoint]):
    """A search for the newest good checkpoint has this outcome: what it found, and the damaged ones that it passed."""

    folder: Path  # the run's checkpoints/
    checkpoint: Checkpoint | None
    step: int | None
    damaged: dict[Path, Damaged]  # newest first

    def warn(self, set_aside: Path | None = None) -> None:
        """Warn about each damaged checkpoint, and move it into `set_aside` if that is given."""
        instead = "" if self.step is None else f" Using step {self.step} instead."
        for path, reason in self.damaged.items():
            moved = f" It is set aside as {store.move_into(set_aside, path)}." if set_aside else ""
            console.warn(f"Checkpoint {path} is damaged: {reason}.{moved}{instead}")

    def require_not_all_damaged(self) -> None:
        """Raise `RunError` if there are checkpoints and none of them is good."""
        if self.checkpoint is None and self.damaged:
            listed = "".join(f"\n  {path.name}: {reason}" for path, reason in self.damaged.items())
            raise RunError(
                f"No good checkpoint is left in {self.folder}. All are damaged:{listed}\n"
                "Put back a copy of one, or start a new run."
            )


def newest_good(folder: Path, read: Callable[[int], Checkpoint], up_to: int | None = None) -> NewestGood[Checkpoint]:
    """Return the newest checkpoint in `folder`, at or before `up_to`, for which `read(step)` raises no `Damaged`."""
    damaged: dict[Path, Damaged] = {}
    for step in reversed(store.steps(folder)):
        if up_to is not None and step > up_to:
            continue
        try:
            return NewestGood(folder, read(step), step, damaged)
        except Damaged as problem:
            if step not in store.steps(folder):  # a live run has pruned it, and so has a newer one
                return newest_good(folder, read, up_to)
            damaged[store.path_of(folder, step)] = problem
    return NewestGood(folder, None, None, damaged)
