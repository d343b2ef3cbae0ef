"""An ordinary training script: dict batches, a collate_fn, a scheduler by epoch, and early stopping."""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from harness import Run

import mine

folder, epochs = sys.argv[1], int(os.environ.get("EPOCHS", 3))
rate, leave_at = float(os.environ.get("RATE", 0.05)), int(os.environ.get("LEAVE_AT", -1))


def collate(samples):
    batch = torch.utils.data.default_collate(samples)
    return {**batch, "image": batch["image"] * (1 + torch.rand(()) / 10)}


options = {"every_steps": int(os.environ.get("EVERY", 5)), "mirror": os.environ.get("MIRROR")}
with Run(folder, seed=3, recipe={"lr": rate, "shape": (3, 8)}, **options) as run:
    net = mine.Net()
    optimizer = torch.optim.SGD(net.parameters(), rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    counts = {"starts": 0, "ends": 0}
    run.track(scheduler=scheduler, optimizer=optimizer, net=net, counts=counts)
    data = mine.Indexed(int(os.environ.get("COUNT", 54)))
    for epoch in run.epochs(epochs):
        counts["starts"] += 1
        gain = 1 + torch.rand(()) / 10
        for batch in run.batches(data, 8, collate_fn=collate, num_workers=int(os.environ.get("WORKERS", 0))):
            loss = F.cross_entropy(net(gain * batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if run.step + 1 == leave_at:
                break
        if run.step == leave_at:
            break
        scheduler.step()
        counts["ends"] += 1
        if os.environ.get("DIE_AFTER_EPOCH") == str(epoch):
            mine.FAULTS["kill"]()
        run.log(val_loss=torch.rand(()), **{"=1+1/x": 1})
    run.log(test_accuracy=0.5)
    Path(f"{folder}.done").write_text(f"{run.step} {counts}")
