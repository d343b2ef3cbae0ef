"""A run's state at any step: a kept checkpoint, or one that is recomputed from the one before it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint import manifest, store
from harness.launch import retrain
from harness.metrics import keys, rows
from harness.record.folder import RunFolder
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.run import provenance
from harness.runtime import console
from harness.runtime.errors import InputError, RunError


@contextlib.contextmanager
def checkpoint(name: str, step: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="harness-step-", ignore_cleanup_errors=True) as temporary:
        put(name, step, copy := RunFolder(Path(temporary, "run")))
        yield store.path_of(copy.checkpoints, step)


def put(name: str, step: int, target: RunFolder) -> None:
    """Make `target` a folder that has the run's checkpoint of that step."""
    folder = locate.run(name, Wanted(logs=True, checkpoints="newest", up_to=step))
    first = next((one.start_step for one in folder.history()), 0)
    last = max([first, *(one.end for one in retrain.stretches(folder))])
    if not folder.history() or not first <= step <= last:
        raise InputError(f"{folder} has steps {first} to {last}, and no step {step}. Choose one of those.")
    shutil.rmtree(target.path, ignore_errors=True)
    start = next(
        (one for one in reversed(store.steps(folder.checkpoints)) if one <= step and _is_good(folder, one)), None
    )
    if start == step:
        retrain.copy_checkpoint(folder, step, target)
        return
    console.say(f"Recomputing step {step} of {folder}, from step {first if start is None else start}.")
    again = retrain.Retraining(folder, target.path, start)
    again.train_to(step)
    _require_same_curve(folder, again)


def _is_good(folder: RunFolder, step: int) -> bool:
    try:
        return bool(store.verify(folder.checkpoints, step, folder.vet()))
    except manifest.Damaged as problem:
        console.warn(f"Checkpoint {store.path_of(folder.checkpoints, step)} is damaged: {problem}.")
        return False


def _require_same_curve(folder: RunFolder, again: retrain.Retraining) -> None:
    for old, new in rows.shared(folder.metrics, again.copy.metrics):
        if key := next((key for key in old if keys.is_loss(key) and old[key] != new.get(key, old[key])), None):
            fault = f"At step {old['step']}, {key} is now {new[key]!r}, and was {old[key]!r}"
            then = next(one.attempt.numerics for one in again.stretches if one.end >= old["step"])
            excuses = provenance.changes(then, again.copy.numerics())
            excuses += ["trainer.deterministic is false"] * (not then.get("trainer.deterministic", True))
            if not excuses:
                raise RunError(f"{fault}, so this is not the run's state. Name a kept checkpoint, or try a drill.")
            console.warn(f"{fault}. So this is not the run's state bit for bit: {'; '.join(excuses)}.")
            return
