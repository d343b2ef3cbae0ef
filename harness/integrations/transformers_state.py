"""These classes save what a Trainer and its callbacks remember, beside the model, the optimizer and the scheduler."""

import collections
import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from harness.checkpoint.live.kinds import is_users
from harness.integrations import transformers_private
from harness.record import comparison

# The other fields of a TrainerState follow from the arguments, or say which process this is.
_STATE_FIELDS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step")


class Progress:
    """Progress is a Trainer's place in its loop, with its history, its best score and its running sums.

    It holds no time and no path, so two equal runs have equal checkpoints.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.batches_in_epoch = 0  # how many the finished steps of the current epoch have used
        self.stopped_early = False  # whether a callback has ended the training before its last step
        self.max_steps = trainer.state.max_steps  # the run's length when this was saved

    def state_dict(self) -> dict[str, Any]:
        """Return the progress. The history is one text, since a checkpoint compares each value by itself."""
        trainer = self._trainer
        state = trainer.state
        history = [_without_measurements(entry) for entry in state.log_history]
        return {
            **{field: getattr(state, field) for field in _STATE_FIELDS},
            "best_folder": state.best_model_checkpoint and os.path.basename(state.best_model_checkpoint),
            "log_history": json.dumps(history, default=_as_json),
            "current_flos": trainer.current_flos,
            "sums": transformers_private.running_sums(trainer),
            "batches_in_epoch": self.batches_in_epoch,
            "stopped_early": self.stopped_early,
            "max_steps": self.max_steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Put the progress of a checkpoint into the trainer."""
        trainer = self._trainer
        state = trainer.state
        for field in _STATE_FIELDS:
            setattr(state, field, saved[field])
        best_folder = saved["best_folder"]
        state.best_model_checkpoint = best_folder and os.path.join(trainer.args.output_dir, best_folder)
        state.log_history = json.loads(saved["log_history"])
        trainer.current_flos = saved["current_flos"]
        transformers_private.put_running_sums(trainer, saved["sums"])
        self.batches_in_epoch = saved["batches_in_epoch"]
        self.stopped_early = saved["stopped_early"]
        self.max_steps = saved["max_steps"]


def _without_measurements(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if not comparison.is_measurement(name)}


def _as_json(value: Any) -> Any:
    """Return a logged value that JSON lacks: an array's numbers, or else the name of its class."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class Callbacks:
    """Callbacks saves the state that a Trainer's callbacks export, and the changed attributes of the user's own."""

    # A checkpoint keeps the attributes that change in a tracked object of the user's, and in the user's objects within
    # it. It does not compare them, since some are timers. This line asks for that treatment.
    __module__ = "__main__"

    def __init__(self, callbacks: list[Any]) -> None:
        named = dict(_by_name(callbacks))
        self._exporting = tuple(pair for pair in named.items() if isinstance(pair[1], ExportableState))
        vars(self).update({name: callback for name, callback in named.items() if is_users(callback)})

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes that each callback exports."""
        return {"exported": {name: callback.state().get("attributes", {}) for name, callback in self._exporting}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Set the exported attributes on the callbacks themselves, which the script may hold too."""
        for name, callback in self._exporting:
            for attribute, value in saved["exported"].get(name, {}).items():
                setattr(callback, attribute, value)


def _by_name(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each callback under the name of its class, with a number if an earlier one has that class."""
    counts: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        yield (name if counts[name] == 1 else f"{name}_{counts[name]}"), callback


def untracked_values(trainer: Any) -> dict[str, Any]:
    """Return the script's globals and the attributes that a subclass gives the trainer, for a drill to watch."""
    methods = inspect.getmembers(transformers.Trainer, inspect.isfunction)
    inherited = {name for _, method in methods for name in inspect.unwrap(method).__code__.co_names}
    added = {f"trainer.{name}": value for name, value in vars(trainer).items() if name not in inherited}
    script = {name: value for name, value in vars(sys.modules["__main__"]).items() if not name.startswith("__")}
    return script | added
