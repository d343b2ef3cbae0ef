"""Using a trained model: `harness.load`, and `predict`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.config import groups
from harness.config.groups import GROUPS
from harness.config.schema import Config
from harness.config.settings import is_own_loop, kind_of, options_of
from harness.config.validate import validate
from harness.data.builtin import cifar10, fashion_mnist, features, folders, tables
from harness.data.builtin.images import Images, Labelled
from harness.record import recipe
from harness.remote import locate
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.training import build, tasks
from harness.training.inputs import datasets
from harness.training.inputs.splits import Description
from harness.training.saved import choose, weights


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    config: Config
    data: Description
    device: torch.device


def load(path: str | os.PathLike[str], best: bool = False, ema: bool = False, device: Any = "cpu") -> nn.Module:
    """The trained model of a run, or of one of its checkpoints, in eval mode."""
    return trained(path, best, ema, str(device)).model


def trained(path: str | os.PathLike[str], best: bool, ema: bool, device: str) -> Trained:
    source, where = choose.checkpoint_at(os.fspath(path), best), devices.resolve(device)
    if source is None or (folder := locate.run_around(path)) is None:
        raise InputError(f"{path} is neither a run nor a checkpoint inside one. Name one of those.")
    if is_own_loop(settings := recipe.settings_of(folder)):
        how = console.command("export", path, "-o", "model.safetensors")
        raise InputError(f"Only its script knows how to build the model of {folder}. For its weights: {how}")
    if ema and "ema" not in source.kinds:
        raise InputError(f"{folder} has no EMA weights. Train with trainer.ema=0.999, or do not ask for them.")
    config, notes = validate(settings), source.manifest.notes
    with seeding.preserved():
        if notes.description:
            data = Description(**notes.description)
        else:  # an older run, whose data has to tell
            data = datasets.load(config, devices.CPU, notes.data_version).describe(kind_of(config.model) != "custom")
        model = build.model(config.model, data, config.data["root"], config.seed, where, pretrained=False)
    weights.load_for_evaluation(model, source, "ema" if ema else "model")
    return Trained(model.to(where).eval(), config, data, where)


def predict(run: Trained, paths: Sequence[Path]) -> Iterator[list[Any]]:
    """A header, and then a line for each image or each row."""
    kind, classes = kind_of(run.config.data), run.data.classes
    options = GROUPS["data"][kind](**options_of(run.config.data))
    if not isinstance(options, groups.Csv | groups.Images | groups.ImageFolder):
        raise InputError(f"predict cannot know how to prepare inputs for data={kind}. In Python, use harness.load.")
    where = ["file", "row"] if kind == "csv" else ["file"]
    batches = (_rows if kind == "csv" else _images)(run, options, paths)
    yield [*where, "prediction", *(["probability", *(f"p({name})" for name in classes)] if classes else [])]
    with torch.no_grad():
        for names, inputs in batches:
            outputs = tasks.logits_of(run.model(inputs.to(run.device))).float().cpu()
            for name, values in zip(names, outputs[:, : len(classes)].softmax(1) if classes else outputs, strict=True):
                numbers = [float(f"{value:.7g}") for value in values.tolist()]
                yield [*name, classes[int(values.argmax())], max(numbers), *numbers] if classes else [*name, *numbers]


def _rows(run: Trained, options: Any, paths: Sequence[Path]) -> Iterator[tuple[list[Any], torch.Tensor]]:
    encoding = run.data.encoding or {}
    for path in paths:
        table = tables.read(path, list(encoding), options.encoding, options.decimal, alone=len(encoding) == 1)
        inputs = features.inputs(table, encoding)
        for start in range(0, len(inputs), size := options.batch_size):
            yield [[str(path), row] for row in table.rows[start : start + size]], inputs[start : start + size]


def _images(run: Trained, options: Any, paths: Sequence[Path]) -> Iterator[tuple[list[Any], torch.Tensor]]:
    listed = [file for path in paths for file in folders.images_under(path)]
    for start in range(0, len(listed), options.batch_size):
        chosen = listed[start : start + options.batch_size]
        if isinstance(options, groups.ImageFolder):
            from harness.data.builtin import image_folder  # torchvision

            prepare = image_folder.transform(options, training=False)
            inputs = torch.stack([prepare(folders.open_image(file)) for file in chosen])
        else:
            side, mode = (cifar10.SIDE, "RGB") if kind_of(run.config.data) == "cifar10" else (fashion_mnist.SIDE, "L")
            pixels = np.stack([folders.pixels_of(folders.open_image(file).convert(mode), side) for file in chosen])
            source = Images(Labelled(pixels, np.zeros(len(chosen))), options, 0, devices.CPU)
            inputs = next(source.batches(np.arange(len(chosen)), [slice(None)], None))[0]
        yield [[file] for file in chosen], inputs
