"""Tasks that draw samples, a tiny language model, and a script that logs media in every place where it can."""

import os
import sys

import torch
from torch import nn

import harness
from harness.training import tasks

import mine

MARKUP = "<script>alert(1)</script> **bold**\n\x1b[0m"


class Task(tasks.Classify):
    """Its samples do all that they can to leave a trace: they draw, train BatchNorm, and write into the batch."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])

    def samples(self, model, batch):
        images = batch[0].add_(torch.rand((), generator=self.generator) + torch.rand(()))
        model.body.train()
        logits = model(images)
        return {
            "inputs": harness.Image(images),
            "logits": harness.Histogram(logits),
            "../<b>": harness.Text(f"{MARKUP} {logits.sum()}"),
        }


class Forgetful(tasks.Classify):
    def samples(self, model, batch):
        return {"inputs": batch[0]}


class Alphabet(torch.utils.data.IterableDataset):
    """A stream with a position, whose lines are the alphabet from some letter on."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield (torch.arange(12) + 5 * (self.position - 1)) % 26 + ord("a")

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def bigrams():
    return nn.Embedding(256, 256)


def main(folder, shape):
    with harness.Run(folder, every_steps=2, progress=False) as run:
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)

        def update():
            mine.strike(run.step + 1)
            loss = model(torch.randn(3)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        def picture():
            return harness.Image(model.weight)

        if shape == "epochs":
            for _ in run.epochs(3):
                run.log(above=picture())
                for _ in run.batches(torch.arange(3.0), 1):
                    run.log(loss=update(), within=picture())
                run.log(below=picture())
        else:
            while run.step < 9:
                run.log(val_above=picture(), above=picture())
                run.end_step(loss=update(), within=picture())
                run.log(below=picture())
        run.log(after=harness.Text(os.environ.get("LAST_WORD", "done")))


if __name__ == "__main__":
    main(*sys.argv[1:])
