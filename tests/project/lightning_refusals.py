"""Assert that each unsupported use of Lightning is refused by name, and that it leaves no checkpoint."""

import tempfile
from pathlib import Path
from unittest import mock

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader

import harness

LOADER = DataLoader(torch.ones(8, 2), 4)


class Module(L.LightningModule):
    def __init__(self, callbacks=()):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.own_callbacks = list(callbacks)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_callbacks(self):
        return self.own_callbacks

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class DrawsItsOwn(Module):
    def training_step(self, dataloader_iter):
        raise AssertionError


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


def new_trainer(**settings):
    return L.Trainer(
        **{"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False, **settings}
    )


def assert_refused(name, trainer=None, module=None, loader=LOADER, **options):
    trainer = trainer or new_trainer()
    folder = Path(tempfile.mkdtemp(dir="."))
    with pytest.raises(harness.InputError, match=name):
        harness.attach(trainer, folder)
        trainer.fit(module or Module(), loader, **options)
    assert not list(folder.glob("checkpoints/*")), name


def with_strategy(cls):
    """Return a trainer with a strategy that needs a GPU, or a library that is not installed, to be constructed."""
    trainer = new_trainer()
    trainer._accelerator_connector.strategy = object.__new__(cls)
    return trainer


for strategy in (L.strategies.DeepSpeedStrategy, L.strategies.FSDPStrategy, L.strategies.ModelParallelStrategy):
    assert_refused(strategy.__name__, with_strategy(strategy))
assert_refused("ddp_spawn", new_trainer(strategy="ddp_spawn", devices=2))
assert_refused("ckpt_path", ckpt_path="last")
assert_refused("fast_dev_run", new_trainer(fast_dev_run=True))
assert_refused("val_check_interval", new_trainer(val_check_interval="00:00:10:00"))
assert_refused("reload_dataloaders_every_n_epochs=2", new_trainer(reload_dataloaders_every_n_epochs=2))
assert_refused(
    "OnExceptionCheckpoint", new_trainer(callbacks=[L.callbacks.OnExceptionCheckpoint(".")], enable_checkpointing=True)
)
assert_refused("LearningRateFinder", new_trainer(callbacks=[L.callbacks.LearningRateFinder()]))
assert_refused("StochasticWeightAveraging", module=Module([L.callbacks.StochasticWeightAveraging(0.1)]))
assert_refused("dataloader_iter", module=DrawsItsOwn())
assert_refused("several training loaders", loader={"first": LOADER, "second": LOADER})
assert_refused("OwnLoader", loader=OwnLoader(torch.ones(8, 2), 4))
assert_refused("a range as the training loader", loader=range(3))
assert_refused("no batch to train on", new_trainer(limit_train_batches=0))
with mock.patch.object(L, "__version__", "2.9.0"):
    assert_refused("this is 2.9.0")

used = new_trainer()
used.fit(Module(), LOADER)
assert_refused("has trained before", used)
assert_refused("attached to a run already", used)

given_a_file = new_trainer()
given_a_file.ckpt_path = "some.ckpt"
assert_refused("ckpt_path", given_a_file)
