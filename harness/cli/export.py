"""Write a checkpoint for other programs.

.safetensors holds the model's weights under its own keys. .pt has the layout of PyTorch's tutorial:
model_state_dict, optimizer_state_dict and epoch.
"""

import argparse
from pathlib import Path

from harness.checkpoint import manifest
from harness.cli import choosing, heavy_imports
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or one of its checkpoints")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=".safetensors or .pt")
    choosing.add_arguments(parser)
    parser.add_argument("--ema", action="store_true", help="the averaged weights")


def run(arguments: argparse.Namespace) -> int:
    choosing.settle_path(arguments)
    output = Path(arguments.output).expanduser()
    if output.suffix.lower() not in (".safetensors", ".pt", ".pth") or output.is_dir():
        raise InputError(f"Cannot export to {output}. Name a file that ends in .safetensors or .pt.")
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
