"""This module says where each of the worst samples comes from, and shows it as a picture or as a row of text."""

import base64
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from harness.data.builtin import pixels
from harness.evidence.errors.tally import Sample, Tally
from harness.runtime import console
from harness.training.build import Parts
from harness.training.export import tokenizers
from harness.training.inputs.splits import Origin, Splits

_SIDE = 192  # of a picture, in pixels
_MOST_VALUES = 16
_MOST_CHARACTERS = 600


@dataclass(frozen=True)
class View:
    """This record is one sample as the page shows it."""

    sample: Sample
    origin: str  # its file, its row, or its number
    picture: str | None  # a data URL
    cells: dict[str, str]  # what a table shows of it, by column


def of_worst(tally: Tally, parts: Parts, split: str) -> list[View]:
    """Return a view of each of the worst samples, in their order."""
    data = parts.data
    length = data.named[split].length
    is_traceable = length in (None, tally.count)
    if not is_traceable:
        console.warn(
            f"{tally.count:,} samples were evaluated, and the split has {length:,}, so the page cannot name their "
            "files. A collate function that drops samples does that."
        )
    tokenizer = tokenizers.of_data(parts) if any(_is_tokens(sample.inputs) for sample in tally.worst) else None
    views = []
    for sample in tally.worst:
        origin = _origin(data, split, sample.position) if is_traceable else Origin(sample.position)
        name = _name(origin, data) if is_traceable else f"evaluated as number {sample.position}"
        if origin.cells is not None:
            target = (data.table or {}).get("target")
            cells = {column: _shortened(cell) for column, cell in origin.cells.items() if column != target}
            views.append(View(sample, name, None, cells))
        else:
            cells = {"input": _as_text(sample.inputs, tokenizer)}
            views.append(View(sample, name, _picture(sample.inputs, origin, data), cells))
    return views


def _origin(data: Splits, split: str, position: int) -> Origin:
    """Return a sample's origin. Datasets in the style of torchvision's ImageFolder list their files too."""
    origin = data.origin(split, position)
    dataset: Any = getattr(getattr(data.named[split], "source", None), "dataset", None)
    listed = getattr(dataset, "samples", None)
    if origin.file is None and isinstance(listed, list) and len(listed) == len(dataset):
        entry = listed[origin.number]
        path = entry[0] if isinstance(entry, tuple) and entry else None
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            return origin._replace(file=os.fspath(path))
    return origin


def _name(origin: Origin, data: Splits) -> str:
    """Return a sample's file, with its row if that is a table, or else its index in the dataset."""
    if origin.file is None:
        return f"sample {origin.number}"
    path = Path(origin.file)
    if origin.row is not None:
        return f"{path.name}, row {origin.row}"
    root = Path(data.root).expanduser().absolute()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def _picture(inputs: torch.Tensor | None, origin: Origin, data: Splits) -> str | None:
    """Return a sample as a small picture in a data URL, or None if it is no image."""
    if data.image and origin.file:
        image = pixels.read(origin.file, data.image["ranges"], warn=lambda path, fault: None)  # the evaluation warned
    elif inputs is not None and inputs.dim() == 3 and len(inputs) in (1, 3) and min(inputs.shape[1:]) > 1:
        image = _image_of(inputs, data.image)
    else:
        return None
    encoded = io.BytesIO()
    if max(image.size) > _SIDE:
        image.thumbnail((_SIDE, _SIDE))
        image.save(encoded, "JPEG", quality=88)
        return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    image.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _image_of(inputs: torch.Tensor, preprocessing: dict[str, Any] | None) -> Image.Image:
    """Turn a model's input back into an image. Without a known normalisation, its range becomes black to white."""
    values = np.nan_to_num(inputs.float().permute(1, 2, 0).numpy(), posinf=0, neginf=0)
    if preprocessing:
        values = values * preprocessing["std"] + preprocessing["mean"]
    else:
        values = (values - values.min()) / (np.ptp(values) or 1)
    levels = (255 * values).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(levels if levels.shape[2] == 3 else levels[:, :, 0])


def _is_tokens(inputs: torch.Tensor | None) -> bool:
    return inputs is not None and inputs.dim() == 1 and inputs.dtype in (torch.int32, torch.int64)


def _as_text(inputs: torch.Tensor | None, tokenizer: Any) -> str:
    """Return a sample's text if it is tokens of a known tokenizer, or else its first values."""
    if inputs is None:
        return ""
    if tokenizer is not None and _is_tokens(inputs):
        return _shortened(tokenizer.decode(inputs.tolist(), skip_special_tokens=True))
    style = ".4g" if inputs.is_floating_point() else ""
    first_values = ", ".join(format(value, style) for value in inputs.flatten()[:_MOST_VALUES].tolist())
    return (
        first_values if inputs.numel() <= _MOST_VALUES else f"{first_values} and {inputs.numel() - _MOST_VALUES} more"
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
