"""Train a run again from its own record, in a scratch folder, and compare. Exits 0 only for equal bits.

It runs the recorded code. An override may say where the data is now, as in data.root=PATH.
"""

import argparse
import dataclasses
import logging
import os

from harness.cli import configuring, heavy_imports, printing
from harness.config import schema
from harness.config.compose import Composer
from harness.config.settings import class_of
from harness.launch.saved_runs import trainer_settings
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.root=PATH")
    parser.add_argument("--steps", type=int, metavar="N", help="only the first N")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        raise InputError("--steps counts from 1.")
    folder, config = locate.run(arguments.run, Wanted(logs=True)), None
    if typed := configuring.typed_keys(arguments.overrides):
        if others := [key for key in typed if not key.startswith("data.") or class_of(key) != schema.OPERATIONS]:
            raise InputError(f"reproduce takes {console.some(others)} from the record. Give only where the data is.")
        config = Composer(base_for=lambda _: trainer_settings(folder)).config(arguments.overrides)
        if "data.root" in typed:  # it is relative to here, and not to where the run was started
            config.data["root"] = os.path.abspath(os.path.expanduser(config.data["root"]))
    with heavy_imports():
        from harness.evidence.reproduce import reproduce

    with console.showing(logging.WARNING if arguments.json else logging.INFO):
        result = reproduce(folder, arguments.steps, config)
    equal, environment = result.comparison.step is None, console.some(result.environment, 30)
    if arguments.json:
        verdict = {"dir": str(folder), "reproduced": equal, "step": result.comparison.step}
        printing.as_json({**verdict, "summary": str(result.comparison), **dataclasses.asdict(result)})
    elif equal:
        console.say(f"Reproduced: {result.comparison}.")
    else:
        console.say(f"Not reproduced. The record and the new run differ {result.comparison}.")
        if environment:
            console.say(f"What differs in the environment, from then to now: {environment}.")
        else:
            how = console.command("check", folder)
            console.say(f"The environment is the same, so suspect the data, unseeded randomness, or an edit: {how}")
        if result.requirements:
            console.say(f"The packages as they were, for pip install -r: {result.requirements}")
    return int(not equal)
