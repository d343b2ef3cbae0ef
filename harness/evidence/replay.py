"""`check --replay`: training straight across a seam, to see whether it left any trace."""

import dataclasses
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint import manifest, store
from harness.config.validate import validate
from harness.evidence import scratch
from harness.evidence.compare import Comparison, Trace, compare
from harness.launch.saved_runs import trainer_settings
from harness.run import provenance
from harness.run.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError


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
    config, attempts = validate(trainer_settings(folder)), folder.history()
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
    threads = seams[-1].numerics.get("trainer.threads")
    config = scratch.quiet(
        dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, threads=threads)), end
    )
    pinned = manifest.read(store.path_of(folder.checkpoints, end)).notes.parent if before is None else None
    if pinned and config.fork and (parent := RunFolder(Path(config.fork).expanduser())).is_run():
        config.fork = str(store.path_of(parent.checkpoints, pinned["step"]))
    gone = InputError(
        f"{folder} began from {config.fork or config.init_from}, which is gone or has changed, and it has kept no "
        "checkpoint from before its seam. So there is nothing to replay from. Drop --replay."
    )
    if pinned and not Path(str(config.fork or config.init_from)).expanduser().exists():
        raise gone
    with tempfile.TemporaryDirectory(prefix="harness-replay-") as temporary:
        copy = scratch.new_run(Path(temporary, "run"), config)
        if before is not None:
            shutil.copytree(store.path_of(folder.checkpoints, before), store.path_of(copy.checkpoints, before))
            for name in manifest.read(store.path_of(folder.checkpoints, before)).frozen:
                shutil.copytree(folder.checkpoints / name, copy.checkpoints / name)
        scratch.train(config, copy)
        taken = manifest.read(store.path_of(copy.checkpoints, end)).notes.parent or {}
        if pinned and pinned.get("digest") not in (None, taken.get("digest")):
            raise gone
        comparison, numerics = compare(Trace.of(folder), Trace.of(copy)), copy.history()[-1].numerics
    involved = [one for one in attempts if one.start_step < end and (one.end_step or end) > start]
    excuses = [change for one in involved for change in provenance.changes(one.numerics, numerics)]
    excuses += ["trainer.deterministic is false"] * (not config.trainer.deterministic)
    return Replay(seam, start, end, comparison, list(dict.fromkeys(excuses)))
