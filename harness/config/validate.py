"""From composed settings to a checked, typed `Config`."""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import schema
from harness.config.schema import Config
from harness.config.settings import DATA_ROOT, Settings, flatten, kind_of, options_of, show, with_defaults
from harness.runtime.errors import InputError

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def resolve(composed: DictConfig) -> Settings:
    """Plain settings with interpolations filled in, except `${data.root}`, so that data can move."""
    marker = "\0data.root\0"
    try:
        root = OmegaConf.select(composed, "data.root")
        copy: Any = OmegaConf.create(OmegaConf.to_container(composed))
        copy.pop("hydra", None)
        OmegaConf.update(copy, "data.root", marker)
        settings = replace_text(OmegaConf.to_container(copy, resolve=True), marker, DATA_ROOT)
    except OmegaConfBaseException as problem:
        raise InputError(f"{problem.full_key}: {str(problem).splitlines()[0]}. Correct the value.") from None
    settings["data"]["root"] = root
    if root is None:
        del settings["data"]["root"]
    return settings


def replace_text(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def validate(settings: Settings) -> Config:
    settings = with_defaults(settings)
    for key, value in flatten(settings).items():
        if value == "???":
            raise InputError(f"{key} needs a value. Add {key}=... to the command.")
    config: Config = section(schema.Config, settings, "")
    for group, kinds in schema.GROUPS.items():
        given = getattr(config, group)
        if (kind := str(kind_of(given))) not in kinds:
            raise InputError(f"There is no {group} of the kind {kind}. Choose from: {', '.join(kinds)}.")
        options = options_of(given)
        if issubclass(kinds[kind], schema.Imported):
            options = {one.name: options[one.name] for one in dataclasses.fields(kinds[kind])}
        given.update(vars(section(kinds[kind], options, f"{group}.")))
    _check_together(config)
    return config


def section(kind: Any, given: Any, prefix: str) -> Any:
    """One of the schema's dataclasses, filled from a dict."""
    fields = {one.name: one for one in dataclasses.fields(kind)}
    if not isinstance(given, dict):
        raise InputError(f"{prefix[:-1]} is a section, not a value. Set its keys: {', '.join(fields)}.")
    for key in given.keys() - fields.keys():
        raise InputError(unknown_key(f"{prefix}{key}", (prefix + name for name in fields)))
    return kind(
        **{
            name: _value(prefix + name, given.get(name), one)
            if one.metadata
            else section(one.type, given[name], f"{prefix}{name}.")
            for name, one in fields.items()
        }
    )


def unknown_key(key: str, known: Iterable[str]) -> str:
    if key == "experiment":
        return "The experiment's file must begin with the line: # @package _global_"
    if (group := key.partition(".")[0]) in schema.GROUPS and key.endswith(("._target_", "data.train")):
        return f"{key} is for your own code. Add {group}=custom, or in a file: - override /{group}: custom"
    known = [name for name in known if not name.endswith("_kind_")]
    near = difflib.get_close_matches(key, known, 1, 0.75)
    near = near or [name for name in known if name.endswith(f".{key}")]
    if near:
        return f"{key} is not a setting. Did you mean {near[0]}?"
    parent = key.rpartition(".")[0]
    siblings = [name for name in known if name.rpartition(".")[0] == parent]
    return f"{key} is not a setting." + (f" There are: {', '.join(siblings)}." if siblings else "")


def _value(key: str, value: Any, field: dataclasses.Field) -> Any:
    kind: Any = field.type
    optional = type(None) in typing.get_args(kind)
    if kind is Any or (optional and value is None):
        return value
    kind = typing.get_args(kind)[0] if optional else kind
    if typing.get_origin(kind) is not list:
        return _scalar(key, value, typing.get_origin(kind) or kind, field.metadata, optional)
    if not isinstance(value, list):
        raise InputError(f"{key} must be a list, not {show(value)}. Write it as '{key}=[{show(value)}]'.")
    return [_scalar(f"Each of {key}", item, typing.get_args(kind)[0], field.metadata, False) for item in value]


def _scalar(key: str, value: Any, kind: type, rules: Any, optional: bool) -> Any:
    given: Any = value
    if kind in (int, float) and isinstance(value, str) and re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", value):
        value = int(value) if value.isdecimal() else float(value)  # as ${oc.env:...} gives numbers
    if kind is bool and value in ("true", "false"):
        value = value == "true"
    if isinstance(value, int | float) and not isinstance(value, bool):
        exact = abs(value) < 2**63
        if kind is str or (exact and (kind is float or (kind is int and value == int(value)))):
            value = kind(value)
    wanted = _WORDS[kind]
    fits = type(value) is kind and (kind is not float or math.isfinite(typing.cast(float, value)))
    if rules["among"]:
        wanted, fits = f"one of {', '.join(rules['among'])}", value in rules["among"]
    if (least := rules["least"]) is not None:
        wanted, fits = f"{wanted} from {least}", fits and value >= least
    if (above := rules["above"]) is not None:
        wanted, fits = f"{wanted} above {above}", fits and value > above
    if (below := rules["below"]) is not None:
        wanted, fits = f"{wanted} and below {below}", fits and value < below
    if not fits:
        raise InputError(f"{key} must be {wanted}{', or null' if optional else ''}, not {show(given)}.")
    return value


def _check_together(config: Config) -> None:
    if not config.name.strip(". ") or re.search(r"[/\\\0]", config.name) or len(config.name.encode()) > 200:
        raise InputError(f"name={config.name} cannot name a folder. Keep it short, without slashes.")
    if config.resume in ("", None) or isinstance(config.resume, list | dict):
        raise InputError("resume must be false, true, auto or a run's folder.")
    for key, value in {"fork": config.fork, "init_from": config.init_from, "run.dir": config.run.dir}.items():
        if value == "":
            raise InputError(f"{key} is empty. Give a path, or leave it out.")
    if config.fork and config.init_from:
        raise InputError("Choose one: fork= takes the whole state, init_from= the weights alone.")
    if config.init_skip and not config.init_from:
        raise InputError("init_skip names layers to leave out of init_from=PATH. Add that, or drop it.")
    if config.trainer.micro_batches > config.data["batch_size"]:
        raise InputError(
            f"A batch of {config.data['batch_size']} cannot be split into {config.trainer.micro_batches}. "
            "Lower trainer.micro_batches."
        )
    if config.ipex and (config.strategy == "fsdp" or config.precision == "fp16"):
        raise InputError("ipex=true works with neither strategy=fsdp nor precision=fp16. Drop one of them.")
