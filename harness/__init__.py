"""A PyTorch trainer whose runs continue bit for bit after a kill, and show the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.runtime.errors import InputError, RunError

if TYPE_CHECKING:
    from harness.run.run import Run
    from harness.training.inference import load

__version__ = "0.1.0"
__all__ = ["InputError", "Run", "RunError", "load"]


def __getattr__(name: str) -> Any:
    # These need torch, which the commands that only read a run must not pay for.
    if module := {"Run": "harness.run.run", "load": "harness.training.inference"}.get(name):
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
