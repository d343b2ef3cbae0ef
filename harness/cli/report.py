"""Draw the curves, seams and attempts of one run or several, as one self-contained file."""

import argparse
from pathlib import Path

from harness.record.search import halving
from harness.record.search.plan import SearchFolder
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="runs, folders of runs, or one search")
    parser.add_argument("-o", "--output", metavar="FILE", default="report.html", help=".html or .png")


def run(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output).expanduser()
    if output.suffix.lower() not in (".html", ".png") or output.is_dir():
        raise InputError(f"Cannot write a report to {output}. Name a file that ends in .html or .png.")
    search = SearchFolder(Path(arguments.paths[0]).expanduser())
    if len(arguments.paths) == 1 and search.is_search():
        return _report_search(search, output)
    runs = [run for path in arguments.paths for run in locate.runs(path, Wanted(logs=True))]
    folders = list({run.path.resolve(): run for run in runs}.values())
    from harness.evidence.reports import report

    report.write(folders, output)
    console.say(f"Wrote {output}, with {console.count(len(folders), 'run')}.")
    return 0


def _report_search(search: SearchFolder, output: Path) -> int:
    from harness.evidence.reports import search_report

    standings = halving.read(search)
    search_report.write(standings, str(search), output)
    console.say(f"Wrote {output}, with a search of {console.count(len(standings.trials), 'trial')}.")
    return 0
