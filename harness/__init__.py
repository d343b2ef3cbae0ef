"""A PyTorch trainer whose runs continue bit for bit after a kill, and show the evidence."""

from typing import TYPE_CHECKING, Any

from harness.runtime.errors import InputError, RunError

if TYPE_CHECKING:
    from harness.run.run import Run
    from harness.training.inference import load

__version__ = "0.1.0"
__all__ = ["InputError", "Run", "RunError", "load"]


def __getattr__(name: str) -> Any:
    # These need torch, which the commands that only read a run must not pay for.
    if name == "Run":
        from harness.run.run import Run

        return Run
    if name == "load":
        from harness.training.inference import load

        return load
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
