"""The arguments of the commands that take overrides."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path

from harness.config import compose, yaml_files
from harness.config.compose import Composer
from harness.config.groups import GROUPS
from harness.config.settings import Settings, with_defaults
from harness.launch import saved_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, in Hydra's grammar")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", help="a folder of your own config files")
    parser.add_argument("-cn", "--config-name", default="config", help="another top-level config file, such as a run's")


def composer(arguments: argparse.Namespace, base: Settings | None = None) -> Composer:
    if saved := _saved_config(arguments):
        return Composer(base_for=lambda typed: base or saved_runs.base_for(typed) or copy.deepcopy(saved))
    return Composer(arguments.config_name, arguments.config_dir, (lambda typed: base) if base else saved_runs.base_for)


def _saved_config(arguments: argparse.Namespace) -> Settings | None:
    """A run's config.yaml, if that is what is named. It is whole, so nothing is composed into it."""
    path = Path(arguments.config_dir or "", arguments.config_name.removesuffix(".yaml") + ".yaml").expanduser()
    if (arguments.config_dir, arguments.config_name) == (None, "config") or not path.is_file():
        return None
    settings = yaml_files.read(path)
    if "defaults" in settings or not settings.keys() >= {"run", "trainer", *GROUPS}:
        return None
    settings["run"] = {"data_version": 1, **settings["run"], "dir": None, "sweep": None, "mirror": None}
    return with_defaults(settings)


def typed_keys(overrides: Sequence[str]) -> set[str]:
    return {one.key_or_group for one in compose.parse(compose.quote_paths(overrides))}
