"""What the terminal and the report both list: runs, attempts and the settings that differ."""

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
    """Each run's folder, without the part that all share."""
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath([os.path.dirname(path) for path in whole])
    return [os.path.relpath(path, shared if len(paths) > 1 else os.path.dirname(shared)) for path in whole]


def progress(status: Status) -> str:
    total = status["total_steps"]
    return f"{status['step']}/{total} ({100 * status['step'] // total}%)" if total else str(status["step"])


def loss(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def best(status: Status) -> str:
    found = status["best"]
    return f"{found['monitor']} {found['value']:.4g} at step {found['step']}" if found else ""


def runs(statuses: Sequence[Status], names: Sequence[str]) -> Table:
    table = [["run", "state", "step", "loss", "best", "seams", "time lost"]]
    for name, status in zip(names, statuses, strict=True):
        seams = Counter(one["seam"] for one in status["attempts"] if one["seam"])
        counted = ", ".join(f"{count} {verdict}" for verdict, count in seams.items())
        lost = console.duration(status["seconds_lost"]) if status.get("seconds_lost") else ""
        table.append([name, status["state"], progress(status), loss(status["loss"]), best(status), counted, lost])
    return table


def over_seeds(statuses: Sequence[Status]) -> Table | None:
    if not (groups := seed_statistics.groups(statuses)):
        return None
    varied = [
        key
        for key in dict.fromkeys(key for one in groups for key in one.settings)
        if len({show(one.settings.get(key, ABSENT)) for one in groups}) > 1
    ]
    table = [["over seeds", "metric", "mean", "std", "runs"]]
    for one in groups:
        words = [f"{key.removesuffix('._kind_')}={show(one.settings[key])}" for key in varied if key in one.settings]
        label = " ".join(words) if len(words) <= 6 else os.path.commonpath(one.runs) + " " + console.some(words, 3)
        table.append([label or "(all)", one.metric, loss(one.mean), loss(one.std), str(len(one.runs))])
    return table


def attempts(status: Status) -> Table:
    table = [["attempt", "steps", "device", "ended", "time lost", "seam", "evidence"]]
    for one in status["attempts"]:
        steps = f"{one['start_step']} to {'now' if one['end_step'] is None else one['end_step']}"
        ended = one["state"] if one["ended"] == one["state"] else f"{one['state']}: {one['ended']}"
        lost = "" if one["seconds_lost"] is None else console.duration(one["seconds_lost"])
        changed = f"; changed: {', '.join(one['changed'])}" if one["changed"] else ""
        passed = f"; the fault at step {one['passing_fault']} did not come back" if one["passing_fault"] else ""
        evidence = f"{one['seam_detail'] or ''}{changed}{passed}"
        table.append([str(one["number"]), steps, one["device"], ended or "running", lost, one["seam"] or "", evidence])
    return table


def differing(settings: Sequence[Settings], names: Sequence[str]) -> Table:
    flat = [flatten(with_defaults(one)) for one in settings]
    keys = [key for key in dict.fromkeys(key for one in flat for key in one) if class_of(key) != schema.OPERATIONS]
    rows = [[key.removesuffix("._kind_"), *(show(one.get(key, ABSENT)) for one in flat)] for key in keys]
    return [["setting", *names], *(row for row in rows if len(set(row[1:])) > 1)]
