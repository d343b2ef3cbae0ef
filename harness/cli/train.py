"""Start or continue a run.

harness train                                 the default experiment
harness train experiment=resnet20_cifar10     another one, from conf/experiment/
harness train resume=true                     continue the newest run with this recipe
harness train fork=RUN optimizer.lr=0.01      a new run from where RUN stands
harness train -m seed=0,1,2 resume=auto       a sweep that can be stopped and continued
harness train --cfg job                       every setting
"""

import argparse
import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from harness.cli import COMMANDS, configuring, heavy_imports, printing
from harness.config import compose
from harness.config.settings import override
from harness.config.validate import interpolated, resolve, validate
from harness.evidence import tables
from harness.record import status
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    configuring.add_arguments(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=0,1")
    parser.add_argument("-r", "--run", action="store_true", help="one run, which is the default")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and do not train")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in interpolations")
    parser.add_argument("-p", "--package", help="with --cfg: show only this section")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=topics, help="show how Hydra composes")
    parser.add_argument("--hydra-help", action="store_true", help="show Hydra's own flags and config groups")
    parser.add_argument(
        "-sc", "--shell-completion", action="store_true", help='Tab completion: eval "$(harness -sc install=bash)"'
    )


def run(arguments: argparse.Namespace) -> int:
    composer, overrides = configuring.composer(arguments), compose.quote_paths(arguments.overrides)
    if arguments.shell_completion:
        return _complete(composer, overrides)
    if arguments.hydra_help:
        add_arguments(parser := argparse.ArgumentParser(add_help=False))
        with composer.hydra() as hydra:
            hydra.hydra_help(composer.config_name, parser, arguments)
        return 0
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        raise InputError("--resolve and --package only say what --cfg shows. Add --cfg job.")
    if arguments.cfg or arguments.info:
        with composer.hydra() as hydra:
            if arguments.cfg:
                hydra.show_cfg(composer.config_name, overrides, arguments.cfg, arguments.package, arguments.resolve)
            else:
                hydra.show_info(arguments.info, composer.config_name, overrides)
        return 0
    signals.stop_at_once()
    if arguments.multirun or "hydra.mode=MULTIRUN" in overrides:
        return _sweep(composer, overrides)
    composed = composer.compose(overrides)
    if composed.hydra.mode == RunMode.MULTIRUN and not arguments.run:
        return _sweep(composer, overrides)
    config, typed = validate(resolve(composed)), configuring.typed_keys(overrides)
    with heavy_imports():
        from harness.launch import process, single, torchrun

        process.preload()
    if torchrun.is_meant(config):
        return torchrun.train(config, typed, interpolated(composed)).status
    config = single.with_forked_settings(config, typed, config.recovery.enabled)
    return single.train(*single.choose_run(config, typed, interpolated(composed))).status


def _complete(composer: compose.Composer, request: list[str]) -> int:
    """Hydra's scripts call the program by its name alone, with the line so far in COMP_LINE."""
    line, sys.argv[0] = os.environ.get("COMP_LINE", ""), "harness"
    if any(word.startswith("query=") for word in request):
        if not (named := re.match(r"\s*\S+\s+\S+\s", line)):
            print(*COMMANDS)
            return 0
        if line.split()[1] not in ("train", "drill"):
            return 0  # the shell goes on to file names
        folder = re.search(r"\s(?:-cd|-cp|--config-dir|--config-path)[ =](\S+)\s", line)
        composer = dataclasses.replace(composer, config_dir=folder[1]) if folder else composer
        os.environ["COMP_LINE"] = "harness " + line[named.end() :]
    try:
        with composer.hydra() as hydra:
            hydra.shell_completion(composer.config_name, request)
    except ValueError:
        raise InputError("Give -sc one of install=SHELL and uninstall=SHELL, for bash, zsh or fish.") from None
    return 0


def _sweep(composer: compose.Composer, overrides: list[str]) -> int:
    with heavy_imports():
        from harness.launch import process, sweep

        process.preload()
    records, exit_status = sweep.run(composer, overrides)
    nothing: dict[str, Any] = {"step": 0, "total_steps": None, "loss": None, "best": None, "attempts": []}
    jobs = []
    for record in records:
        folder = RunFolder(Path(record.folder)) if record.folder else None
        found = status.of(folder) if folder and folder.is_run() else {**nothing, "dir": ""}
        jobs.append((record, {**found, "state": record.state}))
    jobs.sort(key=lambda job: (job[0].status != 0, status.rank(job[1])))
    names = [" ".join(override(*pair) for pair in record.values.items()) or "(one job)" for record, _ in jobs]
    table = tables.runs([found for _, found in jobs], names)
    folders = ["folder", *(found["dir"] for _, found in jobs)]
    console.say("")
    printing.table([["job" if not index else row[0], *row[1:], folders[index]] for index, row in enumerate(table)])
    printing.over_seeds([found for _, found in jobs if found["dir"]])
    sys.stdout.flush()
    for name, (record, _) in zip(names, jobs, strict=True):
        if record.state in ("failed", "crashed"):
            console.error(f"The job {name} {record.state}: {record.cause}")
    if exit_status > 128:
        kept = [word for word in sys.argv[2:] if not word.startswith("resume=")]
        console.say(f"The sweep is stopped. To continue: {console.command('train', *kept, 'resume=auto')}")
    return exit_status
