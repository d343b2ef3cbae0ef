"""Search for the best settings, and prune the trials that fall behind. The same command continues the search.

harness search name=tune 'optimizer.lr=tag(log,interval(1e-4,1e-1))' 'data.batch_size=choice(32,64)'

search.trials=27   how many trials in all; raise it to extend a search
search.keep=1/3    the part of them that goes on at each rung; 1 prunes nothing
search.jobs=1      how many train at once, which changes no result
"""

import argparse
import sys
from typing import TYPE_CHECKING

from harness.cli import configuring, heavy_imports, printing
from harness.config import compose
from harness.config.settings import override
from harness.evidence import search_tables
from harness.runtime import console, signals

if TYPE_CHECKING:
    from harness.launch.search.driver import Outcome
    from harness.launch.search.request import Request

_NOT_FOR_THE_WINNER = ("name=", "resume=", "run.mirror=", "trainer.threads=")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    configuring.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    signals.stop_at_once()
    overrides = compose.prepare_overrides(arguments.overrides)
    with heavy_imports():
        from harness.launch import process
        from harness.launch.search import driver, request

        process.preload()
    search = request.read(configuring.composer(arguments), overrides)
    flags = _config_flags(arguments)
    outcome = driver.run(search, console.command("search", *flags, *arguments.overrides))
    _show(outcome, search, flags)
    return outcome.status


def _config_flags(arguments: argparse.Namespace) -> list[str]:
    """Return the flags that tell another command where this one's config files are."""
    flags = ["--config-dir", arguments.config_dir] if arguments.config_dir is not None else []
    if arguments.config_name != "config":
        flags += ["--config-name", arguments.config_name]
    return flags


def _show(outcome: "Outcome", search: "Request", flags: list[str]) -> None:
    """Print the table of trials, the steps saved, and the command to run next."""
    standings = outcome.standings
    plan = standings.plan
    console.say("")
    printing.table(search_tables.trials(standings))
    console.say("\n".join(["", *search_tables.summary(standings)]))
    if winner := standings.winner:
        fixed = [line for line in search.fixed if not line.lstrip("+").startswith(_NOT_FOR_THE_WINNER)]
        own = [f"trainer.threads={plan.threads}", override("name", f"{outcome.folder.path.name}-winner")]
        if search.composed.hydra.mode and search.composed.hydra.mode.name == "MULTIRUN":
            flags = [*flags, "--run"]  # the config file asks for a sweep
        console.say(f"To train it again: {console.command('train', *flags, *fixed, *winner.trial.overrides, *own)}")
    sys.stdout.flush()
    for name, cause in plan.failures.items():
        console.error(f"{name} failed, and was ranked last: {cause}")
    if outcome.status > 128:
        console.say(f"The search is stopped. To continue: {plan.command}")
    elif plan.failures:
        console.say("The same command tries the failed trials again, which may change the winner.")
    elif not standings.winner:
        console.error("No trial got to its end: those that were promoted diverged. Search a narrower space.")
