"""The arguments that choose among a run's states."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.cli import heavy_imports
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from harness.checkpoint.reader import CheckpointReader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the newest")
    parser.add_argument("--step", type=int, metavar="N", help="the state at step N, recomputed if it is not kept")


@contextlib.contextmanager
def chosen(arguments: argparse.Namespace) -> Iterator["CheckpointReader | None"]:
    """None if the path is not the harness's own."""
    if arguments.best and arguments.step is not None:
        raise InputError("--best and --step each choose a checkpoint. Drop one.")
    with heavy_imports():
        from harness.training.saved import choose

    if arguments.step is None:
        yield choose.checkpoint_at(arguments.path, arguments.best)
        return
    from harness.launch import any_step

    with any_step.checkpoint(arguments.path, arguments.step) as path:
        yield choose.checkpoint_at(path)
