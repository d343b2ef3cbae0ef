"""`check --replay`: training straight across a seam, to see whether it left any trace."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import manifest, store
from harness.config.settings import is_own_loop
from harness.config.validate import validate
from harness.evidence.compare import Comparison, Trace, compare
from harness.launch import retrain, scratch
from harness.launch.saved_runs import trainer_settings
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import provenance
from harness.runtime import console, urls
from harness.runtime.errors import InputError
from harness.script.control import Orders


@dataclass(frozen=True)
class Replay:
    seam: int
    start: int
    end: int
    comparison: Comparison
    excuses: list[str]  # why equal bits could not be demanded

    @property
    def verdict(self) -> str:
        return "exact" if self.comparison.step is None else "inconclusive" if self.excuses else "broken"


def replay(folder: RunFolder, intact: list[int], announce: bool) -> Replay:
    attempts = folder.history()
    seams = [one for one in attempts if one.seam and one.start_step < max(intact, default=0)]
    if not seams:
        raise InputError(
            f"{folder} has no seam with a checkpoint after it, so there is nothing to replay. Drop --replay."
        )
    seam = seams[-1].start_step
    before = max((step for step in intact if step < seam), default=None)
    start, end = attempts[0].start_step if before is None else before, min(s for s in intact if s > seam)
    if announce:
        console.say(f"Training steps {start + 1} to {end} again, straight across the seam at step {seam}.")
    with tempfile.TemporaryDirectory(prefix="harness-replay-") as temporary:
        (copy := RunFolder(Path(temporary, "run"))).path.mkdir()
        copy.create(settings := recipe.settings_of(folder))
        if before is not None:
            retrain.copy_checkpoint(folder, before, copy)
        if is_own_loop(settings):
            _run_script(folder, seams[-1], copy, end)
        else:
            _train(folder, seams[-1], copy, end, from_the_start=before is None)
        comparison, numerics = compare(Trace.of(folder), Trace.of(copy)), copy.numerics()
    involved = [one for one in attempts if one.start_step < end and (one.end_step or end) > start]
    excuses = [change for one in involved for change in provenance.changes(one.numerics, numerics)]
    excuses += ["trainer.deterministic is false"] * (not numerics["trainer.deterministic"])
    return Replay(seam, start, end, comparison, list(dict.fromkeys(excuses)))


def _run_script(folder: RunFolder, attempt: AttemptRecord, copy: RunFolder, end: int) -> None:
    if not attempt.script or attempt.numerics.get("ranks", 1) > 1:
        raise InputError(
            f"{folder} was not made by a script in one process, which alone can be run again. Drop --replay."
        )
    scratch.run_script(attempt.script["words"], Orders(str(copy.path), end), attempt.script["cwd"])


def _train(folder: RunFolder, attempt: AttemptRecord, copy: RunFolder, end: int, from_the_start: bool) -> None:
    config = validate(trainer_settings(folder))
    config.trainer.threads = attempt.numerics.get("trainer.threads")
    pinned = manifest.read(store.path_of(folder.checkpoints, end)).notes.parent if from_the_start else None
    if (
        pinned
        and config.fork
        and config.fork_step is None
        and (parent := RunFolder(Path(config.fork).expanduser())).is_run()
    ):
        config.fork = str(store.path_of(parent.checkpoints, pinned["step"]))
    gone = InputError(
        f"{folder} began from {config.fork or config.init_from}, which is gone or has changed, and it has kept no "
        "checkpoint from before its seam. So there is nothing to replay from. Drop --replay."
    )
    source = str(config.fork or config.init_from)
    if pinned and not (urls.is_url(source) or Path(source).expanduser().exists()):
        raise gone
    scratch.train(scratch.quiet(config, end), copy)
    taken = manifest.read(store.path_of(copy.checkpoints, end)).notes.parent or {}
    if pinned and pinned.get("digest") not in (None, taken.get("digest")):
        raise gone
