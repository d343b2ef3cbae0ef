"""This module holds every use of a private member of the Trainer of transformers, and of TRL's trainers.

No public hook can start the loop in a later epoch, or runs after an epoch's evaluation, so four private methods are
wrapped. The running sums behind the logged loss are private too. A test fails when any of these changes.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

# A subclass that has its own version of one of these does not train in the loop that `hooks` is written for.
LOOP_METHODS = ("_inner_training_loop", "_run_epoch")
# These sum up the loss between two logs. The last two are TRL's, which does the same for its further metrics.
RUNNING_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_total_train_tokens", "_metrics")


class LoopEvents(Protocol):
    """LoopEvents are the moments in a Trainer's loop that only a private method reaches."""

    def find_start(self) -> tuple[int, int]:
        """Return the epoch to begin with, and how many of its batches are used. `trainer.state` has just been made."""

    def before_epoch(self) -> None:
        """Act after `on_epoch_begin`, and before the epoch's first batch is drawn."""

    def after_epoch(self, epoch: int) -> None:
        """Act after `on_epoch_end`, and after the log, evaluation and save that it asks for."""

    def after_loop(self) -> None:
        """Act before the trainer sums the training up and loads its best model."""

    def load_best_model(self, from_output_dir: Callable[[], None]) -> None:
        """Load the best model. `from_output_dir` is the trainer's own way to do that."""


def hooks(events: LoopEvents) -> dict[str, Callable[..., Any]]:
    """Return wrappers for the Trainer's private methods, by name. Each takes the original method first."""

    def init_training_state(original: Callable[..., Any], *arguments: Any) -> tuple[int, int]:
        original(*arguments)
        return events.find_start()

    def run_epoch(original: Callable[..., Any], **arguments: Any) -> None:
        events.before_epoch()
        # The trainer counts from its start position only if it has a checkpoint. It finds no file under this one.
        is_mid_epoch = arguments["steps_trained_in_current_epoch"] > 0
        original(**arguments | {"resume_from_checkpoint": os.devnull if is_mid_epoch else None})
        events.after_epoch(arguments["epoch"])

    def finalize_training(original: Callable[..., Any], *arguments: Any) -> Any:
        events.after_loop()
        return original(*arguments)

    return {
        "_init_training_state": init_training_state,
        "_run_epoch": run_epoch,
        "_finalize_training": finalize_training,
        "_load_best_model": events.load_best_model,
    }


def running_sums(trainer: Any) -> dict[str, Any]:
    """Return those of the running sums that the trainer has by now."""
    return {name: vars(trainer)[name] for name in RUNNING_SUMS if name in vars(trainer)}


def put_running_sums(trainer: Any, sums: Mapping[str, Any]) -> None:
    """Give the trainer the running sums of a checkpoint, so that its final `train_loss` is that of the whole run."""
    for name, value in sums.items():
        if name == "_metrics":  # it has a defaultdict for each mode, which a checkpoint returns as a plain dict
            for mode, metrics in value.items():
                trainer._metrics[mode].clear()
                trainer._metrics[mode].update(metrics)
        else:
            setattr(trainer, name, value.to(trainer.args.device) if isinstance(value, torch.Tensor) else value)
    trainer._initial_global_step = 0


def keeps_generations(trainer: Any) -> bool:
    """Return whether the trainer generates samples and reuses them in later steps, as TRL's GRPOTrainer does."""
    return hasattr(trainer, "_buffered_inputs")


def save_without_pushing(trainer: Any, folder: str) -> None:
    """Save the model as the trainer does for a checkpoint. The public call would also push it to the Hub."""
    trainer.save_model(folder, _internal_call=True)
