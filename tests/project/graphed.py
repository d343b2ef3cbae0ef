"""Models, tasks and optimizers that a CUDA graph must either repeat exactly or refuse."""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import mine

PASSES = 0


class Net(nn.Module):
    """It draws and counts on the device alone, and changes its input in place."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 5, 3), nn.Flatten())
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(80, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls.add_(1)
            x.add_(torch.randn_like(x) / 10)
        return self.head(self.dropout(self.body(self.quirk(x))))

    def quirk(self, x):
        return x


class Caching(Net):
    mask = None

    def quirk(self, x):
        if self.mask is None and x.is_cuda:
            self.mask = torch.ones(8, 8, device=x.device).tril()
        return x if self.mask is None else x * self.mask


class Diverging(Net):
    def quirk(self, x):
        return torch.where(self.calls == 13, torch.nan, x)


class Schedule:
    def __init__(self):
        self.step = 0


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.schedule = Schedule()

    def quirk(self, x):
        self.schedule.step += 1
        return x * (1 if self.schedule.step < 10 else 2)


class Drawing(Net):
    def quirk(self, x):
        return x * (1 + np.random.rand() + random.random())


class Global(Net):
    def quirk(self, x):
        global PASSES
        PASSES += 1
        return x * (1 + PASSES / 10)


class Waiting(Net):
    def quirk(self, x):
        return x / x.max().item()


class RaisesDropout:
    """This task changes the model's dropout rate at each evaluation."""

    def loss(self, model, batch, objective):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "calls": model.calls}

    def evaluate(self, model, batch):
        model.dropout.p = float(model.calls) / 50
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")}


class Careless(torch.optim.Optimizer):
    """It keeps each gradient without a copy, and gives each parameter new memory."""

    def __init__(self, params, lr, moves=False):
        super().__init__(params, {"lr": lr, "moves": moves})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(group["lr"] * (weight.grad + self.state[weight].get("previous", 0)))
                self.state[weight]["previous"] = weight.grad
                if group["moves"]:
                    weight.data = weight.data.clone()


class DiesOnce(mine.Samples):
    """It kills the process once, as the third epoch begins. The evaluation before that has written the rows."""

    def __getitem__(self, index):
        curve = Path("run/metrics.jsonl")
        if curve.exists() and '"step": 14,' in curve.read_text() and mine.first_time("sample"):
            mine.FAULTS["kill"]()
        return super().__getitem__(index)


class OutOfRange:
    """From step 8, this task has labels that the model has no class for."""

    def loss(self, model, batch, objective):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1] + 4 * (model.calls > 7))}

    def evaluate(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")}
