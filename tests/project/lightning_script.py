"""A Lightning user's script: `lightning_script.py FOLDER SETUP [NAME=VALUE ...]`. Each setup combines several features.

FAULT in the environment is `kill` or `stop`, a hook, and the number of batches that have begun by then.
"""

import ast
import importlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import harness

folder, setup, *overrides = sys.argv[1:]
options = {name: ast.literal_eval(value) for name, _, value in (word.partition("=") for word in overrides)}
L = importlib.import_module("pytorch_lightning" if setup in ("plateau", "ddp_manual") else "lightning.pytorch")
hidden_state = options.pop("hidden_state", False)
BATCHES = 7  # in an epoch, on each rank
ranks = 2 if setup.startswith("ddp") else 1


class Points(Dataset):
    """Each sample is augmented with numbers from all three global generators."""

    def __init__(self, count):
        self.inputs = torch.linspace(-9, 9, count * 6).sin().view(count, 6)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(6) + float(np.random.normal()) + random.random()
        return self.inputs[index] + 0.1 * noise, int(self.inputs[index, 0] > 0)


class Stream(IterableDataset):
    def __iter__(self):
        points = Points(4 * BATCHES)
        return (points[index] for index in range(len(points)))


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = torch.utils.data.random_split(Points(4 * BATCHES * ranks + 8), [4 * BATCHES * ranks, 8])
        self.batches_seen = 0

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches_seen += self.trainer.training
        return batch[0] + 1e-3 * self.batches_seen, batch[1]

    def state_dict(self):
        return {"batches_seen": self.batches_seen}

    def load_state_dict(self, state):
        self.batches_seen = state["batches_seen"]


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.head = nn.Linear(8, 2)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.val_auroc = torchmetrics.AUROC("multiclass", num_classes=2)
        self.best_auroc = torchmetrics.MaxMetric()
        self.calls = 0

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def on_save_checkpoint(self, checkpoint):
        if not hidden_state:
            checkpoint["calls"] = self.calls

    def on_load_checkpoint(self, checkpoint):
        self.calls = checkpoint.get("calls", 0)

    def on_train_start(self):
        self.best_auroc.reset()  # as lightning-hydra-template does, to forget the sanity check

    def on_train_epoch_start(self):
        self.smoothing = 0.1 * float(torch.rand(()))
        with torch.no_grad():
            self.head.bias.mul_(0.9)

    def loss(self, batch):
        self.calls += 1
        logits = self(batch[0]) * (1 + 0.01 * self.calls)
        loss = nn.functional.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)
        self.train_accuracy(logits, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + 0.01 * batch_idx)

    def validation_step(self, batch):
        logits = self(batch[0])
        self.val_auroc.update(logits.float(), batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("auroc", self.val_auroc)

    def on_validation_epoch_end(self):
        self.best_auroc.update(self.val_auroc.compute())
        self.log("best_auroc", self.best_auroc.compute())

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 0.02)
        schedulers = torch.optim.lr_scheduler
        if setup == "automatic":
            scheduler = schedulers.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches)
            config = {"scheduler": scheduler, "interval": "step"}
        elif setup == "plateau":
            scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
            config = {"scheduler": scheduler, "monitor": "train_loss_epoch"}
        else:
            config = {"scheduler": schedulers.ExponentialLR(optimizer, 0.7)}
        return {"optimizer": optimizer, "lr_scheduler": config}


class TwoOptimizers(Classifier):
    """The second backward leaves gradients in the first optimizer's parameters, which the next step adds to."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.manual_backward(self.loss(batch))
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(self.body.parameters(), 0.02), torch.optim.SGD(self.head.parameters(), 0.1, 0.9)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)]


class Unfreeze(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Fault(L.Callback):
    def strike(self, trainer, hook):
        action, where, batches = os.environ.get("FAULT", "none none 0").split()
        is_due = where == hook and trainer.fit_loop.total_batch_idx + 1 == int(batches)
        if is_due and trainer.is_global_zero:
            del os.environ["FAULT"]
            if action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_batch_end(self, trainer, *_):
        self.strike(trainer, "batch")

    def on_validation_batch_end(self, trainer, *_):
        self.strike(trainer, "validation")

    def on_train_epoch_end(self, trainer, *_):
        self.strike(trainer, "epoch_end")

    def on_train_epoch_start(self, trainer, *_):
        if not trainer.train_dataloader.persistent_workers:
            next(iter(trainer.train_dataloader))  # a look at the data must not move the run's position
        self.strike(trainer, "epoch_start")

    def on_train_end(self, trainer, *_):
        self.strike(trainer, "train_end")


callbacks = [Fault()]
settings = {"max_epochs": 4, "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
data = {"datamodule": Data()}
if setup == "automatic":
    callbacks += [
        L.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2),
        L.callbacks.EMAWeightAveraging(decay=0.9),
    ]
    callbacks += [L.callbacks.LearningRateMonitor(), L.callbacks.Timer("00:01:00:00")]
    settings |= {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "precision": "bf16-mixed"}
    settings |= {"val_check_interval": 0.5, "enable_progress_bar": True, "enable_checkpointing": True}
    settings |= {"logger": L.loggers.CSVLogger(f"{folder}-files"), "log_every_n_steps": 1}
elif setup == "plateau":
    callbacks += [L.callbacks.EarlyStopping("val_loss", min_delta=10, patience=3), Unfreeze()]
    callbacks += [L.callbacks.ModelCheckpoint(f"{folder}-files", monitor="train_loss_epoch", save_last=True)]
    settings |= {"max_epochs": 9, "enable_checkpointing": True}
    data = {
        "train_dataloaders": DataLoader(Points(4 * BATCHES), 4, shuffle=True, num_workers=2, persistent_workers=True),
        "val_dataloaders": DataLoader(Points(8), 4),
    }
elif setup == "manual":
    settings |= {"max_epochs": -1, "max_steps": 2 * 26}
    data = {"train_dataloaders": DataLoader(Stream(), 4), "val_dataloaders": DataLoader(Points(8), 4)}
else:
    settings |= {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2 if setup == "ddp" else 1}

L.seed_everything(3, verbose=False)
module = TwoOptimizers() if setup.endswith("manual") else Classifier()
trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, enable_model_summary=False, **(settings | options))
harness.attach(trainer, folder, every_steps=4, progress=False, tensorboard=False, mirror=os.environ.get("MIRROR"))
trainer.fit(module, **data)

if trainer.is_global_zero:
    best = trainer.checkpoint_callback
    outcome = {
        "weights": {name: value.tolist() for name, value in module.state_dict().items()},
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "counters": [trainer.current_epoch, trainer.global_step],
    }
    if best:
        weights = torch.load(best.best_model_path)["state_dict"]
        outcome["best"] = [Path(best.best_model_path).name, float(best.best_model_score)]
        outcome["best_weights"] = {name: value.tolist() for name, value in weights.items()}
        outcome["files"] = sorted(
            str(path.relative_to(f"{folder}-files")) for path in Path(f"{folder}-files").rglob("*.ckpt")
        )
    Path(f"{folder}.json").write_text(json.dumps(outcome))
