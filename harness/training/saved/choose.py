"""This module finds and verifies the checkpoint that a path or URL on the command line stands for."""

from pathlib import Path

import safetensors

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.record import checkpoints
from harness.record.folder import RunFolder, refuse_folder_of_runs, runs_under
from harness.record.search import best_run
from harness.record.search.plan import SearchFolder
from harness.remote import mirrored
from harness.remote.locate import locate
from harness.runtime import console, urls
from harness.runtime.errors import InputError, RunError


def best_run_at(given: str) -> str:
    """Return the best run of the search or the sweep at a path or URL. Return any other name as it is."""
    if urls.is_url(given):
        url, step = mirrored.split(given)
        copies = mirrored.runs_at(url) if step is None else []
        is_folder_of_runs = bool(copies) and copies[0].url != url.rstrip("/")
        return str(best_run.among(copies, url)) if is_folder_of_runs else given
    path = Path(given).expanduser()
    if SearchFolder(path).is_search():
        return str(best_run.of_search(SearchFolder(path)))
    runs = [] if RunFolder(path).is_run() else runs_under(path)
    return str(best_run.among(runs, path)) if runs else given


def checkpoint_at(given: str | Path, best: bool = False, in_part: bool = False) -> CheckpointReader | None:
    """Return the verified checkpoint that a checkpoint folder, a run or a mirror's URL stands for.

    For a run that is its newest good checkpoint, or with `best` its best one. Return None for any other path,
    which may hold another program's checkpoint. `in_part` is for one rank of several: of a sharded checkpoint, it
    verifies only the files that it goes on to read.
    """
    if urls.is_url(given):
        return _in_mirror(str(given), best)
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"There is nothing at {path}. Give a run, a checkpoint or a file of weights.")
    run = RunFolder(path)
    if run.is_run():
        return _of_run(run, best, in_part)
    if best:
        raise InputError(f"--best chooses among a run's checkpoints, and {path} is not a run. Name the run.")
    if (path / manifest.NAME).is_file() or (path.parent.name == "checkpoints" and path.name.startswith("step-")):
        try:
            return _opened(path, in_part)
        except Damaged as problem:
            raise RunError(f"Checkpoint {path} is damaged: {problem}. Choose another.") from None
    refuse_folder_of_runs(path)
    return None


def _in_mirror(url: str, best: bool) -> CheckpointReader:
    """Fetch the checkpoint that a mirror's URL names, and open the local copy."""
    url, step = mirrored.split(url)
    if best and step is not None:
        raise InputError("--best chooses among a run's checkpoints. Name the run.")
    run = locate(url, mirrored.Wanted(checkpoints="best" if best else "newest", up_to=step))
    if step is not None and step not in store.steps(run.checkpoints):
        raise InputError(f"{url} has no checkpoint of step {step}. To list them: {console.command('status', url)}")
    return _of_run(run, best=False)


def _opened(path: Path, in_part: bool) -> CheckpointReader:
    """Open a checkpoint and then verify it. In that order, a live run's pruning cannot take the files away between."""
    try:
        opened = CheckpointReader.at(path, manifest.read(path), verifying=in_part)
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as problem:
        manifest.verify(path)  # which knows better what is wrong
        raise Damaged(str(problem)) from None
    if not (in_part and opened.manifest.format == manifest.SHARDED_FORMAT):
        manifest.verify(path)
    return opened


def _of_run(run: RunFolder, best: bool, in_part: bool = False) -> CheckpointReader:
    """Open a run's newest good checkpoint, or with `best` the one that the newest names as the best."""
    require_own = run.check_owner()

    def open_step(step: int) -> CheckpointReader:
        opened = _opened(store.path_of(run.checkpoints, step), in_part)
        require_own(opened.manifest)
        return opened

    newest = checkpoints.newest_good(run.checkpoints, open_step)
    if newest.checkpoint is None:
        if newest.damaged:
            lines = [f"Checkpoint {path} is damaged: {reason}." for path, reason in newest.damaged.items()]
            raise RunError("\n".join([f"No good checkpoint is left in {run}. Put back a copy of one.", *lines]))
        raise InputError(f"{run} has no checkpoint yet. Train it first.")
    newest.warn()
    if not best:
        return newest.checkpoint
    return checkpoint_at(_best(run, newest.checkpoint.manifest)) or newest.checkpoint


def _best(run: RunFolder, newest: Manifest) -> Path:
    """Return the path of the checkpoint that the newest manifest records as the run's best."""
    best = newest.notes.best
    if not best:
        raise InputError(f"{run} has no validation metric, so no checkpoint is the best. Drop --best.")
    path = store.path_of(run.checkpoints, best["step"])
    if not path.is_dir():
        raise InputError(
            f"The best {best['monitor']} came at step {best['step']}, which {run} has not kept. "
            "Name one of its checkpoints instead."
        )
    return path
