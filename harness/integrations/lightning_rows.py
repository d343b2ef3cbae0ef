"""This module turns what a LightningModule returns and logs into the values of a run's rows."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from harness.checkpoint.live.kinds import is_users
from harness.metrics import keys
from harness.script import logged_values


def of_output(trainer: Any, outputs: Any) -> dict[str, Any]:
    """Return the loss that `training_step` has returned, if it has returned one."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, torch.Tensor):
        return {}
    if trainer.accumulate_grad_batches > 1:  # Lightning has divided it by that
        loss = loss * trainer.accumulate_grad_batches
    return of_step({keys.LOSS: loss})


def of_step(logged: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a training step has logged, such as `train_acc` under train/acc."""
    return logged_values.by_key(_scalars(logged), in_step=True)


def of_validation(results: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return a validation's metrics. Both `val_acc` and a plain `acc` are under val/acc."""
    row = {}
    for logged in results:
        for name, value in _scalars(logged).items():
            key = keys.of_name(name, in_step=True)
            is_validation = key.startswith(("val/", "test/"))
            row[key if is_validation else f"val/{name.removeprefix('val_')}"] = float(value)
    return row


def of_epoch(logged: Mapping[str, Any]) -> dict[str, float]:
    """Return the values at the end of a training epoch, such as an `on_epoch` mean, under epoch/NAME."""
    row = {}
    for name, value in _scalars(logged).items():
        key = keys.of_name(name, in_step=False)
        row[key if keys.is_evaluation(key) else f"epoch/{name.replace('/', '_')}"] = float(value)
    return row


def _scalars(logged: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Leave out what is more than one number, as a confusion matrix is."""
    return {name: value for name, value in logged.items() if value.numel() == 1}


def loose_values(trainer: Any) -> dict[str, Any]:
    """Return the attributes of the user's callbacks and DataModule, in which a drill looks for unsaved state."""
    owners = filter(None, (*trainer.callbacks, trainer.datamodule))
    return {
        f"{type(owner).__name__}.{name}": value
        for owner in owners
        if is_users(owner)
        for name, value in vars(owner).items()
        if isinstance(value, int | float | list | torch.Tensor)
    }
