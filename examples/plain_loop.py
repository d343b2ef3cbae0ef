"""Train a small classifier. own_loop.py is plain_loop.py made resumable."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(0)
    points = torch.randn(4500, 2)
    labels = (points.norm(dim=1) > 1.2).long()
    train, val = TensorDataset(points[:4000], labels[:4000]), TensorDataset(points[4000:], labels[4000:])
    model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)
    for epoch in range(20):
        model.train()
        for inputs, targets in DataLoader(train, batch_size=32, shuffle=True):
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            accuracy = sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(val, batch_size=250)) / len(val)
        print(f"epoch {epoch}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
