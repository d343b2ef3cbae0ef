"""This module turns what a script logs into the keys and numbers of a row, and sets media apart."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from harness.metrics import keys
from harness.runtime.errors import InputError


def by_key(values: Mapping[str, Any], in_step: bool, media: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the numbers under their keys, and put any pictures, texts and histograms into `media` under theirs.

    A step's tensor stays on its accelerator, to be read later with others.
    """
    row: dict[str, Any] = {}
    for name, value in values.items():
        key = keys.of_name(name, in_step)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            read_now = value.is_cpu or keys.is_evaluation(key)
            row[key] = float(value.item()) if read_now else value.detach().clone()
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            row[key] = float(value)
        elif media is not None and _is_media(value):
            media[key] = value
        else:
            raise InputError(
                f"run.log({name}=...) needs one number, not this {type(value).__name__}. Reduce it first, "
                "or wrap it in harness.Image, harness.Text or harness.Histogram."
            )
    return row


def _is_media(value: Any) -> bool:
    from harness.metrics.media import Media  # which a run that logs only numbers never imports

    return isinstance(value, Media)
