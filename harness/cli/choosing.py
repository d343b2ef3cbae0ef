"""This module holds the arguments that choose among a run's states, and the one that lets a rerun script write."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.cli import heavy_imports
from harness.runtime import console
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from harness.checkpoint.reader import CheckpointReader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --best and --step to a command that reads one state of a run."""
    parser.add_argument("--best", action="store_true", help="the best checkpoint of a run, a search or a sweep")
    parser.add_argument("--step", type=int, metavar="N", help="the state at step N, recomputed if it is not kept")
    add_allow_writes(parser)


def add_allow_writes(parser: argparse.ArgumentParser) -> None:
    """Add --allow-writes to a command that may run a user's script again."""
    parser.add_argument("--allow-writes", action="store_true", help="let a script that is run again change your files")


def settle_path(arguments: argparse.Namespace) -> None:
    """With --best, replace the folder of a search or a sweep in `arguments.path` by its best run."""
    if not arguments.best:
        return
    with heavy_imports():
        from harness.training.saved import choose

    best = choose.best_run_at(arguments.path)
    if best != arguments.path and not getattr(arguments, "json", False):
        console.say(f"The best run in {arguments.path} is {best}.")
    arguments.path = best


@contextlib.contextmanager
def chosen(arguments: argparse.Namespace) -> Iterator["CheckpointReader | None"]:
    """Open the checkpoint that the arguments choose. Yield None if the path is another program's file of weights."""
    if arguments.best and arguments.step is not None:
        raise InputError("--best and --step each choose a checkpoint. Drop one.")
    with heavy_imports():
        from harness.training.saved import choose

    if arguments.step is None:
        yield choose.checkpoint_at(arguments.path, arguments.best)
        return
    from harness.launch import any_step

    with any_step.checkpoint(arguments.path, arguments.step, arguments.allow_writes) as path:
        yield choose.checkpoint_at(path)
