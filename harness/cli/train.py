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
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode
from omegaconf import DictConfig

from harness.cli import COMMANDS, configuring, heavy_imports, printing
from harness.config import compose
from harness.config.settings import override
from harness.config.validate import interpolated, resolve, validate
from harness.evidence import tables
from harness.record import status
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.errors import InputError

if TYPE_CHECKING:
    from harness.launch.sweep import JobRecord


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
    composer = configuring.composer(arguments)
    overrides = compose.prepare_overrides(arguments.overrides)
    if arguments.shell_completion:
        return _complete(composer, overrides)
    if arguments.hydra_help:
        return _show_hydra_help(composer, arguments)
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        raise InputError("--resolve and --package only say what --cfg shows. Add --cfg job.")
    if arguments.cfg or arguments.info:
        return _show_config(composer, overrides, arguments)
    signals.stop_at_once()
    if arguments.multirun or "hydra.mode=MULTIRUN" in overrides:
        return _sweep(composer, overrides)
    composed = composer.compose(overrides)
    if composed.hydra.mode == RunMode.MULTIRUN and not arguments.run:  # a config file asks for a sweep
        return _sweep(composer, overrides)
    return _train(composed, overrides)


def _train(composed: DictConfig, overrides: list[str]) -> int:
    """Train one run, alone or as one of torchrun's ranks, and return the exit status."""
    config = validate(resolve(composed))
    typed = configuring.typed_keys(overrides)
    with heavy_imports():
        from harness.launch import process, single, torchrun

        process.preload()
    if torchrun.is_meant(config):
        return torchrun.train(config, typed, interpolated(composed)).status
    config = single.with_forked_settings(config, typed, config.recovery.enabled)
    config, folder = single.choose_run(config, typed, interpolated(composed))
    return single.train(config, folder).status


def _sweep(composer: compose.Composer, overrides: list[str]) -> int:
    """Run a sweep, show how its jobs ended, and return the exit status."""
    with heavy_imports():
        from harness.launch import process, sweep

        process.preload()
    records, exit_status = sweep.run(composer, overrides)
    _show_jobs(records)
    if exit_status > 128:
        argv = [argument for argument in sys.argv[2:] if not argument.startswith("resume=")]
        console.say(f"The sweep is stopped. To continue: {console.command('train', *argv, 'resume=auto')}")
    return exit_status


def _show_jobs(records: list["JobRecord"]) -> None:
    """Print a table of the sweep's jobs, best first, and then the cause of each failure."""
    jobs = [(record, _status_of(record)) for record in records]
    jobs.sort(key=lambda job: (job[0].status != 0, status.rank(job[1])))
    names = [" ".join(override(*pair) for pair in record.values.items()) or "(one job)" for record, _ in jobs]
    statuses = [job_status for _, job_status in jobs]
    header, *rows = tables.runs(statuses, names)
    table = [["job", *header[1:], "folder"]]
    table += [[*row, job_status["dir"]] for row, job_status in zip(rows, statuses, strict=True)]
    console.say("")
    printing.table(table)
    printing.over_seeds([job_status for job_status in statuses if job_status["dir"]])
    sys.stdout.flush()
    for name, (record, _) in zip(names, jobs, strict=True):
        if record.state in ("failed", "crashed"):
            console.error(f"The job {name} {record.state}: {record.cause}")


def _status_of(record: "JobRecord") -> dict[str, Any]:
    """Return the status of a job's run, or an empty one if the job ended before it had a run."""
    folder = RunFolder(Path(record.folder)) if record.folder else None
    if folder and folder.is_run():
        return {**status.of(folder), "state": record.state}
    empty: dict[str, Any] = {"step": 0, "total_steps": None, "loss": None, "best": None, "attempts": [], "dir": ""}
    return {**empty, "state": record.state}


def _show_hydra_help(composer: compose.Composer, arguments: argparse.Namespace) -> int:
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(parser)
    with composer.hydra() as hydra:
        hydra.hydra_help(composer.config_name, parser, arguments)
    return 0


def _show_config(composer: compose.Composer, overrides: list[str], arguments: argparse.Namespace) -> int:
    with composer.hydra() as hydra:
        if arguments.cfg:
            hydra.show_cfg(composer.config_name, overrides, arguments.cfg, arguments.package, arguments.resolve)
        else:
            hydra.show_info(arguments.info, composer.config_name, overrides)
    return 0


def _complete(composer: compose.Composer, request: list[str]) -> int:
    """Install or remove tab completion, or answer the shell's query.

    Hydra's completion scripts call the program by its name alone, with the line so far in COMP_LINE.
    """
    sys.argv[0] = "harness"
    if any(argument.startswith("query=") for argument in request):
        line = os.environ.get("COMP_LINE", "")
        program_and_command = re.match(r"\s*\S+\s+\S+\s", line)
        if not program_and_command:
            print(*COMMANDS)
            return 0
        if line.split()[1] not in ("train", "search", "drill"):
            return 0  # the shell goes on to file names
        if config_dir := re.search(r"\s(?:-cd|-cp|--config-dir|--config-path)[ =](\S+)\s", line):
            composer = dataclasses.replace(composer, config_dir=config_dir[1])
        os.environ["COMP_LINE"] = "harness " + line[program_and_command.end() :]  # Hydra knows of no commands
    try:
        with composer.hydra() as hydra:
            hydra.shell_completion(composer.config_name, request)
    except ValueError:
        raise InputError("Give -sc one of install=SHELL and uninstall=SHELL, for bash, zsh or fish.") from None
    return 0
