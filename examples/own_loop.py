"""Train a small classifier. own_loop.py is plain_loop.py made resumable."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from harness import Run

torch.manual_seed(0)
points = torch.randn(4500, 2)
labels = (points.norm(dim=1) > 1.2).long()
loader = DataLoader(TensorDataset(points[:4000], labels[:4000]), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)

with Run("runs/own_loop") as run:
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.epochs(20):
        model.train()
        for inputs, targets in run.batches(loader):
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        scheduler.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(points[4000:]).argmax(1) == labels[4000:]).float().mean()
        print(f"epoch {epoch}: accuracy {accuracy:.3f}")
