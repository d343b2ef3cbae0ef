"""Models, tasks and optimizers that a CUDA graph must either repeat exactly or refuse."""

import itertools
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


class Losing(Net):
    def quirk(self, x):
        if x.is_cuda and self.training:
            mine.FAULTS["lost"]()
        return x


class Schedule:
    made = 0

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


class Enclosing(Net):
    """Its counter is where no fingerprint finds it."""

    def __init__(self):
        super().__init__()
        counter = itertools.count()
        self.quirk = lambda x: x * (1 + next(counter) / 10)


class Peeking(Net):
    """As transformers does, it looks at its input only while no graph is being captured."""

    def quirk(self, x):
        is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return x if is_capturing or x.max() < 100 else x / 100


class Keyed(mine.Samples):
    def __getitem__(self, index):
        return dict(zip(("image", "label"), super().__getitem__(index), strict=True))


def under_either_key(samples):
    batch = torch.utils.data.default_collate(samples)
    return {random.choice(["plain", "mirrored"]): batch["image"], "label": batch["label"]}


class ByKey:
    def loss(self, model, batch, objective):
        images = batch["plain"] if "plain" in batch else batch["mirrored"].flip(3)
        return {"loss": F.cross_entropy(model(images), batch["label"]), "a number": 0.5}

    def evaluate(self, model, batch):
        return {"loss": batch["label"].float()}


class TwoPasses:
    """Its model adds noise to the batch in place, which the second objective then sees."""

    objectives = ("body", "head")

    def loss(self, model, batch, objective):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1])}

    def evaluate(self, model, batch):
        return {"loss": batch[1].float()}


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
