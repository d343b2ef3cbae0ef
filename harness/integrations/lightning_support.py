"""This module refuses, by name and before any training, what the Lightning host could not resume exactly."""

import inspect
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from harness.integrations import lightning_private
from harness.integrations.versions import require_tested
from harness.runtime.errors import InputError

OLDEST = (2, 6)
NEWEST = (2, 6)

_TUNE_APART = "Tune with a Trainer of its own that is not attached, and then train with the result."
# The remedy for each of Lightning's callbacks that is refused.
_CALLBACKS = {
    "BatchSizeFinder": _TUNE_APART,
    "LearningRateFinder": _TUNE_APART,
    "ModelPruning": "It changes which parameters the model has. Prune before or after the run.",
    "OnExceptionCheckpoint": "It would resume from a file of its own. Drop it: the run is saved in any case.",
    "StochasticWeightAveraging": "It replaces the scheduler in mid-run. Use the WeightAveraging callback.",
}


def _unsupported(what: str, remedy: str) -> InputError:
    return InputError(f"harness.attach does not support {what}. {remedy}")


def check_trainer(trainer: Any, lightning: ModuleType) -> None:
    """Refuse a version, a strategy, a callback or a setting of the Trainer that is not supported."""
    distribution = "lightning" if lightning.__name__.startswith("lightning") else "pytorch-lightning"
    require_tested(distribution, lightning.__version__, OLDEST, NEWEST)
    _check_strategy(trainer.strategy, lightning.strategies)
    for callback in trainer.callbacks:
        for name, remedy in _CALLBACKS.items():
            if isinstance(callback, getattr(lightning.callbacks, name)):
                raise _unsupported(name, remedy)
    if trainer.fast_dev_run:
        raise _unsupported("fast_dev_run", "It would leave a run of a few steps in the folder. Try it without attach.")
    if lightning_private.validates_by_the_clock(trainer):
        raise _unsupported("a val_check_interval that is a time", "No two runs would agree. Give a number of batches.")
    if trainer.reload_dataloaders_every_n_epochs > 1:
        remedy = "A resume could not make the loader of an earlier epoch. Set it to 0 or 1."
        raise _unsupported(f"reload_dataloaders_every_n_epochs={trainer.reload_dataloaders_every_n_epochs}", remedy)


def _check_strategy(strategy: Any, strategies: ModuleType) -> None:
    library_classes = (cls for cls in type(strategy).__mro__ if cls.__module__.startswith(strategies.__name__))
    nearest = next(library_classes)
    if nearest not in (strategies.SingleDeviceStrategy, strategies.DDPStrategy):
        raise _unsupported(type(strategy).__name__, "Train on one device, or with strategy='ddp'.")
    if nearest is strategies.DDPStrategy and not lightning_private.starts_its_own_interpreters(strategy):
        raise _unsupported("ddp_spawn, ddp_fork or ddp_notebook", "Use strategy='ddp', in a script.")


def check_no_checkpoint(ckpt_path: Any) -> None:
    """Refuse a checkpoint of Lightning's own as the place to resume from."""
    if ckpt_path:
        raise _unsupported(
            f"ckpt_path ({ckpt_path})",
            "An attached trainer continues from its run's folder by itself, so leave ckpt_path out. "
            "To start from that file's weights, make the module with load_from_checkpoint.",
        )


def check_module(module: Any) -> None:
    """Refuse a module that draws its own training batches."""
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise _unsupported("training_step(dataloader_iter)", "Let training_step take one batch.")


def check_training_loader(loader: Any, is_first: bool) -> None:
    """Refuse training data that is not one DataLoader."""
    if not is_first:
        raise _unsupported("several training loaders", "Join their datasets in one DataLoader, as StackDataset does.")
    if not isinstance(loader, DataLoader):
        raise _unsupported(f"a {type(loader).__name__} as the training loader", "Give Lightning a torch DataLoader.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        remedy = "It makes its batches in a way of its own. Use a plain DataLoader: the run keeps its position."
        raise _unsupported(f"a {type(loader).__name__} as the training loader", remedy)
