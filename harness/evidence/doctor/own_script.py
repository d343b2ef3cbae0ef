"""This is the script with a loop of its own that the full test kills and resumes: own_script FOLDER DEVICE STEPS."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from harness.evidence.doctor import workloads
from harness.script.run import Run

BATCH = 4
EPOCHS = 2


def train(folder: str, device: str, steps: int) -> None:
    """Train a small convolutional network, as a user's script would."""
    with Run(folder) as run:
        layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(workloads.DROPOUT)
        model = nn.Sequential(*layers, nn.Conv2d(8, workloads.CLASSES, 1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        loader = DataLoader(workloads.Masks(steps * BATCH // EPOCHS, size=16), BATCH, shuffle=True)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.epochs(EPOCHS):
            for images, classes in run.batches(loader):
                loss = F.cross_entropy(model(images.to(device)), classes.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                run.log(loss=loss)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
