"""The checkpoint that a path on the command line stands for."""

from pathlib import Path

import safetensors

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.record.folder import RunFolder, refuse_folder_of_runs
from harness.remote import mirrored
from harness.runtime import console, urls
from harness.runtime.errors import InputError, RunError


def checkpoint_at(given: str | Path, best: bool = False) -> CheckpointReader | None:
    """A verified checkpoint. None if the path is something else, which may be another program's."""
    if urls.is_url(given):
        return _in_mirror(str(given), best)
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"There is nothing at {path}. Give a run, a checkpoint or a file of weights.")
    if (run := RunFolder(path)).is_run():
        return _of_run(run, best)
    if best:
        raise InputError(f"--best chooses among a run's checkpoints, and {path} is not a run. Name the run.")
    if (path / manifest.NAME).is_file() or (path.parent.name == "checkpoints" and path.name.startswith("step-")):
        try:
            return _opened(path)
        except Damaged as problem:
            raise RunError(f"Checkpoint {path} is damaged: {problem}. Choose another.") from None
    refuse_folder_of_runs(path)
    return None


def _in_mirror(url: str, best: bool) -> CheckpointReader:
    url, step = mirrored.split(url)
    if best and step is not None:
        raise InputError("--best chooses among a run's checkpoints. Name the run.")
    run = mirrored.run_at(url, mirrored.Wanted(checkpoints="best" if best else "newest", up_to=step))
    if step is not None and step not in store.steps(run.checkpoints):
        raise InputError(f"{url} has no checkpoint of step {step}. To list them: {console.command('status', url)}")
    return _of_run(run, best=False)


def _opened(path: Path) -> CheckpointReader:
    """Its files are opened before they are verified, so that a live run's pruning cannot take them afterwards."""
    try:
        opened = CheckpointReader.at(path, manifest.read(path))
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as problem:
        manifest.verify(path)  # which knows better what is wrong
        raise Damaged(str(problem)) from None
    manifest.verify(path)
    return opened


def _of_run(run: RunFolder, best: bool) -> CheckpointReader:
    vet, damaged = run.vet(), []
    for step in reversed(store.steps(run.checkpoints)):
        path = store.path_of(run.checkpoints, step)
        try:
            vet((opened := _opened(path)).manifest)
        except Damaged as problem:
            if not path.exists():  # pruned meanwhile, so there is a newer one
                return _of_run(run, best)
            damaged.append(f"Checkpoint {path} is damaged: {problem}.")
            continue
        for line in damaged:
            console.warn(f"{line} Using step {step} instead.")
        return (checkpoint_at(_best(run, opened.manifest)) or opened) if best else opened
    if damaged:
        raise RunError("\n".join([f"No good checkpoint is left in {run}. Put back a copy of one.", *damaged]))
    raise InputError(f"{run} has no checkpoint yet. Train it first.")


def _best(run: RunFolder, newest: Manifest) -> Path:
    if not (best := newest.notes.best):
        raise InputError(f"{run} has no validation metric, so no checkpoint is the best. Drop --best.")
    if not (path := store.path_of(run.checkpoints, best["step"])).is_dir():
        raise InputError(
            f"The best {best['monitor']} came at step {best['step']}, which {run} has not kept. "
            "Name one of its checkpoints instead."
        )
    return path
