"""This module does `check --replay`: it trains straight across a seam, to see whether the seam left any trace."""

from dataclasses import dataclass

from harness.evidence.compare import Comparison, compare_span
from harness.launch.rerun import RecordedRerun, workspace
from harness.launch.segments import Segment
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError


@dataclass(frozen=True)
class Replay:
    """A Replay is the outcome of training the steps after `start` up to `end` without the stop at `seam`."""

    seam: int
    start: int
    end: int
    comparison: Comparison
    reasons: list[str]  # why equal bits could not be demanded

    @property
    def verdict(self) -> str:
        if self.comparison.identical:
            return "exact"
        return "inconclusive" if self.reasons else "broken"


def replay(folder: RunFolder, intact: list[int], announce: bool, allow_writes: bool = False) -> Replay:
    """Replay the newest seam, between the checkpoints on either side of it. `intact` lists the good ones' steps."""
    resumes = [attempt for attempt in folder.history() if attempt.seam and attempt.start_step < max(intact, default=0)]
    if not resumes:
        raise InputError(
            f"{folder} has no seam with a checkpoint after it, so there is nothing to replay. Drop --replay."
        )
    seam = resumes[-1].start_step
    before = max((step for step in intact if step < seam), default=None)
    end = min(step for step in intact if step > seam)
    # One segment makes one process train all the steps, with the code, numerics and ranks of the resume.
    plan = [Segment(resumes[-1], end)]
    with workspace() as path:
        rerun = RecordedRerun(folder, path, before, plan=plan, allow_writes=allow_writes)
        if announce:
            console.say(f"Training steps {rerun.start + 1} to {end} again, straight across the seam at step {seam}.")
        rerun.train_to(end)
        comparison = compare_span(folder, rerun.folder, rerun.start, end)
        return Replay(seam, rerun.start, end, comparison, rerun.reasons_bits_may_differ(end))
