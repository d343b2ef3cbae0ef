"""Train a small classifier with Lightning. lightning_attached.py is lightning_plain.py made resumable."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    """A point's label says whether it lies outside a circle. `jitter` moves it at random each time that it is read."""

    def __init__(self, count, jitter=0.0):
        self.points = torch.randn(count, 2)
        self.jitter = jitter

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + self.jitter * torch.randn(2), int(point.norm() > 1.2)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def training_step(self, batch):
        points, labels = batch
        loss = nn.functional.cross_entropy(self.net(points), labels)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        points, labels = batch
        self.log("val_accuracy", (self.net(points).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "train_loss_epoch"}}


L.seed_everything(0)
train_loader = DataLoader(Points(3200, jitter=0.05), batch_size=32, shuffle=True)
val_loader = DataLoader(Points(500), batch_size=100)
best = ModelCheckpoint(monitor="val_accuracy", mode="max")
trainer = L.Trainer(max_epochs=8, callbacks=[best])
trainer.fit(Classifier(), train_loader, val_loader)
print(f"best accuracy {best.best_model_score:.3f}, in {best.best_model_path}")
