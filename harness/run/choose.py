"""The checkpoint that a path on the command line stands for."""

from pathlib import Path

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.run.folder import RunFolder, refuse_folder_of_runs
from harness.runtime.errors import InputError, RunError


def checkpoint_at(given: str | Path, best: bool = False) -> tuple[Path, Manifest] | None:
    """A verified checkpoint. None if the path is something else, which may be another program's."""
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"There is nothing at {path}. Give a run, a checkpoint or a file of weights.")
    if (run := RunFolder(path)).is_run():
        if (found := store.newest_good(run.checkpoints)) is None:
            raise InputError(f"{run} has no checkpoint yet. Train it first.")
        if not best:
            return store.path_of(run.checkpoints, found.step), found
        path = _best(run, found)
    elif best:
        raise InputError(f"--best chooses among a run's checkpoints, and {path} is not a run. Name the run.")
    if (path / manifest.NAME).is_file() or (path.parent.name == "checkpoints" and path.name.startswith("step-")):
        try:
            return path, manifest.verify(path)
        except Damaged as problem:
            raise RunError(f"Checkpoint {path} is damaged: {problem}. Choose another.") from None
    refuse_folder_of_runs(path)
    return None


def _best(run: RunFolder, newest: Manifest) -> Path:
    if not (best := newest.notes.best):
        raise InputError(f"{run} has no validation metric, so no checkpoint is the best. Drop --best.")
    if not (path := store.path_of(run.checkpoints, best["step"])).is_dir():
        raise InputError(
            f"The best {best['monitor']} came at step {best['step']}, which {run} has not kept. "
            "Name one of its checkpoints instead."
        )
    return path
