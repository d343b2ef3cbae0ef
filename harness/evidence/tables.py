"""This module builds the tables that the terminal and the report share: runs, attempts and settings."""

import os
from collections import Counter
from collections.abc import Sequence

from harness.config import schema
from harness.config.settings import ABSENT, Settings, class_of, flatten, show, with_defaults
from harness.evidence import seed_statistics
from harness.record.status import Status
from harness.runtime import console

Table = list[list[str]]  # the first row is the heading


def labels(paths: Sequence[str]) -> list[str]:
    """Return a short name for each run: its folder, without the part that all the paths share."""
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath([os.path.dirname(path) for path in whole])
    return [os.path.relpath(path, shared if len(paths) > 1 else os.path.dirname(shared)) for path in whole]


def progress(status: Status) -> str:
    """Return a run's step as text, with the total and the percentage if its length is known."""
    total = status["total_steps"]
    return f"{status['step']}/{total} ({100 * status['step'] // total}%)" if total else str(status["step"])


def loss(value: float | None) -> str:
    """Format a loss or another metric for a cell, which is empty for None."""
    return "" if value is None else f"{value:.4g}"


def best(status: Status) -> str:
    """Return a run's best metric and its step as text, or an empty string if it has none."""
    record = status["best"]
    return f"{record['monitor']} {record['value']:.4g} at step {record['step']}" if record else ""


def runs(statuses: Sequence[Status], names: Sequence[str]) -> Table:
    """Return a table with one row for each run."""
    table = [["run", "state", "step", "loss", "best", "seams", "time lost"]]
    for name, status in zip(names, statuses, strict=True):
        seams = Counter(attempt["seam"] for attempt in status["attempts"] if attempt["seam"])
        counted = ", ".join(f"{count} {verdict}" for verdict, count in seams.items())
        lost = console.duration(status["seconds_lost"]) if status.get("seconds_lost") else ""
        table.append([name, status["state"], progress(status), loss(status["loss"]), best(status), counted, lost])
    return table


def over_seeds(statuses: Sequence[Status]) -> Table | None:
    """Return a table of the mean and spread over seeds or folds, or None if no setting was run with two."""
    groups = seed_statistics.groups(statuses)
    if not groups:
        return None
    varied = [
        key
        for key in dict.fromkeys(key for group in groups for key in group.settings)
        if len({show(group.settings.get(key, ABSENT)) for group in groups}) > 1
    ]
    has_folds = any(group.settings.get("data.folds") for group in groups)
    table = [["over folds" if has_folds else "over seeds", "metric", "mean", "std", "runs"]]
    for group in groups:
        overrides = [
            f"{key.removesuffix('._kind_')}={show(group.settings[key])}" for key in varied if key in group.settings
        ]
        label = (
            " ".join(overrides)
            if len(overrides) <= 6
            else os.path.commonpath(group.runs) + " " + console.some(overrides, 3)
        )
        table.append([label or "(all)", group.metric, loss(group.mean), loss(group.std), str(len(group.runs))])
    return table


def attempts(status: Status) -> Table:
    """Return a table with one row for each attempt of a run."""
    table = [["attempt", "steps", "device", "ended", "time lost", "seam", "evidence"]]
    for attempt in status["attempts"]:
        steps = f"{attempt['start_step']} to {'now' if attempt['end_step'] is None else attempt['end_step']}"
        ended = attempt["state"] if attempt["ended"] == attempt["state"] else f"{attempt['state']}: {attempt['ended']}"
        lost = "" if attempt["seconds_lost"] is None else console.duration(attempt["seconds_lost"])
        changed = f"; changed: {', '.join(attempt['changed'])}" if attempt["changed"] else ""
        passed = f"; the fault at step {attempt['passing_fault']} did not come back" if attempt["passing_fault"] else ""
        evidence = f"{attempt['seam_detail'] or ''}{changed}{passed}"
        table.append(
            [
                str(attempt["number"]),
                steps,
                attempt["device"],
                ended or "running",
                lost,
                attempt["seam"] or "",
                evidence,
            ]
        )
    return table


def differing(settings: Sequence[Settings], names: Sequence[str]) -> Table:
    """Return a table of the settings that differ between runs, with a column for each run."""
    flat = [flatten(with_defaults(run)) for run in settings]
    keys = [key for key in dict.fromkeys(key for run in flat for key in run) if class_of(key) != schema.OPERATIONS]
    rows = [[key.removesuffix("._kind_"), *(show(run.get(key, ABSENT)) for run in flat)] for key in keys]
    return [["setting", *names], *(row for row in rows if len(set(row[1:])) > 1)]
