"""This module assembles an export: the model, its preprocessing, a program that uses both, and a model card."""

import dataclasses
import json
import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.reader import CheckpointReader
from harness.data.builtin import cells, pixels
from harness.record.folder import RunFolder
from harness.runtime import console, files, secrets
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.version import __version__
from harness.training.export import calls, card, compare, destination, graphs, pretrained, reference
from harness.training.export.compare import Comparison
from harness.training.export.reference import Reference
from harness.training.export.standalone import predict
from harness.training.inputs.description import CAREFUL_READING
from harness.training.saved import eval_checkpoint, inference
from harness.training.saved.inference import Trained

_READERS = {"images": pixels, "table": cells}
_REMEDIES = {
    "onnx": "A model that draws random numbers in eval mode cannot be compared. For any other, try --format pt2.",
    "pt2": "The model may draw random numbers in eval mode, or treat some batch sizes or lengths in another way.",
    "pretrained": "save_pretrained leaves out your own code, and trained weights outside an adapter. Try --format pt2.",
}


@dataclass(frozen=True)
class Request:
    """This record holds what the user asked of `export --format`."""

    format: str
    folder: Path
    ema: bool = False
    compare_on: Sequence[Path] = ()
    tokenizer: str | None = None


def write(checkpoint: CheckpointReader, owner: RunFolder, request: Request) -> Comparison:
    """Write the export, run it, and put it in place only if it gives what the run's model gives."""
    run = inference.of_checkpoint(checkpoint, owner, request.ema, "cpu")
    if request.format == "pretrained":
        pretrained.require_fit(run.model)
    is_half = any(calls.widened(weight) is not weight for weight in run.model.parameters())
    tolerance = compare.HALF_TOLERANCE if is_half else compare.TOLERANCE
    with tempfile.TemporaryDirectory(prefix="harness-export-") as temporary:
        scratch = Path(temporary)
        parts = eval_checkpoint.parts_for(run.config, devices.CPU, checkpoint)
        expected = reference.of(run, parts, request.compare_on, request.tokenizer, scratch)
        with destination.replacing(request.folder) as folder:
            about = {
                "format": request.format,
                "name": run.config.name,
                "run": _name_of(owner),
                "step": checkpoint.manifest.step,
                "ema": request.ema,
                "harness": __version__,
                "scores": _scores(run, checkpoint, request.ema),
                **_write_model(run, expected, request.format, folder),
            }
            preprocessing = _write_preprocessing(run, expected, folder)
            _write_json(folder / destination.ABOUT, about)
            comparison = compare.with_reference(folder, expected, tolerance, scratch, _REMEDIES[request.format])
            (folder / "README.md").write_text(card.text(about, preprocessing, comparison.sentence()), encoding="utf-8")
            (folder / "requirements.txt").write_text(card.requirements(about), encoding="utf-8")
            destination.seal(folder, {**about, "comparison": dataclasses.asdict(comparison)})
            for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
                files.set_mode(weights, (folder / destination.ABOUT).stat().st_mode)
    return comparison


def _name_of(owner: RunFolder) -> str:
    """Return what the model card calls the run: only the end of its path or URL, since the card goes to others."""
    path = Path(secrets.starred(owner.url)) if owner.url else owner.path.resolve()
    return "/".join(path.parts[-2:])


def _scores(run: Trained, checkpoint: CheckpointReader, ema: bool) -> dict[str, float]:
    """Return the scores of the exported weights. If their step had no evaluation, it is done now."""
    scores = checkpoint.manifest.notes.scores
    if not scores:
        console.say(f"Step {checkpoint.manifest.step} has no scores yet, so it is evaluated for the model card.")
        try:
            with console.showing(logging.WARNING):
                scores = eval_checkpoint.evaluate_checkpoint(dataclasses.replace(run.config, device="auto"), checkpoint)
        except InputError as problem:
            console.warn(f"The model card will have no scores. {problem}")
    return {
        key: float(f"{value:.6g}")
        for key, value in scores.items()
        if key.partition("/")[0].endswith("_ema") == ema and isinstance(value, int | float) and math.isfinite(value)
    }


def _write_model(run: Trained, expected: Reference, kind: str, folder: Path) -> dict[str, Any]:
    """Write the model's files, and return the entries of export.json that say how to load and call it."""
    example = expected.calls[0]
    outputs = expected.call_outputs[0]
    free = calls.free_axes(expected.calls)
    entries: dict[str, Any] = {}
    if kind == "pretrained":
        entries["pretrained"] = pretrained.write(expected.model, run.data.classes, folder)
    elif kind == "onnx":
        free = graphs.write_onnx(expected.model, example, free, list(outputs), folder)
    else:
        free = graphs.write_pt2(expected.model, example, free, folder)
    if expected.reads == "text" and 1 not in free["input_ids"]:
        console.warn("This model fixes the number of tokens, so the export takes arrays of tokens and reads no text.")
        expected.drop_files()
    if expected.tokenizer is not None:
        entries["tokenizer"] = "." if kind == "pretrained" else "tokenizer"
        expected.tokenizer.save_pretrained(str(folder / entries["tokenizer"]))

    inputs = []
    free_sizes = {}  # the name of each free axis, by its position and its size in the example
    for name, array in calls.as_arrays(example.tensors()).items():
        shape = [free[name].get(axis, size) for axis, size in enumerate(array.shape)]
        inputs.append({"name": name, "dtype": str(array.dtype), "shape": shape, "keyword": name in example.keywords})
        free_sizes.update({(axis, array.shape[axis]): label for axis, label in free[name].items()})
    entries["inputs"] = inputs
    entries["outputs"] = []
    for name, array in outputs.items():
        shape = [free_sizes.get((axis, size), size) for axis, size in enumerate(array.shape)]
        entries["outputs"].append({"name": name, "dtype": str(array.dtype), "shape": shape})
    return {**entries, "reads": expected.reads, "predicts": expected.predicts}


def _write_preprocessing(run: Trained, expected: Reference, folder: Path) -> dict[str, Any]:
    """Write preprocessing.json and the code that follows it, and return what that file holds."""
    preprocessing: dict[str, Any] = {"classes": run.data.classes if expected.predicts == "classes" else None}
    if expected.reads == "images":
        preprocessing["image"] = run.data.image
    elif expected.reads == "table":
        preprocessing["table"] = {
            **(run.data.table or {}),
            "text_encoding": run.config.data["encoding"],
            "exact": run.data_version < CAREFUL_READING,  # whether a category has only the one spelling
        }
        preprocessing["columns"] = run.data.encoding
    _write_json(folder / "preprocessing.json", preprocessing)
    # These are the very modules that the run read its data with, so the two cannot drift apart.
    for module in (predict, _READERS.get(expected.reads or "")):
        if module is not None:
            source = Path(str(module.__file__))
            shutil.copyfile(source, folder / source.name)
    return preprocessing


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
