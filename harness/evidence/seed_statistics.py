"""This module groups runs that differ only in their seed or fold, and gives the mean and spread of their results."""

import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import schema
from harness.config.settings import class_of, flatten, with_defaults
from harness.record import status
from harness.record.folder import RunFolder
from harness.remote import mirrored
from harness.runtime.errors import InputError


@dataclass(frozen=True)
class Group:
    """A Group summarizes the finished runs that have the same settings but for the seed and the fold."""

    settings: dict[str, Any]  # flat, and without the seed and the fold
    runs: list[str]
    metric: str
    mode: str
    mean: float
    std: float | None  # of the sample, so None for one run


def groups(statuses: Sequence[status.Status]) -> list[Group]:
    """Group the finished runs, best first. Return no group unless some setting was run with two seeds or folds."""
    # The key is the JSON of all that a group's runs share. Each value maps a seed and a fold to its run.
    grouped: dict[str, dict[Any, status.Status]] = defaultdict(dict)
    for run in statuses:
        if run["state"] != "finished" or status.score(run) is None:
            continue
        with contextlib.suppress(InputError):  # a damaged config only keeps its run out of the statistics
            settings = _settings_that_matter(run)
            repeat = settings.pop("seed", None), settings.pop("data.fold", None)
            best = run["best"] or {"monitor": "train/loss", "mode": "min"}
            grouped[json.dumps([settings, best["monitor"], best["mode"]], sort_keys=True, default=str)][repeat] = run
    if all(len(runs) == 1 for runs in grouped.values()):
        return []
    summaries = []
    for key, runs in grouped.items():
        settings, metric, mode = json.loads(key)
        scores = [status.score(run) or 0.0 for run in runs.values()]
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        folders = [run["dir"] for run in runs.values()]
        summaries.append(Group(settings, folders, metric, mode, statistics.fmean(scores), spread))
    return sorted(summaries, key=lambda group: (group.metric, -group.mean if group.mode == "max" else group.mean))


def _settings_that_matter(run: status.Status) -> dict[str, Any]:
    """Return a run's flat settings, without those that move no bit unless a sweep varied them."""
    folder = mirrored.FETCHED.get(run["dir"]) or RunFolder(Path(run["dir"]))
    flat = flatten(with_defaults(folder.settings(one_of_many=True)))
    swept = {key.removeprefix("run.sweep.") for key in flat if key.startswith("run.sweep.")}
    return {key: value for key, value in flat.items() if class_of(key) != schema.OPERATIONS or key in swept}
