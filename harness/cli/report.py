"""Draw the curves, seams and attempts of one run or several, as one self-contained file."""

import argparse
from pathlib import Path

from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="runs, or folders of runs")
    parser.add_argument("-o", "--output", metavar="FILE", default="report.html", help=".html or .png")


def run(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output).expanduser()
    if output.suffix.lower() not in (".html", ".png") or output.is_dir():
        raise InputError(f"Cannot write a report to {output}. Name a file that ends in .html or .png.")
    runs = [run for path in arguments.paths for run in locate.runs(path, Wanted(logs=True))]
    folders = list({run.path.resolve(): run for run in runs}.values())
    from harness.evidence import report

    report.write(folders, output)
    console.say(f"Wrote {output}, with {console.count(len(folders), 'run')}.")
    return 0
