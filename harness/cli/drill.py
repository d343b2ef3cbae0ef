"""Find out whether a configuration resumes exactly: train a few steps straight, and again with kills.

It takes train's overrides, and leaves no run behind. trainer.stop_at sets how far it goes.
"""

import argparse
import dataclasses

from harness.cli import configuring, heavy_imports, printing
from harness.runtime import console
from harness.runtime.errors import InputError

_HEADLINES = {
    "resumable": "Passed. The killed run and the straight one are",
    "not repeatable": "Not repeatable at all. Two uninterrupted runs differ:",
    "not resumable": "Repeatable, but not resumable. The killed run differs:",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    configuring.add_arguments(parser)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    config = configuring.composer(arguments).config(arguments.overrides)
    with heavy_imports():
        from harness.evidence.drill import drill
        from harness.launch import single

    if config.strategy != "single":
        raise InputError("A drill runs in one process. Add strategy=single.")
    config = single.with_forked_settings(config, configuring.typed_keys(arguments.overrides), in_child=True)
    result = drill(config, announce=not arguments.json)
    if arguments.json:
        printing.as_json({**dataclasses.asdict(result), "step": result.comparison.step})
    else:
        console.say(f"{_HEADLINES[result.verdict]} {result.comparison}.")
        if result.cause:
            console.say(f"Likely cause: {result.cause}")
    return int(result.verdict != "resumable")
