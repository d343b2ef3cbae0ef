"""This module writes an export's model card, README.md, and its requirements.txt."""

import importlib.metadata
import re
from typing import Any

from harness.runtime import console

_MOST_NAMES = 30
_EXAMPLE_FILES = {"images": "photos/", "table": "rows.csv", "text": "texts.txt"}
_MODEL_FILES = {
    "onnx": "`model.onnx` is the model, for ONNX Runtime or any other runtime.",
    "pt2": '`model.pt2` is the model: `torch.export.load("model.pt2").module()` takes the inputs in the order above.',
}


def requirements(about: dict[str, Any]) -> str:
    """Return the packages that the export needs, each with the version on which it was compared."""
    names = ["numpy", "onnxruntime" if about["format"] == "onnx" else "torch"]
    if about["reads"] == "images":
        names.append("pillow")
    if about["reads"] == "text" or about["format"] == "pretrained":
        names.append("transformers")
    if about["format"] == "pretrained" and about["pretrained"]["base"]:
        names.append("peft")
    lines = []
    for name in names:
        try:
            version = importlib.metadata.version(name).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:  # onnxruntime-gpu, for one, has another name
            lines.append(f"{name}\n")
            continue
        # An older torch cannot load a newer graph, and older transformers may lack the model.
        is_needed = name in ("transformers", "peft") or (name == "torch" and about["format"] == "pt2")
        lines.append(f"{name}>={version}\n" if is_needed else f"{name}  # compared on {version}\n")
    return "".join(lines)


def text(about: dict[str, Any], preprocessing: dict[str, Any], comparison: str) -> str:
    """Return the model card: where the model comes from, how well it does, what it takes, and how to use it."""
    weights = "averaged (EMA) weights" if about["ema"] else "weights"
    scores = [f"| {_code(key, in_table=True)} | {value} |" for key, value in about["scores"].items()]
    signature = [
        f"| {role} {_code(spec['name'], in_table=True)} | {spec['dtype']} | {' x '.join(map(str, spec['shape']))} |"
        for role in ("input", "output")
        for spec in about[f"{role}s"]
    ]
    sections = [
        f"# {_code(about['name'])}",
        f"These are the {weights} of the run {_code(about['run'])} at step {about['step']}, exported as "
        f"{about['format']} by harness {about['harness']}. Using them needs no harness.",
        "\n".join(["| Score | Value |", "| --- | --- |", *scores]) if scores else "This step has no scores.",
        comparison,
        "## Use",
        _usage(about),
        "## Inputs and outputs",
        "\n".join(["| Tensor | Type | Shape |", "| --- | --- | --- |", *signature]),
        _inputs(about, preprocessing),
        _outputs(about, preprocessing),
        _model_files(about),
    ]
    return "\n\n".join(sections) + "\n"


def _usage(about: dict[str, Any]) -> str:
    """Return the shell commands and the Python lines that use the export."""
    commands = ["pip install -r requirements.txt"]
    lines = ["from predict import Model", "", "model = Model()"]
    if about["reads"]:
        example = _EXAMPLE_FILES[about["reads"]]
        commands.append(f"python predict.py {example} > predictions.csv")
        lines += [f'for sample in model.predict(["{example}"]):', '    print(sample["file"], sample["prediction"])']
    else:
        examples = []
        for spec in about["inputs"]:
            shape = [size if isinstance(size, int) else 1 if size == "batch" else 8 for size in spec["shape"]]
            examples.append(f'np.zeros({shape}, "{spec["dtype"]}")')
        lines = ["import numpy as np", *lines, f"print(model({', '.join(examples)}))"]
    return "\n".join(["In this folder:", "", "```sh", *commands, "```", "", "```python", *lines, "```"])


def _inputs(about: dict[str, Any], preprocessing: dict[str, Any]) -> str:
    """Return a paragraph on how raw data becomes the model's inputs."""
    if about["reads"] == "images":
        image = preprocessing["image"]
        resized = "Its shorter side is" if image["fit"] == "crop" else "Both sides are"
        fitted = "it is then scaled to" if image["fit"] == "stretch" else "the middle is cut out at"
        return (
            f"An image is turned as its EXIF data says, and read as {image['mode']}. {resized} resized to "
            f"{image['resize']} pixels ({image['interpolation']}), and {fitted} {image['size']} x {image['size']}. "
            f"Its values, from 0 to 1, are normalised with the mean {image['mean']} and the standard deviation "
            f"{image['std']}. `pixels.py` does this, by `preprocessing.json`."
        )
    if about["reads"] == "table":
        return (
            f"A table needs these columns, in any order: {_names(preprocessing['columns'])}. Numbers and dates are "
            "standardised, and each category gets an input of its own. Missing cells and unknown categories give "
            "zeros. `cells.py` does this, by `preprocessing.json`."
        )
    if about["reads"] == "text":
        return "Each line of a text file is one sample. `model.tokenizer`, which is saved here, turns it into tokens."
    return "The preprocessing is not part of this export. Prepare the inputs as the run's dataset and collate did."


def _outputs(about: dict[str, Any], preprocessing: dict[str, Any]) -> str:
    """Return a paragraph on what the outputs mean."""
    if about["predicts"] == "tokens":
        return "The output has the logits of the next token at each position. A prediction is the text's next token."
    if about["predicts"] == "classes" and preprocessing["classes"]:
        names = _names(preprocessing["classes"])
        column = f" of {_code(preprocessing['table']['target'])}" if "table" in preprocessing else ""
        return f"The outputs are the logits of these classes{column}, in the order of `preprocessing.json`: {names}."
    if about["predicts"] == "classes":
        return "The outputs are the logits of the classes, by number. The run's data did not name them."
    if "table" in preprocessing:
        return f"The output is {_code(preprocessing['table']['target'])}, in the units of the training data."
    return "The outputs are the model's own, unchanged."


def _model_files(about: dict[str, Any]) -> str:
    """Return a sentence on how to load the model without predict.py."""
    if about["format"] != "pretrained":
        return _MODEL_FILES[about["format"]]
    saved = about["pretrained"]
    if saved["base"] is None:
        return f"`transformers.{saved['class']}.from_pretrained(FOLDER)` loads the model itself."
    return (
        f"This folder holds only an adapter. Its base model, {_code(saved['base'])}, is loaded from there, and keeps "
        "its own licence. `predict.load_pretrained(model.about)` returns the two as a `PeftModel`."
    )


def _names(names: Any) -> str:
    return console.some(map(_code, names), _MOST_NAMES)


def _code(name: str, in_table: bool = False) -> str:
    """Return a user's text as a Markdown code span, in which nothing is taken for markup."""
    name = console.plain(name).replace("\n", "\\n")
    if in_table:
        name = name.replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {name} {fence}" if "`" in name else f"`{name}`"
