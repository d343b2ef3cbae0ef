"""`reproduce`: a run trained again from its own record, and compared."""

import dataclasses
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import store
from harness.config.schema import Config
from harness.config.settings import compare_flat, is_own_loop
from harness.evidence import code_diff, curves
from harness.evidence.compare import Comparison, Trace, compare
from harness.launch.retrain import Retraining
from harness.record import code_record, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import provenance
from harness.runtime import console
from harness.runtime.errors import InputError

FIRST_LOOK = 100  # steps; then four times as many each time, so that a difference ends the work early


@dataclass(frozen=True)
class Reproduction:
    start: int
    end: int
    comparison: Comparison
    environment: list[str]  # what is not as it was
    requirements: str | None  # the path of a file with the packages as they were


def reproduce(folder: RunFolder, steps: int | None, config: Config | None) -> Reproduction:
    with tempfile.TemporaryDirectory(prefix="harness-reproduce-", ignore_cleanup_errors=True) as temporary:
        if not folder.history() or not (again := Retraining(folder, Path(temporary, "run"), config=config)).stretches:
            raise InputError(f"{folder} has no step yet, so there is nothing to reproduce. Train it first.")
        start, last = again.step, again.stretches[-1].end
        if steps and start + steps > last:
            raise InputError(f"{folder} has only {console.count(last - start, 'step')}. Lower --steps.")
        end = start + steps if steps else last
        if not all(one.attempt.code for one in again.stretches):
            console.warn(f"An older release trained {folder}, and recorded no code. Today's files are used.")
        for stop in _stops(folder, start, end):
            console.say(f"Training steps {again.step + 1} to {stop} again.")
            again.train_to(stop)
            if (comparison := _compared(folder, again.copy, start, stop)).step is not None:
                break
        then = next(one.attempt for one in again.stretches if one.end >= (comparison.step or end))
        environment, requirements = _environment(folder, then, again.copy)
    return Reproduction(start, end, comparison, environment, requirements)


def _stops(folder: RunFolder, start: int, end: int) -> list[int]:
    """Among them is the newest kept checkpoint, at which the whole state can be compared."""
    looks = (start + FIRST_LOOK * 4**power for power in range(16))
    kept = [step for step in store.steps(folder.checkpoints) if start < step <= end]
    return sorted({*(step for step in looks if step < end), *kept[-1:], end})


def _compared(folder: RunFolder, copy: RunFolder, start: int, stop: int) -> Comparison:
    # A script may log times under any name.
    found = compare(Trace.of(folder), Trace.of(copy), every_key=not is_own_loop(recipe.settings_of(folder)))
    if found.steps < stop - start:
        both = set(curves.read(folder.metrics).steps.tolist()) & set(curves.read(copy.metrics).steps.tolist())
        lacking = next((step for step in range(start + 1, found.step or stop + 1) if step not in both), None)
        return dataclasses.replace(found, row_step=lacking, key=None, values=None) if lacking else found
    return found


def _environment(folder: RunFolder, then: AttemptRecord, copy: RunFolder) -> tuple[list[str], str | None]:
    now = copy.history()[-1]
    machines = ({key: one.origin.get(key) for key in ("hardware", "python", "harness")} for one in (then, now))
    found = [*provenance.changes(then.numerics, now.numerics), *map(str, compare_flat(*machines))]
    found += ["trainer.deterministic is false"] * (not then.numerics.get("trainer.deterministic", True))
    if not (then.code and (current := code_record.latest(copy))):
        return list(dict.fromkeys(found)), None
    record = code_record.CodeRecord.at(folder.code / then.code)
    found += map(str, code_diff.packages(record, current))
    requirements = folder.code / record.requirements
    if folder.url:  # its copy is about to be deleted
        requirements = Path(shutil.copy(requirements, tempfile.gettempdir()))
    return list(dict.fromkeys(found)), str(requirements)
