"""Find out whether a configuration resumes exactly: train a few steps straight, and again with kills.

It takes train's overrides, or a script that uses harness.Run and that script's arguments. It leaves no run behind.
trainer.stop_at sets how far the trainer goes.
"""

import argparse
import dataclasses

from harness.cli import choosing, configuring, heavy_imports, printing
from harness.runtime import console
from harness.runtime.errors import InputError

_HEADLINES = {
    "resumable": "Passed. The killed run and the straight one are",
    "not repeatable": "Not repeatable at all. Two uninterrupted runs differ:",
    "not resumable": "Repeatable, but not resumable. The killed run differs:",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    configuring.add_arguments(parser)
    parser.add_argument("--run", metavar="FOLDER", help="the Run of a script to drill (default: its first)")
    choosing.add_allow_writes(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse the drill's own arguments, and leave a script's name and all that follows it in `script`."""
    is_script = [word.endswith(".py") and "=" not in word for word in argv]
    script_at = is_script.index(True) if any(is_script) else len(argv)
    arguments = parser.parse_intermixed_args(argv[:script_at], argparse.Namespace(script=argv[script_at:]))
    if arguments.script and (arguments.overrides or arguments.config_dir):
        raise InputError("A script has its own settings. Give drill either overrides or a script.")
    if not arguments.script and (arguments.run or arguments.allow_writes):
        raise InputError("--run and --allow-writes are for a script. Name one, or drop them.")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    config = None if arguments.script else configuring.composer(arguments).config(arguments.overrides)
    with heavy_imports():
        from harness.evidence.drill.drill import drill
        from harness.launch import single
        from harness.launch.rerun import Script
        from harness.script.wanted_run import WantedRun

    if config is None:
        wanted = WantedRun(path=arguments.run, number=None) if arguments.run else WantedRun()
        script = Script(arguments.script, wanted, allow_writes=arguments.allow_writes)
        result = drill(script, announce=not arguments.json)
    elif config.strategy != "single":
        raise InputError("A drill runs in one process. Add strategy=single.")
    else:
        config = single.with_forked_settings(config, configuring.typed_keys(arguments.overrides), in_child=True)
        result = drill(config, announce=not arguments.json)
    if arguments.json:
        printing.as_json({**dataclasses.asdict(result), "step": result.comparison.step})
    else:
        if result.verdict != "resumable" and result.comparison.identical:
            console.say("Not all of the state is resumed.")
        else:
            console.say(f"{_HEADLINES[result.verdict]} {result.comparison}.")
        console.say(result.comparison.coverage)
        if result.coverage:
            console.say(str(result.coverage))
        if result.note:
            console.warn(result.note)
        if result.cause:
            console.say(f"Likely cause: {result.cause}")
    return int(result.verdict != "resumable")
