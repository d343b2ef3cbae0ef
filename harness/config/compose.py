"""This module has Hydra compose a config from a command's overrides, and turns its complaints into `InputError`."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import hydra_private, schema, secret_overrides, yaml_files
from harness.config.groups import GROUPS
from harness.config.settings import flatten, override
from harness.config.validate import resolve, unknown_key, validate
from harness.runtime import command_secrets, console
from harness.runtime.errors import InputError

_PATH_KEYS = (
    "resume",
    "fork",
    "init_from",
    "name",
    "run.dir",
    "run.root",
    "data.root",
    "data.path",
    "data.target",
    "run.mirror",
    "log.mlflow",
    "log.wandb",
)
_OPEN_KEYS = ("eval.metrics.", "optimizer.groups.", "data.sampler.", "data.collate_fn.", "data.val_collate_fn.")


def prepare_overrides(overrides: Sequence[str]) -> list[str]:
    """Return typed overrides as Hydra is to get them: with paths quoted, and secrets moved into the environment."""
    prepared = []
    for line in overrides:
        line.encode()  # fails, with the line in its message, if the locale could not decode it
        key, _, value = line.partition("=")
        depths = itertools.accumulate((mark in "[{(") - (mark in "]})") for mark in value)
        if max(depths, default=0) > yaml_files.MAX_DEPTH:
            raise InputError(f"{key} is nested deeper than the limit of {yaml_files.MAX_DEPTH} levels. Simplify it.")
        if key in _PATH_KEYS and _needs_quotes(key, value):
            line = override(key, value)
        if key.startswith(_OPEN_KEYS):
            # Any name may follow these keys. Hydra wants a + for that.
            line = f"++{line}"
        prepared.append(secret_overrides.out_of_override(line))
    return prepared


def _needs_quotes(key: str, value: str) -> bool:
    """Return whether Hydra might misread a path. Its grammar has no accents, and takes 2024_01_15 for a number."""
    if not value or value[0] in "'\"" or "${" in value:
        return False
    if os.path.exists(os.path.expanduser(value)) and value not in ("true", "false", "null"):
        return True
    try:
        parsed = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
    except OverrideParseException:
        return True
    return not parsed.is_sweep_override() and type(parsed.value()) in (int, float)


def parse(overrides: Sequence[str]) -> list[Override]:
    """Parse overrides in Hydra's grammar."""
    with friendly_errors():
        return OverridesParser.create().parse_overrides(list(overrides))


@contextlib.contextmanager
def friendly_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's exceptions into an `InputError` that gives a remedy."""
    try:
        yield
    except OverrideParseException as problem:
        (line,) = command_secrets.starred([problem.override])
        raise InputError(
            f"Cannot read the override {line}: {str(problem).splitlines()[0]}\n"
            "Write key=value, and put a value with special characters in quotes: \"key='a, b'\"."
        ) from None
    except MissingConfigException as problem:
        if not problem.options:
            raise InputError(str(problem).split("\n\nConfig search path")[0].strip()) from None
        group, _, option = str(problem.missing_cfg_file).rpartition("/")
        raise InputError(
            f"There is no {group}={option}. Choose from: {', '.join(problem.options)}, "
            "or add a folder of your own with --config-dir."
        ) from None
    except (HydraException, OmegaConfBaseException) as problem:
        cause = problem.__cause__
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"{problem}\n{cause or ''}".strip()) from None
    except RecursionError:
        raise InputError("The config is nested too deeply, or refers to itself. Simplify it.") from None


def _no_base(typed: object) -> None:
    return None


@dataclass(frozen=True)
class Composer:
    """A composer makes configs from the built-in files, those in `config_dir`, and overrides.

    `base_for` may return a saved run's settings, to which the overrides then apply instead of the defaults.
    """

    config_name: str = "config"
    config_dir: str | None = None
    base_for: hydra_private.BaseFor = _no_base

    @contextlib.contextmanager
    def hydra(self) -> Iterator[Any]:
        """Yield a Hydra instance, which is the global one for the duration of the block."""
        version.setbase("1.3")
        if self.config_dir is not None and not os.path.isdir(self.config_dir):
            raise InputError(f"There is no folder {self.config_dir}. Correct --config-dir.")
        hydra = hydra_private.create(self.config_dir and os.path.abspath(self.config_dir), self.base_for)
        GlobalHydra.instance().initialize(hydra)
        try:
            with friendly_errors():
                yield hydra
        finally:
            GlobalHydra.instance().clear()

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Return the config for prepared overrides, neither resolved nor validated yet."""
        try:
            with self.hydra() as hydra:
                composed = hydra.compose_config(self.config_name, list(overrides), mode)
        except InputError as problem:
            unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(problem))
            if not unknown:
                raise
            raise InputError(self._explain_unknown(unknown[1], overrides)) from None
        if composed.hydra.job.chdir or composed.hydra.run.dir != ".":
            raise InputError("A run has its own folder: use run.dir, not hydra.run.dir or hydra.job.chdir.")
        HydraConfig.instance().set_config(composed)
        return composed

    def _explain_unknown(self, key: str, overrides: Sequence[str]) -> str:
        """Return the message for an override whose key does not exist, with the nearest key that does."""
        others = [line for line in overrides if line.partition("=")[0] != key]
        composed: Any = OmegaConf.to_container(self.compose(others, RunMode.MULTIRUN))
        known = flatten({name: value for name, value in composed.items() if name != "hydra"})
        message = unknown_key(key, [*known, "experiment", *GROUPS])
        if f"{key.rpartition('.')[0]}._target_" in known:
            return f"{message}\nTo pass it to your own code as a new argument, write +{key}=..."
        return f"{message}\nTo see all settings: {console.command('train', '--cfg', 'job')}"

    def config(self, overrides: Sequence[str]) -> schema.Config:
        """Return the resolved and validated config for overrides as they were typed."""
        return validate(resolve(self.compose(prepare_overrides(overrides))))
