"""Hydra's composition, with two additions: groups that swap cleanly, and a saved run as the base."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from harness.config import schema, yaml_files
from harness.config.settings import CONF, DATA_ROOT, Settings, flatten, is_own_loop, override, with_defaults
from harness.config.validate import replace_text, resolve, unknown_key, validate
from harness.run.folder import RunFolder, open_run, run_around
from harness.runtime import console
from harness.runtime.errors import InputError

_PATH_KEYS = ("resume", "fork", "init_from", "name", "run.dir", "run.root", "data.root")


def quote_paths(overrides: Sequence[str]) -> list[str]:
    """Let paths be typed as they are, although Hydra's grammar has no accents or brackets."""
    quoted = []
    for line in overrides:
        key, _, value = line.partition("=")
        if key in _PATH_KEYS and value and value[0] not in "'\"" and "${" not in value:
            is_path = os.path.exists(os.path.expanduser(value)) and value not in ("true", "false", "null")
            try:
                OverridesParser.create().parse_overrides([line])
            except OverrideParseException:
                is_path = True
            line = override(key, value) if is_path else line
        quoted.append(line)
    return quoted


def parse(overrides: Sequence[str]) -> list[Override]:
    with friendly_errors():
        return OverridesParser.create().parse_overrides(list(overrides))


class _Repository(ConfigRepository):
    def load_config(self, config_path: str) -> Any:
        name = config_path.removesuffix(".yaml") + ".yaml"
        paths = (Path(source.path, name) for source in self.sources if source.scheme() == "file")
        path = next((path for path in paths if path.is_file()), None)
        if path is None or path.is_relative_to(CONF):
            return super().load_config(config_path)
        content = yaml_files.checked(path)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is in UTF-16, which Hydra cannot read. Save it as UTF-8.")
        loaded = super().load_config(config_path)
        if loaded:  # a byte order mark, or a leading ---, hides `# @package` from Hydra
            loaded.header = ConfigSource._get_header_dict(content.decode("utf-8-sig").lstrip().removeprefix("---"))
        return loaded


class _Loader(ConfigLoaderImpl):
    base: Settings | None = None  # the saved settings that overrides apply to, if any

    def load_configuration(self, config_name: Any, overrides: list[str], *args: Any, **kwargs: Any) -> Any:
        chosen = {one.key_or_group: one for one in parse(overrides)}
        self._swapped = {group for group in schema.GROUPS if group in chosen}
        self._base = self.base or _saved_base(chosen)
        if "experiment" in chosen and self._base:
            # A whole recipe was asked for: only where the run comes from and goes to is kept.
            self._base = {key: self._base[key] for key in ("fork", "init_from", "init_skip", "run")}
        if self._swapped:
            # Naming the option that is there already is no swap.
            others = [str(one.input_line) for key, one in chosen.items() if key not in self._swapped]
            defaults = self.compute_defaults_list(config_name, others, RunMode.MULTIRUN)
            there = dict(defaults.overrides.known_choices)
            there.update({g: node.get("_kind_", "custom") for g, node in self._saved_groups().items()})
            self._swapped = {g for g in self._swapped if chosen[g].value() != there.get(g)}
        return super().load_configuration(config_name, overrides, *args, **kwargs)

    def _saved_groups(self) -> dict[str, Any]:
        return {group: node for group, node in (self._base or {}).items() if group in schema.GROUPS}

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        loaded = super()._load_single_config(default, repo)
        if default.config_path.startswith("experiment/") and default.package == "":
            # The experiment's momentum means nothing to the optimizer that replaced its own.
            with open_dict(loaded.config):
                for group in self._swapped & set(loaded.config):
                    loaded.config[group] = _portable(group, loaded.config[group])
        return loaded

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        with open_dict(composed):
            for key, value in (self._base or {}).items():
                if key in self._swapped:
                    composed[key].update(_portable(key, value))
                else:  # what looks like an interpolation in saved text is only text
                    composed[key] = replace_text(replace_text(value, "${", "\\${"), "\\" + DATA_ROOT, DATA_ROOT)
        return composed


def _portable(group: str, node: Any) -> dict[str, Any]:
    """The keys of a group that hold for any of its options."""
    return {key: node[key] for key in ("batch_size", "root", "workers") if group == "data" and key in node}


def named_run(resume: Any) -> str | None:
    """The folder in `resume=RUN`."""
    return None if str(resume).lower() in ("true", "false", "auto", "none", "") else str(resume)


def trainer_settings(folder: RunFolder) -> Settings:
    """A run's saved settings, as the base of a new command."""
    settings = with_defaults(folder.settings())
    if is_own_loop(settings):
        raise InputError(f"{folder} was made by a script's own loop, and only that script can run it.")
    validate(settings)
    if not under_torchrun():
        settings["strategy"] = "single"
    return settings


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _saved_base(chosen: dict[str, Override]) -> Settings | None:
    values = {key: one.value() for key, one in chosen.items() if not one.is_sweep_override()}
    if path := named_run(values.get("resume")):
        settings = trainer_settings(open_run(path))
        settings["run"]["dir"] = None
        return settings
    parent = run_around(Path(str(values["fork"])).expanduser()) if values.get("fork") else None
    if parent and not is_own_loop(parent.settings()):
        settings = trainer_settings(parent)
        settings.update(init_from=None, init_skip=[])
        settings["run"].update(dir=None, sweep=None)
        return settings
    return None


@contextlib.contextmanager
def friendly_errors() -> Iterator[None]:
    """Hydra's complaints about the command line, as wrong input."""
    try:
        yield
    except OverrideParseException as problem:
        raise InputError(
            f"Cannot read the override {problem.override}: {str(problem).splitlines()[0]}\n"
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


@dataclass(frozen=True)
class Composer:
    config_name: str = "config"
    config_dir: str | None = None
    base: Settings | None = None

    @contextlib.contextmanager
    def hydra(self) -> Iterator[Hydra]:
        version.setbase("1.3")
        search_path = create_config_search_path(str(CONF))
        if self.config_dir is not None:
            if not os.path.isdir(self.config_dir):
                raise InputError(f"There is no folder {self.config_dir}. Correct --config-dir.")
            folder = f"file://{os.path.abspath(self.config_dir)}"
            search_path.prepend("command-line", folder, SearchPathQuery(provider="main"))
        loader = _Loader(search_path)
        loader.repository, loader.base = _Repository(search_path), self.base
        hydra = Hydra("harness", loader)
        GlobalHydra.instance().initialize(hydra)
        try:
            with friendly_errors():
                yield hydra
        finally:
            GlobalHydra.instance().clear()

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        try:
            with self.hydra() as hydra:
                composed = hydra.compose_config(self.config_name, list(overrides), mode)
        except InputError as problem:
            if not (found := re.match(r"Could not override '(.+?)'\.\nTo append", str(problem))):
                raise
            raise InputError(self._explain_unknown(found[1], overrides)) from None
        if composed.hydra.job.chdir or composed.hydra.run.dir != ".":
            raise InputError("A run has its own folder: use run.dir, not hydra.run.dir or hydra.job.chdir.")
        HydraConfig.instance().set_config(composed)
        return composed

    def _explain_unknown(self, key: str, overrides: Sequence[str]) -> str:
        others = [line for line in overrides if line.partition("=")[0] != key]
        composed: Any = OmegaConf.to_container(self.compose(others, RunMode.MULTIRUN))
        known = flatten({name: value for name, value in composed.items() if name != "hydra"})
        message = unknown_key(key, [*known, "experiment", *schema.GROUPS])
        if f"{key.rpartition('.')[0]}._target_" in known:
            return f"{message}\nTo pass it to your own code as a new argument, write +{key}=..."
        return f"{message}\nTo see all settings: {console.command('train', '--cfg', 'job')}"

    def config(self, overrides: Sequence[str]) -> schema.Config:
        return validate(resolve(self.compose(quote_paths(overrides))))
