"""This module puts a trained model to use, for `harness.load` and for `predict`."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.checkpoint.reader import CheckpointReader
from harness.config import groups
from harness.config.groups import GROUPS
from harness.config.schema import Config
from harness.config.settings import is_own_loop, kind_of, options_of
from harness.config.validate import validate
from harness.data import transfer
from harness.data.builtin import folders
from harness.data.builtin.images import Images, Labelled
from harness.record import edited_code, recipe
from harness.record.folder import RunFolder
from harness.remote import locate
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.training import build, tasks
from harness.training.inputs import table_splits
from harness.training.inputs.description import CAREFUL_READING, Description
from harness.training.saved import choose, weights

# A batch of new inputs, after the cells that identify each of them in the output.
_Inputs = tuple[list[list[Any]], torch.Tensor]


@dataclass(frozen=True)
class Trained:
    """This record holds a trained model, and what is needed to prepare inputs for it and to name its outputs."""

    model: nn.Module
    config: Config
    data: Description
    device: torch.device
    data_version: int  # the rules by which the run has read its data


def load(path: str | os.PathLike[str], best: bool = False, ema: bool = False, device: Any = "cpu") -> nn.Module:
    """Return the trained model of a run, or of one of its checkpoints, in eval mode.

    `best` takes the run's best checkpoint in place of its newest, and `ema` takes the averaged weights.
    With `best`, the path may also be the folder of a search or a sweep, whose best run is then taken.
    """
    return trained(path, best, ema, str(device)).model


def trained(path: str | os.PathLike[str], best: bool, ema: bool, device: str) -> Trained:
    """Build the model of the run at `path` from that run's config, and load the chosen weights into it."""
    if best:
        path = choose.best_run_at(os.fspath(path))
    source = choose.checkpoint_at(os.fspath(path), best)
    folder = None if source is None else locate.run_around(path)
    if source is None or folder is None:
        raise InputError(f"{path} is neither a run nor a checkpoint inside one. Name one of those.")
    return of_checkpoint(source, folder, ema, device)


def of_checkpoint(source: CheckpointReader, folder: RunFolder, ema: bool, device: str) -> Trained:
    """Build the model of the run in `folder`, and load a checkpoint's weights, or with `ema` their average."""
    target_device = devices.resolve(device)
    settings = recipe.settings_of(folder)
    if is_own_loop(settings):
        command = console.command("export", folder, "-o", "model.safetensors")
        raise InputError(f"Only its script knows how to build the model of {folder}. For its weights: {command}")
    if ema and "ema" not in source.kinds:
        raise InputError(f"{folder} has no EMA weights. Train with trainer.ema=0.999, or do not ask for them.")
    config = validate(settings)
    notes = source.manifest.notes
    with seeding.preserved():  # building reseeds the generators, which belong to the caller
        if notes.description:
            description = Description.of(notes.description, config.data)
        else:  # an older checkpoint has none, so the data has to be loaded
            description = build.parts(config, devices.CPU, data_version=notes.data_version).description
        model = build.parts(config, target_device).bare_model(description)
    edited_code.warn_if_edited(folder, source.manifest.step)
    weights.load_for_evaluation(model, source, "ema" if ema else "model")
    return Trained(model.to(target_device).eval(), config, description, target_device, notes.data_version)


def predict(
    run: Trained, paths: Sequence[Path], text_encoding: str | None = None, decimal: str | None = None
) -> Iterator[list[Any]]:
    """Yield the lines of a table of predictions: a header, and then one line for each image or CSV row."""
    classes = run.data.classes
    batches = inputs(run, paths, text_encoding, decimal)
    first = next(batches)  # so that no header is written for a file that cannot be read
    header = ["file", "row", "prediction"] if run.data.table else ["file", "prediction"]
    if classes:
        header += ["probability", *(f"p({name})" for name in classes)]
    yield header
    with torch.no_grad():
        for origins, batch in itertools.chain([first], batches):
            outputs = tasks.logits_of(run.model(transfer.tensor_to(batch, run.device))).float().cpu()
            if classes:  # a model may have more outputs than the data has classes
                outputs = outputs[:, : len(classes)].softmax(1)
            for origin, values in zip(origins, outputs, strict=True):
                numbers = [float(f"{value:.7g}") for value in values.tolist()]
                if classes:
                    yield [*origin, classes[int(values.argmax())], max(numbers), *numbers]
                else:
                    yield [*origin, *numbers]


def inputs(
    run: Trained, paths: Sequence[Path], text_encoding: str | None = None, decimal: str | None = None
) -> Iterator[_Inputs]:
    """Return the batches of the model's inputs for images or CSV files, each after its samples' files and rows.

    `text_encoding` and `decimal` are for CSV files that were saved in another way than the run's own.
    """
    kind = kind_of(run.config.data)
    options = GROUPS["data"][kind](**options_of(run.config.data))
    if isinstance(options, groups.Csv):
        if run.data_version < CAREFUL_READING:
            decimal = decimal or options.decimal
        return _rows(run, options.batch_size, paths, text_encoding or options.encoding, decimal)
    if not isinstance(options, groups.Images | groups.ImageFolder):
        raise InputError(f"predict cannot know how to prepare inputs for data={kind}. In Python, use harness.load.")
    if text_encoding or decimal:
        raise InputError("--encoding and --decimal are for tables, and this run takes images. Drop them.")
    return _images(run, options, paths)


def _rows(
    run: Trained, batch_size: int, paths: Sequence[Path], text_encoding: str, decimal: str | None
) -> Iterator[_Inputs]:
    """Yield the rows of CSV files in batches, encoded as the run's training rows were."""
    for path in paths:
        try:
            table, encoded = table_splits.read_as_run(path, run.data, text_encoding, decimal, run.data_version)
        except InputError as problem:  # predict takes these two as flags
            message = str(problem).replace("data.encoding=", "--encoding=")
            raise InputError(message.replace("\"data.decimal=','\"", "--decimal=,")) from None
        for start in range(0, len(table.rows), batch_size):
            span = slice(start, start + batch_size)
            yield [[str(path), row] for row in table.rows[span]], encoded.dense(span)


def _images(run: Trained, options: Any, paths: Sequence[Path]) -> Iterator[_Inputs]:
    """Yield the images at or under the paths in batches, prepared as the run's validation images were."""
    image = run.data.image
    assert image is not None
    listed = [file for path in paths for file in folders.images_under(path)]
    for start in range(0, len(listed), options.batch_size):
        chosen = listed[start : start + options.batch_size]
        opened = (folders.open_image(file, image["ranges"]) for file in chosen)
        if isinstance(options, groups.ImageFolder):
            from harness.data.builtin import image_folder  # torchvision takes a while to import

            batch = torch.stack(list(map(image_folder.transform(image), opened)))
        else:
            pixels = np.stack(
                [folders.pixels_of(picture.convert(image["mode"]), image["resize"]) for picture in opened]
            )
            source = Images(Labelled(pixels, np.zeros(len(chosen))), options, 0, devices.CPU)
            batch = next(source.batches(np.arange(len(chosen)), [slice(None)], None))[0]
        yield [[file] for file in chosen], batch
