"""Train a run again from its own record, in a scratch folder, and compare. Exits 0 only for equal bits.

It runs the recorded code. An override may say where the data is now, as in data.root=PATH.
"""

import argparse
import dataclasses
import logging
import os
from typing import TYPE_CHECKING

from harness.cli import choosing, configuring, heavy_imports, printing
from harness.config import schema
from harness.config.compose import Composer
from harness.config.schema import Config
from harness.config.settings import class_of
from harness.launch.saved_runs import trainer_settings
from harness.record.folder import RunFolder
from harness.remote.locate import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from harness.evidence.reproduce import Reproduction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or the URL of its mirror")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="settings that must differ, such as data.root=PATH"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="train only the first N steps")
    choosing.add_allow_writes(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        raise InputError("--steps counts from 1.")
    folder = locate(arguments.run, Wanted(logs=True))
    config = _with_moved_data(folder, arguments.overrides) if arguments.overrides else None
    with heavy_imports():
        from harness.evidence.reproduce import reproduce

    with console.showing(logging.WARNING if arguments.json else logging.INFO):
        result = reproduce(folder, arguments.steps, config, arguments.allow_writes)
    comparison = result.comparison
    if arguments.json:
        verdict = {"dir": str(folder), "reproduced": comparison.identical, "step": comparison.step}
        printing.as_json({**verdict, "summary": str(comparison), **dataclasses.asdict(result)})
    else:
        _show(folder, result)
    return int(not comparison.identical)


def _with_moved_data(folder: RunFolder, overrides: list[str]) -> Config:
    """Return the run's config with these overrides, which may only say where the data is and how to load it."""
    typed = configuring.typed_keys(overrides)
    refused = [key for key in typed if not key.startswith("data.") or class_of(key) != schema.OPERATIONS]
    if refused:
        raise InputError(f"reproduce takes {console.some(refused)} from the record. Give only where the data is.")
    config = Composer(base_for=lambda _: trainer_settings(folder)).config(overrides)
    if "data.root" in typed:  # it is relative to here, and not to where the run was started
        config.data["root"] = os.path.abspath(os.path.expanduser(config.data["root"]))
    return config


def _show(folder: RunFolder, result: "Reproduction") -> None:
    """Print the verdict, what it rests on, and what may explain a difference."""
    comparison = result.comparison
    if comparison.identical:
        console.say(f"Reproduced: {comparison}.\n{comparison.coverage}")
        return
    if comparison.step is None:
        console.say(f"Nothing is proved: {comparison}. Choose --steps so that it reaches a kept checkpoint.")
        console.say(comparison.coverage)
        return
    console.say(f"Not reproduced. The record and the new run differ {comparison}.\n{comparison.coverage}")
    if result.environment:
        console.say(f"What differs in the environment, from then to now: {console.some(result.environment, 30)}.")
    else:
        command = console.command("check", folder)
        console.say(f"The environment is the same, so suspect the data, unseeded randomness, or an edit: {command}")
    if result.requirements:
        console.say(f"The packages as they were, for pip install -r: {result.requirements}")
