"""Predict with the model in this folder. README.md says what it takes and gives.

python predict.py PATH... > predictions.csv
"""

import argparse
import csv
import functools
import importlib.util
import itertools
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).resolve().parent

Paths = Iterable[str | os.PathLike[str]]
Arrays = dict[str, np.ndarray]  # by the name of an input or an output
Origin = dict[str, Any]  # a sample's file, and its row or line in that
Runner = Callable[[Arrays], list[np.ndarray]]


class Model:
    """This class loads the exported model, and prepares raw files for it as they were prepared in training."""

    def __init__(self, encoding: str | None = None, decimal: str | None = None) -> None:
        """Load the model. `encoding` and `decimal` are for CSV files that are saved unlike the training data."""
        self._encoding = encoding
        self._decimal = decimal
        self.about = json.loads((FOLDER / "export.json").read_text(encoding="utf-8"))
        self.preprocessing = json.loads((FOLDER / "preprocessing.json").read_text(encoding="utf-8"))
        self.classes: list[str] | None = self.preprocessing["classes"]
        self._run = _LOADERS[self.about["format"]](self.about)

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        """Run the model on a batch of prepared inputs, and return its output, or a dict if it has several."""
        dtypes = {spec["name"]: spec["dtype"] for spec in self.about["inputs"]}
        given = {**dict(zip(dtypes, arrays, strict=False)), **named}
        if given.keys() != dtypes.keys() or len(arrays) + len(named) != len(dtypes):
            raise TypeError(f"The model takes {', '.join(dtypes)}.")
        outputs = self._run({name: np.array(given[name], dtype, order="C") for name, dtype in dtypes.items()})
        names = [spec["name"] for spec in self.about["outputs"]]
        return outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=True))

    def predict(
        self, paths: Paths, batch_size: int = 32, rows: Container[int] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield a dict for each sample in the files: its origin, the `prediction`, and the model's raw `output`.

        For classes it also has the `probabilities`, by class name. Of a table, all rows are read, or else those
        whose numbers are in `rows`.
        """
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        readers: dict[str, Callable[[Path], Iterator[tuple[Origin, Arrays]]]] = {
            "images": self._images,
            "table": functools.partial(self._rows, wanted=rows),
            "text": self._lines,
        }
        if self.about["reads"] not in readers:
            raise ValueError("This model reads no files. Call it with arrays, as README.md shows.")
        samples = (sample for path in paths for sample in readers[self.about["reads"]](Path(path)))
        if self.about["reads"] == "text":
            batch_size = 1  # padding would change some models' outputs
        while batch := list(itertools.islice(samples, batch_size)):
            outputs = self(**{name: np.stack([inputs[name] for _, inputs in batch]) for name in batch[0][1]})
            for (origin, _), output in zip(batch, outputs, strict=True):
                yield {**origin, **self._answer(output), "output": output}

    def _answer(self, output: np.ndarray) -> dict[str, Any]:
        """Turn one sample's output into a next token, a class with probabilities, or values."""
        if self.about["predicts"] == "tokens":
            return {"prediction": self.tokenizer.decode([int(output[-1].argmax())])}
        if self.about["predicts"] == "classes":
            classes = self.classes or [str(number) for number in range(len(output))]
            logits = output[: len(classes)].astype(np.float64)  # a model may have more outputs than classes
            weights = np.exp(logits - logits.max())
            probabilities = dict(zip(classes, (weights / weights.sum()).tolist(), strict=True))
            return {"prediction": classes[int(logits.argmax())], "probabilities": probabilities}
        return {"prediction": output.item() if output.size == 1 else output.tolist()}

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Return the tokenizer that was saved with the model."""
        transformers = importlib.import_module("transformers")
        return transformers.AutoTokenizer.from_pretrained(FOLDER / self.about["tokenizer"])

    def _lines(self, path: Path) -> Iterator[tuple[Origin, Arrays]]:
        """Yield the tokens of each line of a text file that is not blank."""
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    tokens = self.tokenizer(line.removesuffix("\n"))
                    inputs = {spec["name"]: np.array(tokens[spec["name"]]) for spec in self.about["inputs"]}
                    yield {"file": str(path), "line": number}, inputs

    def _images(self, path: Path) -> Iterator[tuple[Origin, Arrays]]:
        """Yield an image, or each image in a folder and its subfolders, resized and normalised."""
        for file in _images_under(path) if path.is_dir() else [path]:
            prepared = _module("pixels").prepare(str(file), self.preprocessing["image"])
            yield {"file": str(file)}, {self.about["inputs"][0]["name"]: prepared}

    def _rows(self, path: Path, wanted: Container[int] | None) -> Iterator[tuple[Origin, Arrays]]:
        """Yield each row of a CSV file, encoded by its columns' names."""
        cells = _module("cells")
        table = self.preprocessing["table"]
        columns = self.preprocessing["columns"]
        rows, delimiter = _read_csv(path, list(columns), self._encoding or table["text_encoding"])
        decimal = self._decimal or _decimal_mark(path, list(rows.values()), columns, delimiter, table)
        if wanted is not None:
            rows = {number: row for number, row in rows.items() if number in wanted}
        if not rows:
            raise ValueError(f"{path} has no rows to predict for.")
        last_number, last_row = next(reversed(rows.items()))
        if any(re.fullmatch(r"(grand )?total:?|sum|average|mean", cell, re.IGNORECASE) for cell in last_row.values()):
            warnings.warn(f"{path}, row {last_number} looks like a total, and is read as a sample.", stacklevel=1)
        _warn_of_unknown_categories(list(rows.values()), columns, decimal, table)
        numbered = iter(rows.items())
        while chunk := dict(itertools.islice(numbered, 256)):
            try:
                encoded = cells.encode(list(chunk.values()), columns, decimal, table["missing"], table["exact"])
            except ValueError as problem:
                raise ValueError(f"{path}: {problem} Correct it.") from None
            for number, values in zip(chunk, encoded, strict=True):
                yield {"file": str(path), "row": number}, {self.about["inputs"][0]["name"]: np.array(values)}


@functools.cache
def _module(name: str) -> Any:
    """Import a file of this folder by its path, so that the folder need not be on `sys.path`."""
    spec: Any = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _images_under(folder: Path) -> list[Path]:
    """Return the images in a folder and its subfolders, and warn of any other files that are not hidden."""
    from PIL import Image

    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    visible = sorted(_files_in(folder))
    images = [path for path in visible if path.suffix.lower() in suffixes and not path.is_dir()]
    if not images:
        raise ValueError(f"{folder} has no images.")
    if len(images) < len(visible):
        warnings.warn(f"Passing over {len(visible) - len(images)} files in {folder} that are no images.", stacklevel=1)
    return images


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder, also through links. A link that leads back up is yielded, and not entered."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX", "@eaDir")) or path.name.lower() in ("thumbs.db", "desktop.ini"):
            continue
        if path.is_dir() and path.resolve() not in above:
            yield from _files_in(path, above)
        else:
            yield path


def _read_csv(path: Path, columns: list[str], text_encoding: str) -> tuple[dict[int, dict[str, str]], str | None]:
    """Return a CSV file's rows by their numbers, and its delimiter, which is None if it has one column.

    The header is the first row that names all of the columns.
    """
    for delimiter in ",;\t|":
        with open(path, encoding="utf-8-sig" if text_encoding == "utf-8" else text_encoding, newline="") as file:
            beginning = itertools.islice(csv.reader(file, delimiter=delimiter, skipinitialspace=delimiter != "\t"), 101)
            try:
                top_rows = [[cell.strip() for cell in cells] for cells in beginning]
            except csv.Error:
                continue
            header = next((cells for cells in top_rows if set(columns) <= set(cells)), None)
            if header is None:
                continue
            if repeated := [name for name in columns if header.count(name) > 1]:
                raise ValueError(f"{path} has more than one column named {repeated[0]}. Rename one.")
            file.seek(0)
            rows = _rows_below(path, file, delimiter, header, top_rows.index(header) + 1)
            return rows, delimiter if sum(map(bool, header)) > 1 else None
    raise ValueError(f"No row of {path} names all of the columns {', '.join(columns)}.")


def _rows_below(path: Path, file: Any, delimiter: str, header: list[str], start: int) -> dict[int, dict[str, str]]:
    """Return the rows after row `start` that hold data, and refuse any that does not fit the header."""
    width = max(index for index, name in enumerate(header, 1) if name)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    rows = {}
    try:
        for number, raw_cells in enumerate(reader, 1):
            cells = [cell.strip() for cell in raw_cells]
            if number <= start or not any(cells) or cells == header:
                continue
            if len(cells) < width or any(cells[width:]):
                raise ValueError(f"{path}, row {number} has {len(cells)} cells, and the header {width}. Correct it.")
            rows[number] = dict(zip(header, cells, strict=False))
    except csv.Error as problem:
        raise ValueError(f"{path}, line {reader.line_num}: {problem}. Check the file's quotes.") from None
    return rows


def _decimal_mark(
    path: Path, rows: list[dict[str, str]], columns: dict[str, Any], delimiter: str | None, table: dict[str, Any]
) -> str:
    """Return a file's decimal mark by the rule that training used, or ask for it if that leaves it open."""
    cells = _module("cells")
    quantities = ([row[name] for row in rows] for name, column in columns.items() if "categories" not in column)
    categories = ([row[name] for row in rows] for name, column in columns.items() if "categories" in column)
    try:
        return cells.decimal_mark(quantities, categories, delimiter, table) or "."
    except cells.AmbiguousNumberError as cell:
        raise ValueError(
            f"In {path}, {cell} may be a fraction or thousands. Say which mark is decimal: --decimal=,"
        ) from None


def _warn_of_unknown_categories(
    rows: list[dict[str, str]], columns: dict[str, Any], decimal: str, table: dict[str, Any]
) -> None:
    cells = _module("cells")
    for name, column in columns.items():
        if "categories" in column:
            known = cells.Categories(column["categories"], decimal, table["exact"])
            distinct = dict.fromkeys(row[name] for row in rows)
            present = [cell for cell in distinct if not cells.lacks_category(cell, table["missing"], decimal)]
            if unknown := [cell for cell in present if known.index(cell) is None]:
                warnings.warn(f"{name} has unknown values, which count as missing: {unknown[:5]}", stacklevel=1)


def _load_onnx(about: dict[str, Any]) -> Runner:
    onnxruntime = importlib.import_module("onnxruntime")
    session = onnxruntime.InferenceSession(str(FOLDER / "model.onnx"), providers=["CPUExecutionProvider"])
    used = [spec.name for spec in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in used})


def _load_pt2(about: dict[str, Any]) -> Runner:
    import torch

    with open(FOLDER / "model.pt2", "rb") as file:
        module = torch.export.load(file).module()

    @torch.no_grad()
    def run(inputs: Arrays) -> list[np.ndarray]:
        outputs = module(*map(torch.from_numpy, inputs.values()))
        return [output.numpy() for output in (outputs if isinstance(outputs, list | tuple) else [outputs])]

    return run


def load_pretrained(about: dict[str, Any]) -> Any:
    """Return the transformers model in this folder, or its base model with the adapter in this folder."""
    transformers = importlib.import_module("transformers")
    saved = about["pretrained"]
    model_class = getattr(transformers, saved["class"])
    if saved["base"] is None:
        return model_class.from_pretrained(FOLDER, dtype=saved["dtype"]).eval()
    config = transformers.AutoConfig.from_pretrained(FOLDER / "base_config")
    # A new head has another size than the base model's, and its weights are in the adapter.
    base = model_class.from_pretrained(saved["base"], config=config, dtype=saved["dtype"], ignore_mismatched_sizes=True)
    return importlib.import_module("peft").PeftModel.from_pretrained(base, str(FOLDER)).eval()


def _load_transformers(about: dict[str, Any]) -> Runner:
    import torch

    model = load_pretrained(about)

    @torch.no_grad()
    def run(inputs: Arrays) -> list[np.ndarray]:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        tensors = {
            name: value.to(model.dtype) if value.is_floating_point() else value for name, value in tensors.items()
        }
        positional = [tensors.pop(spec["name"]) for spec in about["inputs"] if not spec["keyword"]]
        result = model(*positional, **tensors)
        outputs = [result.logits] if "logits" in result else [result[spec["name"]] for spec in about["outputs"]]
        return [(output.float() if output.is_floating_point() else output).numpy() for output in outputs]

    return run


_LOADERS = {"onnx": _load_onnx, "pt2": _load_pt2, "pretrained": _load_transformers}


def _as_cell(value: Any) -> Any:
    """Round a number, and put an apostrophe before a text that a spreadsheet would take for a formula."""
    if isinstance(value, float):
        return float(f"{value:.7g}")
    is_formula = isinstance(value, str) and re.match(r"\s*[-+=@]", value) and not re.fullmatch(r"[-+][\d.]+", value)
    return f"'{value}" if is_formula else value


def main() -> None:
    """Write the predictions for the files on the command line to standard output, as CSV."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument("--encoding", help="of CSV files, if it is not that of the training data")
    parser.add_argument("--decimal", choices=[".", ","], help="the decimal mark of CSV files")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    arguments = parser.parse_args()
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    try:
        for number, line in enumerate(Model(arguments.encoding, arguments.decimal).predict(arguments.paths)):
            del line["output"]
            if probabilities := line.pop("probabilities", None):
                line["probability"] = max(probabilities.values())
                line.update({f"p({name})": value for name, value in probabilities.items()})
            if number == 0:
                writer.writerow(line)
            writer.writerow(map(_as_cell, line.values()))
    except (OSError, ValueError) as problem:
        sys.exit(f"Error: {problem}")


if __name__ == "__main__":
    main()
