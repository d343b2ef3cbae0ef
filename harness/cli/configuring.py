"""This module turns the arguments of a command that takes overrides into a composer of configs."""

import argparse
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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
    """Return the composer that the command's overrides go to.

    They apply to the first of these that exists: `base`, the run that `resume=` or `fork=` names, a run's config.yaml
    that `--config-name` names, and the config files.
    """
    saved = _saved_config(arguments)

    def base_for(typed: Mapping[str, Any]) -> Settings | None:
        return base or saved_runs.base_for(typed) or copy.deepcopy(saved)

    if saved:
        return Composer(base_for=base_for)
    return Composer(arguments.config_name, arguments.config_dir, base_for)


def _saved_config(arguments: argparse.Namespace) -> Settings | None:
    """Return the settings in a run's config.yaml, if the arguments name one. Nothing is composed into such a file."""
    path = Path(arguments.config_dir or "", arguments.config_name.removesuffix(".yaml") + ".yaml").expanduser()
    is_named = arguments.config_dir is not None or arguments.config_name != "config"
    if not is_named or not path.is_file():
        return None
    settings = yaml_files.read(path)
    if "defaults" in settings or not settings.keys() >= {"run", "trainer", *GROUPS}:
        return None
    # The new run gets a place of its own. A file without a data_version was written when there was only the first.
    settings["run"] = {"data_version": 1, **settings["run"], "dir": None, "sweep": None, "mirror": None}
    return with_defaults(settings)


def typed_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys and groups that the overrides set."""
    return {parsed.key_or_group for parsed in compose.parse(compose.prepare_overrides(overrides))}
