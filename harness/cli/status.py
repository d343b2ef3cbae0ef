"""Show where one run stands, or a table of the runs under a folder."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli import printing
from harness.config.settings import is_own_loop
from harness.evidence import seed_statistics, tables
from harness.record import status
from harness.record.folder import RunFolder, runs_under
from harness.remote import locate
from harness.runtime import console, urls
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="a run, or a folder of runs (default: runs)")
    parser.add_argument("--json", action="store_true", help="an object for a run, a list for a folder")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.path or "runs"
    path, is_url = Path(name).expanduser(), urls.is_url(name)
    if arguments.path and not (is_url or path.is_dir()):
        raise InputError(f"There is no folder {path}. Give a run, or a folder of runs.")
    folders = locate.runs(name) if is_url else runs_under(path)
    statuses = [status.of(one) for one in folders]
    if folders and (folders[0].url == name.rstrip("/") or folders[0].path == path):
        printing.as_json(statuses[0]) if arguments.json else _show(folders[0], statuses[0])
        return 0
    if arguments.json:
        groups = {run: group for group in seed_statistics.groups(statuses) for run in group.runs}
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
    if found["mirror"]:
        console.say(_mirror(found["mirror"], remote=bool(folder.url)))
    if found["state"] not in ("running", "finished"):
        how = folder.resume_command()
        console.say(f"To continue: {'run its script again' if is_own_loop(folder.settings()) else how}")


def _mirror(mirror: dict[str, Any], remote: bool) -> str:
    if mirror["step"] is None:
        return f"Mirror: {mirror['url']} has no checkpoint yet. {mirror['problem'] or ''}".rstrip()
    behind = console.count(mirror["steps_behind"], "step")
    lag = "" if remote else f", {behind} behind the newest checkpoint" if mirror["steps_behind"] else ", up to date"
    sent = f"last written {console.duration(mirror['seconds_ago'])} ago"
    return f"Mirror: {mirror['url']} has step {mirror['step']}{lag}; {sent}. {mirror['problem'] or ''}".rstrip()
