"""What the keys of a row mean."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from harness.runtime.errors import InputError

LOSS = "train/loss"
LR = "train/lr"

_MEASURED = re.compile(r"time|sec|speed|per_|_ms|mem|throughput", re.IGNORECASE)


def is_loss(key: str) -> bool:
    return key.startswith("train/") and "loss" in key.lower()


def is_lr(key: str) -> bool:
    return key.startswith("train/") and key.endswith("/lr")


@functools.lru_cache(4096)
def is_evaluation(key: str) -> bool:
    """Whether a key is about the model but not about one update."""
    return "/" in key and not key.startswith(("train/", "work/"))


def main_loss(row: Mapping[str, Any]) -> str | None:
    """The key of the training loss. A user's loop may call it anything, so the first likely value will do."""
    if LOSS in row:
        return LOSS
    likely = (key for key in row if key.startswith("train/") and not is_lr(key) and not _MEASURED.search(key))
    return next(filter(is_loss, row), None) or next(likely, None)


def diverged(key: str, value: float, main: str | None) -> bool:
    """A value that only may be the loss is allowed to be infinite."""
    return not math.isfinite(value) and (is_loss(key) or (key == main and math.isnan(value)))


@functools.lru_cache(4096)
def of_name(name: str, in_step: bool) -> str:
    """The key for a name that a loop logs."""
    if "/" in name:
        what, _, split = name.rpartition("/")
        return f"{split}/{what}" if split in ("train", "val", "test") else name  # TensorBoard's Loss/train
    if name.startswith(("val_", "test_", "train_")) and (in_step or not name.startswith("train_")):
        return name.replace("_", "/", 1)
    return f"train/{name}" if in_step else f"epoch/{name}"


def require(setting: str, key: str, metrics: Mapping[str, Any]) -> Any:
    if key not in metrics:
        known = [name for name in metrics if not name.startswith("test")]
        raise InputError(f"{setting}={key} is not among the metrics. Choose from: {', '.join(known)}.")
    return metrics[key]
