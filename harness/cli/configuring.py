"""The arguments of the commands that take overrides."""

import argparse
from collections.abc import Sequence

from harness.config import compose
from harness.config.compose import Composer
from harness.config.settings import Settings
from harness.launch import saved_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, in Hydra's grammar")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", help="a folder of your own config files")
    parser.add_argument("-cn", "--config-name", default="config", help="another top-level config file")


def composer(arguments: argparse.Namespace, base: Settings | None = None) -> Composer:
    return Composer(arguments.config_name, arguments.config_dir, (lambda typed: base) if base else saved_runs.base_for)


def typed_keys(overrides: Sequence[str]) -> set[str]:
    return {one.key_or_group for one in compose.parse(compose.quote_paths(overrides))}
