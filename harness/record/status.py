"""Where a run stands, from the ends of its files."""

import contextlib
import itertools
import time
from typing import Any

from harness.checkpoint import manifest, store
from harness.metrics import keys, rows
from harness.record import history, mirror_progress
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.runtime.errors import InputError

Status = dict[str, Any]


def of(folder: RunFolder) -> Status:
    running, attempts, steps = folder.in_use(), folder.history(), store.steps(folder.checkpoints)
    row = next(iter(rows.last_rows(folder.metrics, 1)), {})
    last = attempts[-1] if attempts else None
    if last and last.state is None and not (running or folder.url):
        attempts[-1] = last = history.abandoned(last, folder.metrics)
    loss = keys.main_loss(row)
    told = [_attempt(one, after) for one, after in itertools.zip_longest(attempts, attempts[1:])]
    crashed = (one for one in told if one["state"] != "stopped" and one["state"] != "finished")
    return {
        "dir": str(folder),
        "state": "running" if running else last.state or "unknown" if last else "crashed",
        "step": row.get("step", last.start_step if last else 0),
        "total_steps": next((one.total_steps for one in reversed(attempts) if one.total_steps), None),
        "loss": row[loss] if loss else None,
        "best": last.best if last and last.best else _best_saved(folder, steps),
        "checkpoints": steps,
        "attempts": told,
        "seconds_lost": round(sum(one["seconds_lost"] or 0.0 for one in crashed), 3),
        "mirror": _mirror(folder, steps),
    }


def _mirror(folder: RunFolder, steps: list[int]) -> dict[str, Any] | None:
    if not (sent := mirror_progress.read(folder)):
        return None
    behind = max(0, max(steps, default=0) - (sent["step"] or 0))
    ago = round(max(0.0, time.time() - sent["time"]), 3) if sent["time"] else None
    return {**{key: sent[key] for key in ("url", "step", "problem")}, "steps_behind": behind, "seconds_ago": ago}


def score(status: Status) -> float | None:
    """What jobs are ranked by: the best validation metric, or else the last loss."""
    return status["best"]["value"] if status["best"] else status["loss"]


def rank(status: Status) -> tuple[int, float]:
    """A sort key that puts the best run first."""
    if (value := score(status)) is None:
        return 2, 0.0
    return (0, -value if status["best"]["mode"] == "max" else value) if status["best"] else (1, value)


def _best_saved(folder: RunFolder, steps: list[int]) -> dict[str, Any] | None:
    for step in reversed(steps):
        with contextlib.suppress(manifest.Damaged, InputError):
            return manifest.read(store.path_of(folder.checkpoints, step)).notes.best
    return None


def _attempt(one: AttemptRecord, after: AttemptRecord | None) -> dict[str, Any]:
    lost = None
    if after and one.end_time and one.end_step is not None:
        # The time without an attempt, and the share of this one's time that went into steps to be repeated.
        repeated = min(1.0, max(0, one.end_step - after.start_step) / max(1, one.end_step - one.start_step))
        idle = max(0.0, history.seconds_between(one.end_time, after.started))
        lost = round(idle + repeated * history.seconds_between(one.started, one.end_time), 3)
    return {
        "number": one.number,
        "start_step": one.start_step,
        "end_step": one.end_step,
        "device": one.device,
        "ranks": one.origin.get("ranks", one.numerics.get("ranks", 1)),
        "started": one.started,
        "state": one.state,
        "ended": one.cause,
        "seam": one.seam.verdict if one.seam else None,
        "seam_detail": one.seam.detail if one.seam else None,
        "changed": one.changed,
        "passing_fault": one.passing_fault,
        "seconds_lost": lost,
    }
