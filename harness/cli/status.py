"""Show where one run or one search stands, or a table of the runs under a folder."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli import printing
from harness.config.settings import is_own_loop
from harness.evidence import search_tables, seed_statistics, tables
from harness.record import mirror_progress, recipe, status
from harness.record.folder import RunFolder, runs_under
from harness.record.search import halving
from harness.record.search.plan import SearchFolder
from harness.record.status import Status
from harness.remote import locate
from harness.runtime import console, urls
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="a run, a search, or a folder of runs (default: runs)")
    parser.add_argument("--json", action="store_true", help="an object for a run, a list for a folder")


def run(arguments: argparse.Namespace) -> int:
    """Print the status of the run or the runs that the arguments name, and return the exit status."""
    name = arguments.path or "runs"
    path = Path(name).expanduser()
    is_url = urls.is_url(name)
    if arguments.path and not (is_url or path.is_dir()):
        raise InputError(f"There is no folder {path}. Give a run, or a folder of runs.")
    folders = locate.runs(name) if is_url else runs_under(path)
    statuses = [status.of(folder) for folder in folders]
    for folder in filter(mirror_progress.is_damaged, folders):
        console.warn(f"{folder.mirror_progress} is damaged, so the mirror is not shown. A resume writes it anew.")

    names_one_run = bool(folders) and (folders[0].url == name.rstrip("/") or folders[0].path == path)
    searches = [] if is_url or names_one_run else _searches_among(path, folders)
    if arguments.json:
        printing.as_json(statuses[0] if names_one_run else _with_trials(_with_seed_statistics(statuses), searches))
    elif SearchFolder(path) in searches:
        _show_search(SearchFolder(path), statuses)
    elif names_one_run:
        _show_run(folders[0], statuses[0])
    elif statuses:
        printing.table(tables.runs(statuses, [run_status["dir"] for run_status in statuses]))
        printing.over_seeds(statuses)
        for search in searches:
            console.say(f"{search} is a search. For its ranking: {console.command('status', search)}")
    else:
        console.say(f"There are no runs under {path}. To start one: {console.command('train')}")
    return 0


def _with_seed_statistics(statuses: list[Status]) -> list[Status]:
    """Give each status the key `seeds`: the mean and deviation over the runs that differ from it only in the seed."""
    seeds = {}
    for group in seed_statistics.groups(statuses):
        statistics = {"metric": group.metric, "mean": group.mean, "std": group.std, "count": len(group.runs)}
        seeds.update(dict.fromkeys(group.runs, statistics))
    return [{**run_status, "seeds": seeds.get(run_status["dir"])} for run_status in statuses]


def _searches_among(path: Path, folders: list[RunFolder]) -> list[SearchFolder]:
    """Return the search at `path`, and those that hold any of the runs."""
    candidates = dict.fromkeys([path, *(folder.path.parent for folder in folders)])
    return [search for search in map(SearchFolder, candidates) if search.is_search()]


def _with_trials(statuses: list[Status], searches: list[SearchFolder]) -> list[Status]:
    """Give the status of each trial the key `search`: its values, its rank and its state in its search."""
    trials = {}
    for search in searches:
        try:
            standings = halving.read(search)
        except InputError as problem:  # the runs' own statuses are still sound
            console.warn(str(problem))
            continue
        for standing in standings.trials:
            trials[str(standing.run)] = {"search": search_tables.as_json(standing, standings)}
    return [run_status | trials.get(run_status["dir"], {}) for run_status in statuses]


def _show_search(search: SearchFolder, statuses: list[Status]) -> None:
    """Print a search's trials, best first, the way to continue it, and any other runs in its folder."""
    standings = halving.read(search)
    printing.table(search_tables.trials(standings))
    console.say("\n".join(["", *search_tables.summary(standings)]))
    for name, cause in standings.plan.failures.items():
        console.say(f"{name} failed: {cause}")
    if search.in_use():
        console.say("The search is running.")
    elif standings.open_rung or standings.plan.failures:
        console.say(f"To continue: {standings.plan.command}")
    trial_folders = {str(standing.run) for standing in standings.trials}
    if others := [run_status for run_status in statuses if run_status["dir"] not in trial_folders]:
        print()
        printing.table(tables.runs(others, [run_status["dir"] for run_status in others]))


def _show_run(folder: RunFolder, run_status: Status) -> None:
    """Print one run with its attempts, its checkpoints, its mirror and the way to continue it."""
    printing.table(tables.runs([run_status], [run_status["dir"]]))
    print()
    printing.table(tables.attempts(run_status))
    console.say(f"\nCheckpoints: {console.some(map(str, run_status['checkpoints']), 20) or 'none'}")
    if run_status["mirror"]:
        console.say(_describe_mirror(run_status["mirror"], is_the_mirror=bool(folder.url)))
    if run_status["state"] not in ("running", "finished"):
        is_script = is_own_loop(recipe.settings_of(folder))
        console.say(f"To continue: {'run its script again' if is_script else folder.resume_command()}")


def _describe_mirror(mirror: dict[str, Any], is_the_mirror: bool) -> str:
    """Return a line on how far a mirror has got. One with any problem is never called up to date."""
    problem = f" {mirror['problem']}" if mirror["problem"] else ""
    if mirror["step"] is None:
        return f"Mirror: {mirror['url']} has no checkpoint yet.{problem}"
    line = f"Mirror: {mirror['url']} has step {mirror['step']}"
    if mirror["steps_behind"] and not is_the_mirror:
        line += f", {console.count(mirror['steps_behind'], 'step')} behind the newest checkpoint"
    elif not (problem or is_the_mirror):
        line += ", up to date"
    if mirror["seconds_ago"] is not None:
        line += f"; last written {console.duration(mirror['seconds_ago'])} ago"
    return f"{line}.{problem}"
