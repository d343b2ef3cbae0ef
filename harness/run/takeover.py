"""These functions read what earlier attempts have left in a run's folder, as a new attempt takes it over."""

import math
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from harness.checkpoint import frozen
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.policy import Crashes
from harness.metrics import keys, rows
from harness.record import comparison, history, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import overlap, seam
from harness.runtime import console, files

RECENT_ATTEMPTS = 10  # the rate of crashes is taken from this many


def close_abandoned(folder: RunFolder) -> list[AttemptRecord]:
    """Return the run's attempts, after recording the end of one that was killed along with its supervisor."""
    attempts = folder.history()
    if attempts and attempts[-1].state is None:
        last = history.abandoned(attempts[-1], folder.metrics)
        attempts[-1] = last
        details = {"time": last.end_time, "state": last.state, "cause": last.cause}
        history.append(folder.attempts, history.event("end", last.number, last.end_step or 0, **details))
    return attempts


def name_damaged_files(folder: RunFolder, resumed: Manifest, earlier: Sequence[AttemptRecord], number: int) -> None:
    """Warn of each file that does not go with the checkpoint, and mend those that can be. None stops the resume."""
    for path in frozen.repair(folder.checkpoints, resumed):
        console.warn(f"{path} was damaged or missing, and is made anew from the files beside it.")
    fault = recipe.fault_in_config(folder, resumed)
    if fault:
        if folder.config.is_file():
            folder.set_aside.mkdir(exist_ok=True)
            shutil.copyfile(folder.config, folder.set_aside / f"config-attempt-{number}.yaml")
        console.warn(
            f"{fault}. The run goes on with its checkpoint's recipe, and the file is written anew. "
            "To change a recipe, start a new run with fork=."
        )
    has_logs = earlier or folder.metrics.exists()
    if resumed.notes.run and has_logs and resumed.notes.run not in (attempt.run for attempt in earlier):
        console.warn(
            f"{folder.attempts} lacks the attempt that saved step {resumed.step}. It is missing, or not this run's."
        )


def digest_if_row_is_damaged(folder: RunFolder, resumed: Manifest, earlier: Sequence[AttemptRecord]) -> int | None:
    """If the row of the checkpoint's own step is damaged or missing, return the curve's digest as that row was written.

    Going on from the row in the file would make later checkpoints vouch for the damage. The curve must have been
    rolled back to the checkpoint already.
    """
    curve = resumed.notes.curve
    if not curve or resumed.step <= curve["since"]:
        return None
    line = rows.last_line(folder.metrics)
    row = files.parse_record(line) or {}
    has_its_step = row.get("step") == resumed.step
    if end := _digest_at_clean_end(resumed, earlier):
        written: int | None = end["digest"]
        is_sound = rows.chained(curve["digest"], line) == written
    else:  # a script may have logged more to the row after the save, so only its step and its loss are certain
        written = curve.get("with_own_row")
        is_sound = has_its_step and resumed.notes.loss in (None, row.get(keys.LOSS))
    if is_sound:
        return None
    if has_its_step:  # `seam_check` names a missing row
        console.warn(f"In {folder.metrics}, the row of step {resumed.step} is not as it was written.")
    return written


def _digest_at_clean_end(resumed: Manifest, earlier: Sequence[AttemptRecord]) -> dict[str, int] | None:
    """Return the digest of the whole curve that the last attempt recorded, if that ended cleanly at this checkpoint."""
    if not earlier:
        return None
    last = earlier[-1]
    saved_or_resumed_it = last.number == resumed.attempt or last.start_step == resumed.step
    ended_there = last.state in ("finished", "stopped") and last.end_step == resumed.step
    return last.curve if saved_or_resumed_it and ended_there else None


def recent_crashes(attempts: Sequence[AttemptRecord]) -> Crashes:
    """Return how many of the latest attempts crashed, and how long they ran in all."""
    recent = attempts[-RECENT_ATTEMPTS:]
    seconds = sum(history.seconds_between(attempt.started, attempt.end_time) for attempt in recent if attempt.end_time)
    return Crashes(sum(attempt.state == "crashed" for attempt in recent), max(0.0, seconds))


def half_way_step(attempts: Sequence[AttemptRecord], start: int) -> int | None:
    """Return a step to save at, if an attempt from this same checkpoint crashed before it made another.

    It lies half way to that crash, so that the run advances even if every attempt dies after as many steps.
    """
    for attempt in reversed(attempts):
        if attempt.start_step != start or attempt.state != "crashed":
            break
        if attempt.end_step and attempt.end_step > start:
            return start + max(1, (attempt.end_step - start) // 2)
    return None


def step_of_last_nan(folder: RunFolder, after: int) -> int | None:
    """Return the step at which the last attempt met a NaN or an infinity, if that lies beyond step `after`."""
    attempts = folder.history()
    step = attempts[-1].non_finite if attempts else None
    return step if step and step > after else None


def seam_check(
    folder: RunFolder,
    attempts: Sequence[AttemptRecord],
    start: int,
    resumed: Manifest | None,
    numerics: Mapping[str, Any],
    faults: Sequence[str],
    total: int | None,
) -> seam.SeamCheck:
    """Gather what the seam is judged by. The curve must have been rolled back to step `start` already."""
    kept_rows = rows.last_rows(folder.metrics, seam.WINDOW)
    if attempts and start > attempts[0].start_step and (not kept_rows or kept_rows[-1]["step"] != start):
        console.warn(f"{folder.metrics} lacks the row of step {start}, so the curve will have a gap.")
    rolled_back = rows.rolled_back(folder.set_aside, start)
    extra = overlap.recorded_after(folder, resumed) if resumed else None
    if resumed and extra and total and any(attempt.total_steps not in (None, total) for attempt in attempts[-1:]):
        # The run has been lengthened, so a schedule may rightly set another rate for the step after the overlap.
        extra = extra.without([name for name, kind in resumed.kinds.items() if kind in ("optimizer", "scheduler")])
    to_repeat = [*rolled_back.values(), *(extra.rows.values() if extra else ())]
    # An attempt in between passes its numerics on through the checkpoints that it wrote.
    oldest = min((row.get("attempt", 0) for row in to_repeat), default=math.inf)
    involved = [attempt.numerics for attempt in attempts if attempt.number >= oldest]
    exact = not comparison.reasons_bits_may_differ(involved, numerics)
    splits = {(each.get("ranks"), each.get("trainer.micro_batches")) for each in (*involved, numerics)}
    return seam.SeamCheck(kept_rows, rolled_back, exact, faults, regrouped=len(splits) > 1, overlap=extra)
