"""A PyTorch trainer whose runs continue bit for bit after a kill, and show the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.runtime.errors import InputError, RunError
from harness.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from harness.run.run import Run
    from harness.training.saved.inference import load

__all__ = ["InputError", "Run", "RunError", "load"]


def __getattr__(name: str) -> Any:
    # These need torch, which the commands that only read a run must not pay for.
    if module := {"Run": "harness.run.run", "load": "harness.training.saved.inference"}.get(name):
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
