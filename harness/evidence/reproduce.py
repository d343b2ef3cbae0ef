"""This module does `reproduce`: it trains a run again from the run's own record, and compares the two."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import store
from harness.config.schema import Config
from harness.config.settings import compare_flat
from harness.evidence import code_diff
from harness.evidence.compare import Comparison, compare_span
from harness.launch.rerun import RecordedRerun, workspace
from harness.launch.segments import segments_of
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError

FIRST_LOOK = 100  # steps; then four times as many each time, so that a difference ends the work early


@dataclass(frozen=True)
class Reproduction:
    """A Reproduction is the outcome of training the steps after `start` up to `end` again."""

    start: int
    end: int
    comparison: Comparison
    environment: list[str]  # what differs in the numerics, the machine and the packages
    requirements: str | None  # the path of a file with the packages as they were


def reproduce(folder: RunFolder, steps: int | None, config: Config | None, allow_writes: bool = False) -> Reproduction:
    """Train a run again, or only its first `steps`. `config` stands in for its own, to say where the data is now."""
    segments = segments_of(folder)
    if not segments:
        raise InputError(f"{folder} has no step yet, so there is nothing to reproduce. Train it first.")
    start = folder.history()[0].start_step
    last = segments[-1].end
    if steps and start + steps > last:
        raise InputError(f"{folder} has only {console.count(last - start, 'step')}. Lower --steps.")
    end = start + steps if steps else last
    if not all(segment.attempt.code for segment in segments):
        console.warn(f"An older release trained {folder}, and recorded no code. Today's files are used.")
    with workspace() as path:
        rerun = RecordedRerun(folder, path, config=config, allow_writes=allow_writes)
        for stop in _stops(folder, start, end):
            console.say(f"Training steps {rerun.step + 1} to {stop} again.")
            rerun.train_to(stop)
            comparison = compare_span(folder, rerun.folder, start, stop)
            if comparison.step is not None:
                break
        environment, requirements = _environment(rerun, comparison.step or end)
    return Reproduction(start, end, comparison, environment, requirements)


def _stops(folder: RunFolder, start: int, end: int) -> list[int]:
    """List the steps at which to pause and compare. One is the newest kept checkpoint, which has the whole state."""
    looks = (start + FIRST_LOOK * 4**power for power in range(16))
    kept = [step for step in store.steps(folder.checkpoints) if start < step <= end]
    return sorted({*(step for step in looks if step < end), *kept[-1:], end})


def _environment(rerun: RecordedRerun, step: int) -> tuple[list[str], str | None]:
    """Return how the rerun's surroundings differ from those that `step` had, and the path of its requirements file."""
    original = rerun.original
    then = next(segment.attempt for segment in rerun.segments if segment.end >= step)
    now = rerun.folder.history()[-1]
    machines = [{key: attempt.origin.get(key) for key in ("hardware", "python", "harness")} for attempt in (then, now)]
    differences = [*rerun.reasons_bits_may_differ(step), *map(str, compare_flat(*machines))]
    current_code = code_record.latest(rerun.folder)
    if not (then.code and current_code):
        return list(dict.fromkeys(differences)), None
    recorded_code = code_record.CodeRecord.at(original.code / then.code)
    differences += map(str, code_diff.packages(recorded_code, current_code))
    requirements = original.code / recorded_code.requirements
    if original.url:  # the local copy of a mirror is about to be deleted
        requirements = Path(shutil.copy(requirements, tempfile.gettempdir()))
    return list(dict.fromkeys(differences)), str(requirements)
