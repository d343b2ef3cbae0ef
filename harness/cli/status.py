"""Show where one run stands, or a table of the runs under a folder."""

import argparse
from pathlib import Path

from harness.cli import printing
from harness.config.settings import is_own_loop
from harness.evidence import tables
from harness.run import seeds, status
from harness.run.folder import RunFolder, runs_under
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="a run, or a folder of runs (default: runs)")
    parser.add_argument("--json", action="store_true", help="an object for a run, a list for a folder")


def run(arguments: argparse.Namespace) -> int:
    path = Path(arguments.path or "runs").expanduser()
    if arguments.path and not path.is_dir():
        raise InputError(f"There is no folder {path}. Give a run, or a folder of runs.")
    if (folder := RunFolder(path)).is_run():
        found = status.of(folder)
        printing.as_json(found) if arguments.json else _show(folder, found)
        return 0
    statuses = [status.of(one) for one in runs_under(path)]
    if arguments.json:
        groups = {run: group for group in seeds.groups(statuses) for run in group.runs}
        for one in statuses:
            group = groups.get(one["dir"])
            one["seeds"] = group and {
                "metric": group.metric,
                "mean": group.mean,
                "std": group.std,
                "count": len(group.runs),
            }
        printing.as_json(statuses)
    elif statuses:
        printing.table(tables.runs(statuses, [one["dir"] for one in statuses]))
        printing.over_seeds(statuses)
    else:
        console.say(f"There are no runs under {path}. To start one: {console.command('train')}")
    return 0


def _show(folder: RunFolder, found: status.Status) -> None:
    printing.table(tables.runs([found], [found["dir"]]))
    print()
    printing.table(tables.attempts(found))
    console.say(f"\nCheckpoints: {console.some(map(str, found['checkpoints']), 20) or 'none'}")
    if found["state"] not in ("running", "finished"):
        how = folder.resume_command()
        console.say(f"To continue: {'run its script again' if is_own_loop(folder.settings()) else how}")
