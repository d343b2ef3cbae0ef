"""A user's own code. It draws from every global generator, and can be told to go wrong."""

import ctypes
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def first_time(name):
    try:
        Path(f"seen-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _raise(error):
    raise error


def _wait():
    Path("waiting").write_text(str(os.getpid()))
    while Path("waiting").exists() and not Path("go").exists():
        time.sleep(0.01)


FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "hang": lambda: time.sleep(600),
    "wait": _wait,
    "lost": lambda: _raise(RuntimeError("Native API failed. Native API returns: -1 (CL_DEVICE_NOT_FOUND)")),
    "resources": lambda: _raise(RuntimeError("UR backend returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)")),
    "kernel": lambda: _raise(torch.AcceleratorError("CUDA error: no kernel image is available for execution")),
    "bug": lambda: _raise(ZeroDivisionError("a bug of my own")),
    "breakpoint": lambda: breakpoint(),
}


def strike(step):
    """FAULTS=segfault@7,hang@12 goes wrong once in each of those steps. With a `!`, every time."""
    for fault in filter(None, os.environ.get("FAULTS", "").split(",")):
        kind, at = fault.rstrip("!").split("@")
        mine = os.environ.get("RANK") == os.environ.get("FAULTY_RANK")
        if int(at) == step and mine and (fault.endswith("!") or first_time(fault)):
            FAULTS[kind]()


class Net(nn.Module):
    def __init__(self, classes=4, dropout=0.2, norm=True):
        super().__init__()
        normalise = nn.BatchNorm2d(6) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Conv2d(3, 6, 3), normalise, nn.ReLU(), nn.Conv2d(6, 5, 3), nn.Flatten())
        self.head = nn.Linear(80, classes)
        self.dropout = dropout
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.calls += 1
            if "FAULTS" in os.environ:
                strike(int(self.calls))
            limit, device = int(os.environ.get("FITS", len(x))), os.environ.get("FITS_ON", x.device.type)
            if len(x) > limit and x.device.type == device and self.calls > int(os.environ.get("FITS_UNTIL", 7)):
                raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
            if os.environ.get("LOST_ON") == x.device.type and self.calls > 7:
                FAULTS["lost"]()
            if self.dropout:
                x = x * (1 + (np.random.rand() + random.random()) / 100)
        return self.head(F.dropout(self.body(x), self.dropout, self.training))


def built_on(device):
    with torch.device(device):
        return Net()


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, noise=0.1, root=None):
        if root:
            count = len(Path(root).read_text())
        draw = torch.Generator().manual_seed(count)
        self.labels = torch.arange(count) % 4
        self.images = torch.randn(count, 3, 8, 8, generator=draw) + self.labels.view(-1, 1, 1, 1) / 2
        self.noise = noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index].flip(2) if random.random() < 0.5 else self.images[index]
        return image + self.noise * (torch.randn(3, 8, 8) + float(np.random.rand())), self.labels[index]


class Indexed(Samples):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return {"image": image, "label": label, "index": index}


class SlowToBuild(Samples):
    def __init__(self, count):
        time.sleep(2.5)
        super().__init__(count)


class DiesInWorker(Samples):
    def __getitem__(self, index):
        if index == 11 and first_time("worker"):
            FAULTS["kill"]()
        return super().__getitem__(index)


class Unseeded(Samples):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + np.random.default_rng().random(), label


class Counting(Net):
    """Keeps a counter outside its state_dict."""

    seen = 0

    def forward(self, x):
        self.seen += self.training
        return super().forward(x * (1 + self.seen / 10))


class Viewing(Net):
    def forward(self, x):
        return self.head(self.body[:4](x).view(len(x), -1))


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(4)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((2,), -torch.inf))


class Diverging(Net):
    def __init__(self, where):
        super().__init__()
        self.where, self.spare = where, nn.Parameter(torch.zeros(2))

    def forward(self, x):
        logits = super().forward(x)
        if self.calls == 13 and self.where == "weight":
            logits = logits + self.spare.sqrt().sum()  # zero, with an infinite gradient
        return logits * torch.nan if self.calls == 13 and self.where == "loss" else logits


class OfDicts:
    """A task for dict batches. Its `order` depends on which samples make the batch, and on nothing else."""

    def loss(self, model, batch, objective):
        return {"loss": F.cross_entropy(model(batch["image"]), batch["label"]), "order": batch["index"].float().mean()}

    def evaluate(self, model, batch):
        if os.environ.get("SLOW_EVALUATION") and first_time("evaluation"):
            time.sleep(2.5)
        right = model(batch["image"]).argmax(1) == batch["label"]
        return {"accuracy": right, "index": batch["index"]}


def without_decay_on_biases(model, lr):
    weights = [one for one in model.parameters() if one.dim() > 1]
    others = [one for one in model.parameters() if one.dim() <= 1]
    return torch.optim.AdamW([{"params": weights}, {"params": others, "weight_decay": 0.0}], lr)


class Fixed(Samples):
    def __getitem__(self, index):
        return self.images[index], self.labels[index]


class Loud(Net):
    """Its gradients overflow fp16 at the scaler's first scale."""

    def forward(self, x):
        return super().forward(x) * 30


class Frozen(Net):
    """As a pretrained model comes: in eval mode."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.eval()


class Rebinding(Net):
    """Replaces a buffer in every forward pass, even in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level = 0.9 * self.level + 0.1 * x.mean()
        return super().forward(x - self.level)


class MedianError:
    """No mean over batches gives this."""

    higher_is_better = False

    def reset(self):
        self.errors = []

    def update(self, output, target):
        self.errors.append(F.cross_entropy(output, target, reduction="none"))

    def compute(self):
        return torch.cat(self.errors).median()


def numbered(count):
    return torch.utils.data.TensorDataset(torch.zeros(count, 3, 8, 8), torch.arange(count))


class MeanLabel:
    def loss(self, model, batch, objective):
        return {"loss": model(batch[0]).square().mean()}

    def evaluate(self, model, batch):
        return {"label": batch[1] ** 2}


class Root(nn.Module):
    """Its output is finite, and at zero its gradient is not."""

    def forward(self, x):
        return x.abs().sqrt()


class Faulty(Net):
    """In step 13: an output or a gradient that is not finite, each time or `once`."""

    def __init__(self, what, once=False):
        super().__init__()
        self.what, self.once, self.middle = what, once, Root()
        self.head = nn.Sequential(self.head, nn.Identity())
        self.head[1].register_forward_hook(self.spoil)

    def spoil(self, _, __, logits):
        if not (self.training and self.calls == 13 and (not self.once or first_time("nan"))):
            return logits
        return logits * torch.nan if self.what == "output" else logits + self.middle(logits * 0)


class Poisoned(Samples):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * torch.nan if index == 17 else image, label


class Flow(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.samples = Samples(count)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def noisily(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return images + torch.randn_like(images) / 10, labels


class Choosy(Net):
    """Only some batches give one of its weights a gradient."""

    def __init__(self):
        super().__init__()
        self.seldom = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return super().forward(x) + (self.seldom if torch.rand(()) < 0.1 else 0)


class Square(nn.Module):
    """Its two layers have one shape, and their names sort in another order than they are defined in."""

    def __init__(self, order=("up", "down")):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(192, 192, bias=False))

    def forward(self, x):
        return self.down(self.up(x.flatten(1)).tanh())[:, :4]


class Half(nn.Module):
    """Its body's parameters are in half precision, and its head's in fp32."""

    def __init__(self, dtype="bfloat16"):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Tanh()).to(getattr(torch, dtype))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x.to(self.body[1].weight.dtype)).float())


class Doubles(Fixed):
    """As NumPy and Python give them: float64 inputs, and a float as the target."""

    def __getitem__(self, index):
        return self.images[index].double().numpy() / 3, float(self.labels[index]) / 3


def doubles_in_memory(count):
    return torch.utils.data.TensorDataset(
        *torch.utils.data.default_collate([*map(Doubles(count).__getitem__, range(count))])
    )


class FlowOfDoubles(Flow):
    def __init__(self, count):
        self.samples = Doubles(count)


class AllHalf(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(192, 4))
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16()).float()


def without_fp32_averages():
    """Keep an EMA in the model's dtype, as the first releases did."""
    from harness.training import ema

    ema.fp32_averages = lambda *_: None


def note(what):
    with open("watched", "a") as file:
        print(os.getpid(), what, file=file)


class Watched(Net):
    """Notes how it is used, and runs out of memory on more than EVALUATION_FITS samples of an evaluation."""

    def __init__(self):
        super().__init__(norm=False)

    def forward(self, x):
        logits = super().forward(x)
        if self.training:
            logits.register_hook(lambda gradient: note("scaled gradient") if gradient.abs().max() > 10 else None)
        elif len(x) > int(os.environ.get("EVALUATION_FITS", len(x))):
            raise torch.OutOfMemoryError("Tried to allocate 1.00 GiB")
        elif self.calls:
            note("evaluated the model" if self.head.weight.requires_grad else "evaluated the EMA")
        return logits


def mark_compiled():
    """Note each call of what was given to the compiler, and spare the time of compiling it."""
    torch.compile = lambda module, **_: lambda *arguments: note("compiled") or module(*arguments)


class Reshuffled:
    """A sampler whose order depends on all earlier epochs."""

    def __init__(self, data_source):
        self.indices = list(range(len(data_source)))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def dim_then_bright():
    """Return 1,000 images of one class, and then 1,000 of another with ten times the contrast."""
    noise = torch.randn(2000, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return [(image * (10 if index >= 1000 else 1), index // 1000) for index, image in enumerate(noise)]
