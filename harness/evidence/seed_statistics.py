"""Runs that differ only in their seed, and the mean and spread of their results."""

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
    settings: dict[str, Any]  # flat, and without the seed
    runs: list[str]
    metric: str
    mode: str
    mean: float
    std: float | None  # of the sample, so None for one run


def groups(statuses: Sequence[status.Status]) -> list[Group]:
    """Of the finished runs, best first. It is empty unless some setting was run with more than one seed."""
    found: dict[str, dict[Any, status.Status]] = defaultdict(dict)
    for one in (one for one in statuses if one["state"] == "finished" and status.score(one) is not None):
        with contextlib.suppress(InputError):
            folder = mirrored.FETCHED.get(one["dir"]) or RunFolder(Path(one["dir"]))
            flat = flatten(with_defaults(folder.settings(one_of_many=True)))
            swept = {key.removeprefix("run.sweep.") for key in flat if key.startswith("run.sweep.")}
            shared = {key: value for key, value in flat.items() if class_of(key) != schema.OPERATIONS or key in swept}
            seed, best = shared.pop("seed", None), one["best"] or {"monitor": "train/loss", "mode": "min"}
            found[json.dumps([shared, best["monitor"], best["mode"]], sort_keys=True, default=str)][seed] = one
    made = []
    for key, runs in found.items() if any(len(runs) > 1 for runs in found.values()) else ():
        (settings, metric, mode), values = json.loads(key), [status.score(one) or 0.0 for one in runs.values()]
        spread = statistics.stdev(values) if len(values) > 1 else None
        made.append(
            Group(settings, [one["dir"] for one in runs.values()], metric, mode, statistics.fmean(values), spread)
        )
    return sorted(made, key=lambda group: (group.metric, -group.mean if group.mode == "max" else group.mean))
