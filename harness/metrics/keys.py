"""This module tells what the keys of a row mean, such as which one is the loss."""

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
    """Return whether a key names a training loss."""
    return key.startswith("train/") and "loss" in key.lower()


def is_lr(key: str) -> bool:
    """Return whether a key names a learning rate."""
    return key.startswith("train/") and key.endswith("/lr")


@functools.lru_cache(4096)
def is_evaluation(key: str) -> bool:
    """Return whether a key holds a metric such as val/loss, rather than a training value or a measure of speed."""
    return "/" in key and not key.startswith(("train/", "work/"))


def main_loss(row: Mapping[str, Any]) -> str | None:
    """Return the key of a row's training loss. A script may call it anything, so the first likely key will do."""
    if LOSS in row:
        return LOSS
    likely = (key for key in row if key.startswith("train/") and not is_lr(key) and not _MEASURED.search(key))
    return next(filter(is_loss, row), None) or next(likely, None)


def diverged(key: str, value: float, main: str | None) -> bool:
    """Return whether a value shows that training has diverged.

    A loss does if it is not finite. The key `main`, if it is only a guess at the loss, does if it is NaN.
    """
    return not math.isfinite(value) and (is_loss(key) or (key == main and math.isnan(value)))


@functools.lru_cache(4096)
def of_name(name: str, in_step: bool) -> str:
    """Return the row key for a name that a script logs, during a step or between steps."""
    if "/" in name:
        what, _, split = name.rpartition("/")
        return f"{split}/{what}" if split in ("train", "val", "test") else name  # TensorBoard's Loss/train
    if name.startswith(("val_", "test_", "train_")) and (in_step or not name.startswith("train_")):
        return name.replace("_", "/", 1)
    return f"train/{name}" if in_step else f"epoch/{name}"


def require(setting: str, key: str, metrics: Mapping[str, Any]) -> Any:
    """Return the metric under `key`, or refuse the setting that names it and list the choices."""
    if key not in metrics:
        known = [name for name in metrics if not name.startswith("test")]
        raise InputError(f"{setting}={key} is not among the metrics. Choose from: {', '.join(known)}.")
    return metrics[key]
