"""A PyTorch trainer whose runs continue bit for bit after a kill, and show the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.runtime.errors import InputError, RunError
from harness.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from harness.checkpoint.live.opaque import Opaque
    from harness.integrations.dispatch import attach
    from harness.metrics.media import Histogram, Image, Text
    from harness.script.run import Run
    from harness.training.saved.inference import load

__all__ = ["Histogram", "Image", "InputError", "Opaque", "Run", "RunError", "Text", "attach", "load"]


# These need torch, which the commands that only read a run must not pay for.
_LAZY = {
    "Histogram": "harness.metrics.media",
    "Image": "harness.metrics.media",
    "Opaque": "harness.checkpoint.live.opaque",
    "Run": "harness.script.run",
    "Text": "harness.metrics.media",
    "attach": "harness.integrations.dispatch",
    "load": "harness.training.saved.inference",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
