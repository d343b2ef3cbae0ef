"""Write a checkpoint for other programs.

.safetensors holds the model's weights under its own keys. .pt has the layout of PyTorch's tutorial:
model_state_dict, optimizer_state_dict and epoch.

--format writes a folder to hand over: the model, its labels and preprocessing, a model card, and a
predict.py that needs no harness. The folder is run and compared with the run's model before it is kept.
"""

import argparse
from pathlib import Path

from harness.checkpoint import manifest
from harness.cli import choosing, heavy_imports
from harness.remote import locate
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or one of its checkpoints")
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help=".safetensors or .pt; with --format, a folder"
    )
    parser.add_argument("--format", choices=["onnx", "pt2", "pretrained"], help="write a folder with such a model")
    choosing.add_arguments(parser)
    parser.add_argument("--ema", action="store_true", help="the averaged weights")
    parser.add_argument(
        "--compare-on", action="append", metavar="PATH", help="raw files on which to try the folder; may be repeated"
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="the text's tokenizer, if the collate function has none")


def run(arguments: argparse.Namespace) -> int:
    choosing.settle_path(arguments)
    output = Path(arguments.output).expanduser()
    if arguments.format:
        return _export_folder(arguments, output)
    if arguments.compare_on or arguments.tokenizer:
        raise InputError("--compare-on and --tokenizer are for a folder. Add --format, or drop them.")
    if output.suffix.lower() not in (".safetensors", ".pt", ".pth") or output.is_dir():
        raise InputError(
            f"Cannot export to {output}. Name a file that ends in .safetensors or .pt. For a folder, add --format "
            "onnx, pt2 or pretrained."
        )
    if output.parent.name.startswith("step-") and (output.parent / manifest.NAME).exists():
        raise InputError(f"{output} is inside a checkpoint, which must stay as it is. Export elsewhere.")
    with heavy_imports():
        from harness.checkpoint.foreign import export

    with choosing.chosen(arguments) as checkpoint:
        if checkpoint is None:
            raise InputError(f"{arguments.path} is neither a run nor a checkpoint of one. Name one of those.")
        export.write(checkpoint, output, arguments.ema)
    console.say(f"Wrote step {checkpoint.manifest.step} to {output}.")
    return 0


def _export_folder(arguments: argparse.Namespace, folder: Path) -> int:
    """Write the folder that --format asks for, and say how it compares with the run's model."""
    if folder.suffix.lower() in (".onnx", ".pt2", ".pt", ".pth", ".safetensors"):
        raise InputError(f"--format writes a folder, and {folder} is a file's name. Give -o {folder.with_suffix('')}.")
    compare_on = [Path(path).expanduser() for path in arguments.compare_on or ()]
    if missing := [str(path) for path in compare_on if not path.exists()]:
        raise InputError(f"There is nothing at {console.some(missing)}. Correct --compare-on.")
    with heavy_imports():
        from harness.training.export import destination, graphs, package

    destination.require_free(folder)
    if arguments.format == "onnx":
        graphs.require_onnx()
    with choosing.chosen(arguments) as checkpoint:
        owner = locate.run_around(arguments.path)
        if checkpoint is None or owner is None:
            raise InputError(f"{arguments.path} is neither a run nor a checkpoint inside one. Name one of those.")
        request = package.Request(arguments.format, folder, arguments.ema, compare_on, arguments.tokenizer)
        comparison = package.write(checkpoint, owner, request)
    console.say(comparison.sentence())
    console.say(f"Wrote step {checkpoint.manifest.step} to {folder}. Its README.md says how to use it.")
    return 0
