"""Models and data that make Dynamo compile again and again."""

import functools
import os

import torch
from torch import nn


def without_kernels():
    """Let Dynamo trace and guard as it always does, but spare the time of generating kernels."""
    real = torch.compile
    torch.compile = lambda module, options, **more: real(module, backend="eager", **more)


def note_cache():
    """Append the compile cache's folder to a file whenever something is handed to the compiler, which is left out."""

    def note(path, module, **_):
        with open(path, "a") as file:
            print(os.environ["TORCHINDUCTOR_CACHE_DIR"], file=file)
        return module

    torch.compile = functools.partial(note, os.path.abspath("caches"))


class Telling(nn.Module):
    """Gives other values when it is compiled, as fused kernels do in their last bits."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 4))

    def forward(self, x):
        return self.head(x).mean(1) * (1.001 if torch.compiler.is_compiling() else 1)


class Counting(Telling):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * (1 + self.calls / 10))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def sequences(lengths):
    """Return twelve samples, of so many different lengths."""
    return [(torch.arange(2.0 * (2 + index % lengths)).sin().view(-1, 2), index % 4) for index in range(12)]
