"""Find out whether a configuration resumes exactly: train a few steps straight, and again with kills.

It takes train's overrides, or a script that uses harness.Run and that script's arguments. It leaves no run behind.
trainer.stop_at sets how far the trainer goes.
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


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """What follows a script is its own."""
    at = next((index for index, word in enumerate(words) if word.endswith(".py") and "=" not in word), len(words))
    arguments = parser.parse_intermixed_args(words[:at], argparse.Namespace(script=words[at:]))
    if arguments.script and (arguments.overrides or arguments.config_dir):
        raise InputError("A script has its own settings. Give drill either overrides or a script.")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script
    config = None if script else configuring.composer(arguments).config(arguments.overrides)
    with heavy_imports():
        from harness.evidence import drill
        from harness.launch import single

    if config is None:
        result = drill.of_script(script, announce=not arguments.json)
    elif config.strategy != "single":
        raise InputError("A drill runs in one process. Add strategy=single.")
    else:
        config = single.with_forked_settings(config, configuring.typed_keys(arguments.overrides), in_child=True)
        result = drill.of_config(config, announce=not arguments.json)
    if arguments.json:
        printing.as_json({**dataclasses.asdict(result), "step": result.comparison.step})
    else:
        unseen = result.verdict != "resumable" and result.comparison.step is None
        console.say(
            "Not all of the state is resumed." if unseen else f"{_HEADLINES[result.verdict]} {result.comparison}."
        )
        if result.note:
            console.warn(result.note)
        if result.cause:
            console.say(f"Likely cause: {result.cause}")
    return int(result.verdict != "resumable")
