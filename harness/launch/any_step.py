"""This module gives commands a run's state at any step: a kept checkpoint, or one that is recomputed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint import store
from harness.launch import rerun
from harness.record.folder import RunFolder


@contextlib.contextmanager
def checkpoint(name: str, step: int, allow_writes: bool = False) -> Iterator[Path]:
    """Yield the path of a temporary checkpoint that holds the named run's state at `step`."""
    with rerun.workspace() as path:
        copy = RunFolder(path / "run")
        rerun.put_step(name, step, copy, allow_writes)
        yield store.path_of(copy.checkpoints, step)
