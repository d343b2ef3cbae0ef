"""This module picks the samples on which an export is tried, and computes what the run's own model gives for them."""

import csv
import datetime
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config.settings import DATA_ROOT, kind_of
from harness.data.builtin import folders
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.training import tasks
from harness.training.build import Parts
from harness.training.export import calls, tokenizers
from harness.training.export.calls import Call
from harness.training.saved import inference
from harness.training.saved.inference import Trained

_MOST_IMAGES = 32
_MOST_ROWS = 512
_MOST_TEXTS = 4
_LARGE_OUTPUT = 100_000  # values; a language model's logits take too much memory to compare many


@dataclass
class Reference:
    """This record holds the samples for trying an export, with the outputs and labels that it has to reproduce."""

    model: torch.nn.Module
    calls: list[Call]  # batches of prepared inputs; the first is traced
    source: str  # what the samples are, in words
    predicts: str = "values"  # or "classes", or "tokens"
    reads: str | None = None  # the raw files that the export prepares itself: "images", "table" or "text"
    tokenizer: Any = None
    paths: list[Path] = field(default_factory=list)  # raw files
    rows: dict[str, set[int]] = field(default_factory=dict)  # for tables, the rows of each file that are compared
    sample_outputs: list[np.ndarray] = field(default_factory=list)  # for the first samples in those files
    labels: list[str] = field(default_factory=list)  # what `predict` calls those samples, if they have classes
    call_outputs: list[dict[str, np.ndarray]] = field(init=False)

    def __post_init__(self) -> None:
        with torch.no_grad():
            self.call_outputs = [calls.as_arrays(call.run(self.model)) for call in self.calls]

    def drop_files(self) -> None:
        """Leave only the batches to compare, for an export that turns out to be unable to read raw files."""
        self.reads = None
        self.paths = []
        self.sample_outputs = []
        self.source = self.source.partition(", and ")[0]


def of(run: Trained, parts: Parts, paths: Sequence[Path], tokenizer_name: str | None, scratch: Path) -> Reference:
    """Return the reference for a run. `paths` are raw files to compare on, and made-up ones go into `scratch`."""
    if "gan" in (kind_of(run.config.model), kind_of(run.config.task)):
        reference = _of_generator(run.model)
    elif run.data.image or run.data.encoding:
        reference = _of_files(run, paths, scratch)
    else:
        reference = _of_batches(run, parts)
        tokenizer = tokenizers.named(tokenizer_name) if tokenizer_name else tokenizers.of_data(parts)
        if tokenizer is not None:
            _add_texts(reference, tokenizer, paths, scratch)
    if tokenizer_name and reference.reads != "text":
        raise InputError("This model does not take just what the tokenizer gives, such as input_ids. Drop --tokenizer.")
    if paths and not reference.reads:
        raise InputError("This run's data is not images, a table or text with a known tokenizer. Drop --compare-on.")
    return reference


def _of_generator(gan: Any) -> Reference:
    """Return the reference for a GAN, of which the generator is exported."""
    noise = torch.randn(16, gan.latent, generator=torch.Generator().manual_seed(0))
    return Reference(gan.generator, [Call((noise[:size],)) for size in (3, 1, 16)], "noise for the generator")


def _of_files(run: Trained, paths: Sequence[Path], scratch: Path) -> Reference:
    """Return the reference for images or a table: what `predict` makes of some raw files."""
    if run.data.image:
        files, source = _images(run, paths, scratch)
    else:
        files, source = _tables(run, paths, scratch)
    batches = []
    count = 0
    rows: dict[str, set[int]] = {}
    for origins, inputs in inference.inputs(run, files):
        if run.data.encoding:
            for file, row in origins:
                rows.setdefault(file, set()).add(row)
        batches.append(inputs)
        count += len(inputs)
        if count >= _MOST_ROWS:
            break
    first = batches[0]
    traced = Call((first[torch.arange(3) % len(first)],))  # tracing would fix a batch size of 1
    reference = Reference(
        run.model, [traced], source, reads="images" if run.data.image else "table", paths=files, rows=rows
    )
    if list(reference.call_outputs[0]) != ["output"]:
        raise InputError("This model has several outputs, so it cannot be compared with predict. Let it return one.")
    with torch.no_grad():
        for inputs in batches:
            reference.sample_outputs += list(Call((inputs,)).run(run.model)["output"].numpy())
    if run.data.classes and reference.sample_outputs[0].ndim == 1:
        reference.predicts = "classes"
        with console.showing(logging.ERROR):  # the files' warnings have just been shown
            header, *lines = itertools.islice(inference.predict(run, files), count + 1)
        reference.labels = [line[header.index("prediction")] for line in lines]
    return reference


def _images(run: Trained, paths: Sequence[Path], scratch: Path) -> tuple[list[Path], str]:
    """Return image files and a description of them: the given ones, the run's own, or else made-up ones."""
    from PIL import Image

    if paths:
        return [Path(file) for path in paths for file in folders.images_under(path)][:_MOST_ROWS], "the given images"
    root = Path(run.config.data["root"]).expanduser()
    folder = next((root / name for name in ("val", "test", "train") if (root / name).is_dir()), None)
    if folder and kind_of(run.config.data) == "image_folder":
        listed = folders.images_under(folder)
        chosen = np.unique(np.linspace(0, len(listed) - 1, _MOST_IMAGES).astype(int))
        return [Path(listed[index]) for index in chosen], f"the run's images in {folder.name}/"
    generator = np.random.default_rng(0)
    files = [scratch / f"{number}.png" for number in range(8)]
    for file in files:
        width, height = generator.integers(24, 300, 2).tolist()
        patches = generator.integers(256, size=(6, 6, 3), dtype=np.uint8)
        Image.fromarray(patches).resize((width, height)).save(file)
    return files, "made-up images"


def _tables(run: Trained, paths: Sequence[Path], scratch: Path) -> tuple[list[Path], str]:
    """Return CSV files and a description of them: the given ones, the run's own, or else a made-up one."""
    if paths:
        return list(dict.fromkeys(paths)), "the given table"
    settings = run.config.data
    own = Path(settings["path"].replace(DATA_ROOT, settings["root"])).expanduser()
    if own.is_file():
        return [own], "the run's table"
    columns = run.data.encoding or {}
    decimal = (run.data.table or {}).get("decimal") or "."
    spreads = np.random.default_rng(0).normal(size=(64, len(columns)))
    with open(scratch / "rows.csv", "w", encoding=settings["encoding"], newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(columns)
        for number, row in enumerate(spreads):
            pairs = zip(columns.values(), row, strict=True)
            writer.writerow([_made_up_cell(column, number, spread, decimal) for column, spread in pairs])
    return [scratch / "rows.csv"], "a made-up table"


def _made_up_cell(column: dict[str, Any], row: int, spread: float, decimal: str) -> str:
    """Return one of a column's categories, or a value that lies `spread` standard deviations from its mean."""
    if "categories" in column:
        return column["categories"][row % len(column["categories"])] if column["categories"] else ""
    value = column["mean"] + spread * column["std"]
    if "date" in column:
        return str(datetime.date(1970, 1, 1) + datetime.timedelta(days=round(value)))
    return f"{value:.6e}".replace(".", decimal)


def _of_batches(run: Trained, parts: Parts) -> Reference:
    """Return the reference for any other data: the calls that the task makes for batches of several sizes."""
    val = parts.data.named.get("val")
    name = "val" if val is not None and (val.length is None or val.length >= 3) else "train"
    split = parts.data.named[name]

    def call_for(size: int) -> Call:
        return calls.made_by(parts.task, run.model, split.first(min(size, split.length or size)))

    source = f"batches of the run's {'validation' if name == 'val' else 'training'} data"
    reference = Reference(run.model, [call_for(3), call_for(1)], source)
    outputs = list(reference.call_outputs[0].values())
    if sum(output.size for output in outputs) < _LARGE_OUTPUT:
        reference = Reference(run.model, [*reference.calls, call_for(16)], source)
    if isinstance(parts.task, tasks.CausalLm):
        reference.predicts = "tokens"
    elif len(outputs) == 1 and outputs[0].ndim == 2 and (run.data.classes or isinstance(parts.task, tasks.Classify)):
        reference.predicts = "classes"
    return reference


def _add_texts(reference: Reference, tokenizer: Any, paths: Sequence[Path], scratch: Path) -> None:
    """Let the export read text files, if the tokenizer gives all that the model takes, and add such texts."""
    example = reference.calls[0]
    names = list(example.tensors())
    given = tokenizer("text")
    if "input_ids" not in names or any(name not in given for name in names) or len(reference.call_outputs[0]) > 1:
        return
    if paths:
        try:
            lines = [line for path in paths for line in path.read_text(encoding="utf-8-sig").split("\n")]
        except (UnicodeError, OSError) as problem:
            raise InputError(f"Cannot read the texts to compare on: {problem}. Name UTF-8 files.") from None
        reference.paths = list(paths)
    else:
        decoded = tokenizer.batch_decode(example.tensors()["input_ids"], skip_special_tokens=True)
        # Texts of other lengths than the traced batch show whether the length is really free.
        lines = [" ".join(text.split()[: 4 + 5 * number]) for number, text in enumerate(decoded)]
        reference.paths = [scratch / "texts.txt"]
        reference.paths[0].write_text("\n".join(lines), encoding="utf-8")
    for text in [line for line in lines if line.strip()][:_MOST_TEXTS]:
        tokens = tokenizer(text, return_tensors="pt")
        with torch.no_grad():
            (output,) = example.with_tensors({name: tokens[name] for name in names}).run(reference.model).values()
        reference.sample_outputs.append(output[0].numpy())
    if not reference.sample_outputs:
        raise InputError("There is no text to compare on. Add --compare-on with a file that has one text in each line.")
    reference.reads = "text"
    reference.tokenizer = tokenizer
    reference.source += ", and the given texts" if paths else ", and texts from them"
