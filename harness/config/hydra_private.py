"""Only this module uses Hydra's private classes. tests/config/test_hydra_private.py fails when they change.

`@hydra.main` owns the command line, exits by itself, and cannot start from a saved run. Its public `compose` has no
sweeps. So this builds the object behind both, with a loader that can do more: take a run's settings as the base,
drop an experiment's options for a group that was swapped, read files as editors save them, and take secrets out.
"""

import codecs
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.config_source import ConfigSource
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict

from harness.config import pinning, secret_settings, yaml_files
from harness.config.groups import GROUPS
from harness.config.settings import CONF, DATA_ROOT, Settings
from harness.config.validate import replace_text
from harness.runtime import user_code
from harness.runtime.errors import InputError

BaseFor = Callable[[Mapping[str, Any]], Settings | None]  # from what was typed, to the settings that it applies to


def create(config_dir: str | None, base_for: BaseFor) -> Hydra:
    """Return a Hydra instance that looks in `config_dir` first, and then among the built-in config files."""
    search_path = create_config_search_path(str(CONF))
    if config_dir is not None:
        search_path.prepend("command-line", f"file://{config_dir}", SearchPathQuery(provider="main"))
    loader = _Loader(search_path)
    loader.repository = _Repository(search_path)
    loader.base_for = base_for
    return Hydra("harness", loader)


def context_of(hydra: Hydra, composed: DictConfig) -> HydraContext:
    """Return the context that a launcher plugin needs, which Hydra itself gives only to a sweeper."""
    return HydraContext(hydra.config_loader, Callbacks(composed))


class _Repository(ConfigRepository):
    """This repository checks the user's config files against the size limits, and keeps them for the record."""

    def load_config(self, config_path: str) -> Any:
        name = config_path.removesuffix(".yaml") + ".yaml"
        paths = (Path(source.path, name) for source in self.sources if source.scheme() == "file")
        path = next((path for path in paths if path.is_file()), None)
        if path is None or path.is_relative_to(CONF):
            return super().load_config(config_path)
        content = yaml_files.checked(path)
        user_code.CONFIGS[name] = secret_settings.out_of_file(content)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is in UTF-16, which Hydra cannot read. Save it as UTF-8.")
        loaded = super().load_config(config_path)
        if loaded:  # a byte order mark, or a leading ---, hides `# @package` from Hydra
            loaded.header = ConfigSource._get_header_dict(content.decode("utf-8-sig").lstrip().removeprefix("---"))
        return loaded


class _Loader(ConfigLoaderImpl):
    """This loader applies overrides to a saved run's settings, and gives a swapped group its own defaults."""

    base_for: BaseFor

    def load_configuration(self, config_name: Any, overrides: list[str], *args: Any, **kwargs: Any) -> Any:
        parsed = OverridesParser.create().parse_overrides(overrides)
        typed = {override.key_or_group: override for override in parsed}
        fixed = {key: override.value() for key, override in typed.items() if not override.is_sweep_override()}
        self._swapped = {group for group in GROUPS if group in typed}
        self._base = self.base_for(fixed)
        if "experiment" in typed and self._base:
            # A whole recipe was asked for: only where the run comes from and goes to is kept.
            self._base = {key: self._base[key] for key in ("fork", "fork_step", "init_from", "init_skip", "run")}
        if self._swapped:
            # Naming the option that is there already is no swap.
            others = [str(override.input_line) for key, override in typed.items() if key not in self._swapped]
            defaults = self.compute_defaults_list(config_name, others, RunMode.MULTIRUN)
            current = dict(defaults.overrides.known_choices)
            current.update({group: node.get("_kind_", "custom") for group, node in self._saved_groups().items()})
            self._swapped = {group for group in self._swapped if typed[group].value() != current.get(group)}
        composed = super().load_configuration(config_name, overrides, *args, **kwargs)
        pinning.pin_typed_defaults(composed, fixed)
        secret_settings.out_of_composed(composed)
        return composed

    def _saved_groups(self) -> dict[str, Any]:
        return {group: node for group, node in (self._base or {}).items() if group in GROUPS}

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
    """Return the settings of a group that are kept when its option is swapped for another."""
    if group != "data":
        return {}
    return {key: node[key] for key in ("batch_size", "root", "workers") if key in node}
