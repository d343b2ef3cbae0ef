"""This module carries out `load_best_model_at_end`, also on a machine that has lost the Trainer's `output_dir`."""

import os
from collections.abc import Callable
from typing import Any

from harness.checkpoint import manifest, modules, store
from harness.checkpoint.reader import CheckpointReader
from harness.integrations import transformers_private
from harness.run.core import RunCore
from harness.runtime import console
from harness.runtime.errors import RunError


def load_best_model(trainer: Any, core: RunCore, from_output_dir: Callable[[], None]) -> None:
    """Load the trainer's best model from the run's checkpoint of that step, which has checksums and is mirrored.

    If the run has kept no such checkpoint, the trainer's own is loaded.
    """
    best_folder = trainer.state.best_model_checkpoint
    step = int(best_folder.rpartition("-")[2])
    ranks = core.options.ranks
    checkpoints = core.options.folder.checkpoints
    saved = ranks.on_rank0(lambda: _verified(core, step))
    has_folder = ranks.on_rank0(lambda: os.path.isdir(best_folder))
    if saved:
        modules.restore(trainer.model, CheckpointReader.at(store.path_of(checkpoints, step), saved), "model")
        if not has_folder:  # the trainer, and many a script, count on finding it
            transformers_private.save_without_pushing(trainer, best_folder)
    elif has_folder:
        from_output_dir()
    else:
        export = console.command("export", core.options.folder, "--step", step, "-o", "best.pt")
        raise RunError(
            f"The run is finished, but its best model cannot be loaded: {best_folder} is gone, and the run has no "
            f"sound checkpoint of step {step}. To train that step again: {export}"
        )


def _verified(core: RunCore, step: int) -> manifest.Manifest | None:
    """Return the manifest of a step's checkpoint, if the run has one and every byte of it is sound."""
    checkpoints = core.options.folder.checkpoints
    if step not in store.steps(checkpoints):
        return None
    try:
        return store.verify(checkpoints, step)
    except manifest.Damaged as problem:
        console.warn(f"The checkpoint of the best step, {step}, is damaged: {problem}")
        return None


def forget_lost_folder(trainer: Any) -> None:
    """Stop the trainer from looking for a best checkpoint that is gone, and that it was not asked to load."""
    best_folder = trainer.state.best_model_checkpoint
    if best_folder and not trainer.args.load_best_model_at_end and not os.path.isdir(best_folder):
        console.warn(f"{best_folder} is gone. `harness export --best` gives the run's own best checkpoint.")
        trainer.state.best_model_checkpoint = None
