"""`CheckpointFiles` lets Lightning's ModelCheckpoint end a resumed run with the files of an undisturbed one.

Left alone, it would forget its best models when the logger moves on to a new version folder. It would also take a file
from the steps that a kill has undone for a stranger's, and write that step's model beside it as `-v1`.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.integrations import lightning_private
from harness.integrations.replacing import muted, wrapped
from harness.run.core import RunCore
from harness.runtime import files

JOURNAL = "lightning-files.jsonl"  # in the run's folder: each file that Lightning has created, and in which step

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class CheckpointFiles:
    """CheckpointFiles saves and restores a trainer's ModelCheckpoint callbacks, and knows which files are theirs."""

    def __init__(self, trainer: Any, callbacks: list[Any], core: RunCore) -> None:
        """Make it before the callbacks' `setup`, which gives a folder to those that have none."""
        self._trainer = trainer
        self._core = core
        self.callbacks = callbacks
        self._has_default_folder = {id(callback) for callback in callbacks if callback.dirpath is None}
        self._journal = core.options.folder.path / JOURNAL
        self._undone = core.options.ranks.on_rank0(self._created_after_checkpoint)

    def _created_after_checkpoint(self) -> set[str]:
        """Return the files that steps after the resumed checkpoint have created."""
        if not self._journal.exists():
            return set()
        files.repair_tail(self._journal)
        records = filter(None, map(files.parse_record, self._journal.read_bytes().splitlines()))
        latest_steps = {record["path"]: record["step"] for record in records}
        return {path for path, step in latest_steps.items() if step > self._core.step}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Note each new file in the journal, and have the files of undone steps written over."""
        with contextlib.ExitStack() as undo:
            for callback in self.callbacks:
                undo.enter_context(wrapped(callback, "file_exists", self._file_exists))
            yield

    def _file_exists(self, exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        """Answer a callback that is looking for a free name. It takes the first one that is said not to exist."""
        path = os.fspath(path)
        if path not in self._undone and exists(path, trainer):
            return True
        self._undone.discard(path)
        if self._core.options.ranks.leads:
            with open(self._journal, "a", encoding="utf-8") as journal:
                journal.write(json.dumps({"step": self._core.step + 1, "path": path}) + "\n")
        return False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the callbacks from writing or deleting a file, for steps that will be undone."""
        with contextlib.ExitStack() as undo:
            for callback in self.callbacks:
                for hook in _SAVING_HOOKS:
                    undo.enter_context(muted(callback, hook))
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return each callback's state, with what its own `state_dict` leaves out."""
        return {
            callback.state_key: {
                "state": callback.state_dict(),
                "attributes": lightning_private.checkpoint_attributes(callback),
            }
            for callback in self.callbacks
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore each callback. One that was given no folder goes on in the folder that it had."""
        for callback in self.callbacks:
            if callback.state_key not in saved:
                continue
            state = saved[callback.state_key]["state"]
            if id(callback) in self._has_default_folder:
                callback.dirpath = state["dirpath"]
            callback.load_state_dict(_moved(state, callback.dirpath))
            callback.current_score = state["current_score"]
            vars(callback).update(saved[callback.state_key]["attributes"])


def _moved(state: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Return a ModelCheckpoint's state with its paths in `folder`, for a project that has moved since it was saved."""

    def move(path: str) -> str:
        is_inside = path.startswith(state["dirpath"])
        return folder + path.removeprefix(state["dirpath"]) if is_inside else path

    return {
        **state,
        **{key: move(state[key]) for key in _PATHS},
        "dirpath": folder,
        "best_k_models": {move(path): score for path, score in state["best_k_models"].items()},
    }
