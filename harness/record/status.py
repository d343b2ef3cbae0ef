"""This module tells where a run stands. It reads only the last row of the curve, so that it is quick."""

import contextlib
import itertools
import time
from typing import Any

from harness.checkpoint import manifest, store
from harness.metrics import keys, rows
from harness.record import history, mirror_progress
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.runtime import shapes
from harness.runtime.errors import InputError

Status = dict[str, Any]

_MIRROR_PROGRESS = shapes.record(
    {
        "url": shapes.text,
        "step": shapes.or_null(shapes.count),
        "time": shapes.or_null(shapes.number),
        "problem": shapes.or_null(shapes.text),
    }
)


def of(folder: RunFolder) -> Status:
    """Return a run's status, as `status --json` prints it."""
    running = folder.in_use()
    attempts = folder.history()
    steps = store.steps(folder.checkpoints)
    last_row = next(rows.backwards(folder.metrics), {})
    # An attempt without an end in a mirror's copy may still be running on another machine.
    if attempts and attempts[-1].state is None and not running and not folder.url:
        attempts[-1] = history.abandoned(attempts[-1], folder.metrics)
    latest = attempts[-1] if attempts else None
    loss_key = keys.main_loss(last_row)
    described = [_describe(attempt, following) for attempt, following in itertools.zip_longest(attempts, attempts[1:])]
    interrupted = [attempt for attempt in described if attempt["state"] not in ("stopped", "finished")]
    return {
        "dir": str(folder),
        "state": "running" if running else _state_after(latest),
        "step": last_row.get("step", latest.start_step if latest else 0),
        "total_steps": next((attempt.total_steps for attempt in reversed(attempts) if attempt.total_steps), None),
        "loss": last_row[loss_key] if loss_key else None,
        "best": latest.best if latest and latest.best else _best_saved(folder, steps),
        "checkpoints": steps,
        "attempts": described,
        "seconds_lost": round(sum(attempt["seconds_lost"] or 0.0 for attempt in interrupted), 3),
        "mirror": _mirror(folder, steps),
    }


def _state_after(latest: AttemptRecord | None) -> str:
    """Return the state of a run that is not running. Without any attempt, it died before it could record one."""
    if latest is None:
        return "crashed"
    return latest.state or "unknown"


def _mirror(folder: RunFolder, steps: list[int]) -> dict[str, Any] | None:
    """Return how far the run's mirror has got, or None if it has none or that record is damaged."""
    sent = mirror_progress.read(folder)
    if not sent or not _MIRROR_PROGRESS(sent):
        return None
    return {
        "url": sent["url"],
        "step": sent["step"],
        "problem": sent["problem"],
        "steps_behind": max(0, max(steps, default=0) - (sent["step"] or 0)),
        "seconds_ago": round(max(0.0, time.time() - sent["time"]), 3) if sent["time"] else None,
    }


def score(status: Status) -> float | None:
    """Return the number that a sweep's jobs are ranked by: the best validation metric, or else the last loss."""
    return status["best"]["value"] if status["best"] else status["loss"]


def rank(status: Status) -> tuple[int, float]:
    """Return a sort key that puts the best run first. Runs with only a loss follow, and those with nothing are last."""
    value = score(status)
    if value is None:
        return 2, 0.0
    if not status["best"]:
        return 1, value
    return 0, -value if status["best"]["mode"] == "max" else value


def _best_saved(folder: RunFolder, steps: list[int]) -> dict[str, Any] | None:
    """Return the run's best metric as its newest readable manifest has it."""
    for step in reversed(steps):
        with contextlib.suppress(manifest.Damaged, InputError):
            return manifest.read(store.path_of(folder.checkpoints, step)).notes.best
    return None


def _describe(attempt: AttemptRecord, following: AttemptRecord | None) -> dict[str, Any]:
    """Return an attempt's entry in the status."""
    return {
        "number": attempt.number,
        "start_step": attempt.start_step,
        "end_step": attempt.end_step,
        "device": attempt.device,
        "ranks": attempt.origin.get("ranks", attempt.numerics.get("ranks", 1)),
        "started": attempt.started,
        "state": attempt.state,
        "ended": attempt.cause,
        "seam": attempt.seam.verdict if attempt.seam else None,
        "seam_detail": attempt.seam.detail if attempt.seam else None,
        "changed": attempt.changed,
        "passing_fault": attempt.passing_fault,
        "seconds_lost": _seconds_lost(attempt, following),
    }


def _seconds_lost(attempt: AttemptRecord, following: AttemptRecord | None) -> float | None:
    """Return the idle time before the following attempt, plus the time spent on steps that it had to repeat."""
    if not following or not attempt.end_time or attempt.end_step is None:
        return None
    steps_run = max(1, attempt.end_step - attempt.start_step)
    share_repeated = min(1.0, max(0, attempt.end_step - following.start_step) / steps_run)
    idle = max(0.0, history.seconds_between(attempt.end_time, following.started))
    return round(idle + share_repeated * history.seconds_between(attempt.started, attempt.end_time), 3)
