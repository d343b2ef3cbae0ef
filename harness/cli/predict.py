"""Predict with a run's model, for images, folders of them or CSV files, as the run prepared its own data."""

import argparse
import contextlib
import csv
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from harness.cli import heavy_imports
from harness.runtime import console, files
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run, or one of its checkpoints")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, folders of images, or CSV files")
    parser.add_argument("-o", "--output", metavar="FILE.csv", help="write here instead of to standard output")
    parser.add_argument("--best", action="store_true", help="the best checkpoint of a run, a search or a sweep")
    parser.add_argument("--ema", action="store_true", help="the averaged weights")
    parser.add_argument("--device", default="auto", help="where to run the model (default: auto)")
    parser.add_argument("--encoding", help="the CSV files' text encoding, if it differs from the training data's")
    parser.add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the CSV files' decimal mark, if their numbers leave it open",
    )


def run(arguments: argparse.Namespace) -> int:
    paths = [Path(path).expanduser() for path in arguments.paths]
    output = Path(arguments.output).expanduser() if arguments.output else None
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"There is nothing at {console.some(missing)}. Correct the path.")
    if output and output.suffix.lower() != ".csv":
        raise InputError(f"Cannot write predictions to {output}. Name a file that ends in .csv.")
    if output and output.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"{output} is an input, which would be lost. Choose another output.")
    with heavy_imports():
        from harness.training.saved import inference

    with contextlib.nullcontext() if output else console.showing(logging.WARNING):
        trained = inference.trained(arguments.run, arguments.best, arguments.ema, arguments.device)
        lines = inference.predict(trained, paths, arguments.encoding, arguments.decimal)
        if not output:
            _write(lines, sys.stdout)
            return 0
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(output) as partial, open(partial, "w", encoding="utf-8", newline="") as file:
            count = _write(lines, file)
    console.say(f"Wrote {console.count(count, 'prediction')} to {output}.")
    return 0


def _write(lines: Iterable[list[Any]], file: TextIO) -> int:
    """Write a header and predictions as CSV, and return the number of predictions."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    count = -1  # the header is no prediction
    for line in lines:
        writer.writerow([console.as_cell(value) if isinstance(value, str) else value for value in line])
        count += 1
    return count
