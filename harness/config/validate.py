"""This module resolves composed settings, checks them, and returns a typed `Config` or a clear error."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import schema, secret_settings, yaml_files
from harness.config.groups import GROUPS
from harness.config.schema import Config
from harness.config.settings import DATA_ROOT, Settings, flatten, kind_of, options_of, seconds_in, show, with_defaults
from harness.runtime import urls
from harness.runtime.errors import InputError

_TYPE_NAMES = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "object": "a mapping",
    "null": "null",
}
_LIMITS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "and below"}


def resolve(composed: DictConfig) -> Settings:
    """Return a composed config as plain settings, with its interpolations filled in.

    Two kinds are left as they are: `${data.root}`, so that the data can move, and references to secrets.
    """
    marker = "\0data.root\0"
    raw: Any = OmegaConf.to_container(composed)
    _limit_expansion(raw)
    try:
        with secret_settings.left_unread(raw):
            root = OmegaConf.select(composed, "data.root")
            copy: Any = OmegaConf.create(raw)
            copy.pop("hydra", None)
            OmegaConf.update(copy, "data.root", marker)
            settings = replace_text(OmegaConf.to_container(copy, resolve=True), marker, DATA_ROOT)
    except OmegaConfBaseException as problem:
        raise InputError(f"{problem.full_key}: {str(problem).splitlines()[0]}. Correct the value.") from None
    settings["data"]["root"] = root
    if root is None:
        del settings["data"]["root"]
    secret_settings.out_of_resolved(settings)
    return settings


def _limit_expansion(settings: Any) -> None:
    """Refuse interpolations that expand too far. Those that name another twice double at each level."""
    costs: dict[tuple[str, ...], int] = {}

    def cost(path: tuple[str, ...]) -> int:
        """Return how many values OmegaConf would visit to resolve the value at `path`."""
        if path not in costs:
            costs[path] = 1  # for now, so that a loop ends here; OmegaConf reports it
            node = settings
            for key in path:
                node = _children(node).get(key)
            named = [(*path, key) for key in _children(node)]
            if isinstance(node, str):
                for dots, name in re.findall(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", node):
                    start = path[: -len(dots)] if dots else ()  # leading dots make a name relative
                    named.append((*start, *re.findall(r"[\w-]+", name)))
            costs[path] = 1 + sum(map(cost, named))
        return costs[path]

    try:
        too_many = cost(()) > 2 * yaml_files.MAX_VALUES
    except RecursionError:
        too_many = True
    if too_many:
        raise InputError(
            f"The config's interpolations expand past the limit of {2 * yaml_files.MAX_VALUES:,}. Simplify them."
        )


def _children(node: Any) -> dict[str, Any]:
    """Return the items of a dict or a list, by key or index as text. A scalar has none."""
    if isinstance(node, dict):
        return {str(key): value for key, value in node.items()}
    if isinstance(node, list):
        return {str(index): value for index, value in enumerate(node)}
    return {}


def interpolated(composed: DictConfig) -> set[str]:
    """Return the keys whose values are interpolated, and so may differ the next time that the command runs."""
    raw: Any = OmegaConf.to_container(composed)
    return {key for key, value in flatten(raw).items() if "${" in str(value).replace(DATA_ROOT, "")}


def replace_text(value: Any, old: str, new: str) -> Any:
    """Return a copy of nested data with `old` replaced by `new` in every string value."""
    if isinstance(value, dict):
        return {key: replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def validate(settings: Settings) -> Config:
    """Check resolved settings and return them as a `Config`, or raise `InputError` for the first that is wrong."""
    settings = with_defaults(settings)
    for key, value in flatten(settings).items():
        if value == "???":
            raise InputError(f"{key} needs a value. Add {key}=... to the command.")
    config: Config = section(schema.Config, settings, "")
    for group, kinds in GROUPS.items():
        given = getattr(config, group)
        kind = str(kind_of(given))
        if kind not in kinds:
            raise InputError(f"There is no {group} of the kind {kind}. Choose from: {', '.join(kinds)}.")
        given.update(vars(section(kinds[kind], options_of(given), f"{group}.")))
    _check_together(config)
    return config


def section(kind: Any, given: dict[str, Any], prefix: str) -> Any:
    """Check a dict and return it as the schema's dataclass `kind`. A key that is left out has its default, or null."""
    from pydantic import ValidationError  # here, because `--help` must start quickly

    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    given = dict.fromkeys(required) | given
    try:
        return _adapter(kind).validate_python(given)
    except ValidationError as problem:
        raise InputError(_explain(kind, given, prefix, problem.errors()[0]["loc"])) from None


@functools.cache
def _adapter(kind: Any) -> Any:
    """Return pydantic's validator for a type. Building one is slow, so it is cached."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _explain(kind: Any, given: dict[str, Any], prefix: str, location: tuple[Any, ...]) -> str:
    """Return the message for a value that pydantic refused. It says all that the setting allows, not just one rule."""
    types = _types(kind)
    name = location[0]
    key = f"{prefix}{name}"
    value = given.get(name)
    if name not in types:
        return unknown_key(key, (prefix + known for known in types))
    if not dataclasses.is_dataclass(types[name]):
        wanted = _wanted(_adapter(types[name]).json_schema())
        listed = f" Write it as '{key}=[{show(value)}]'." if wanted.startswith("a list") else ""
        return f"{key} must be {wanted}, not {show(value)}.{'' if isinstance(value, list) else listed}"
    if isinstance(value, dict):
        return _explain(types[name], value, f"{key}.", location[1:])
    return f"{key} is a section, not a value. Set its keys: {', '.join(_types(types[name]))}."


def _wanted(rules: dict[str, Any]) -> str:
    """Put a JSON schema into words, such as "a whole number from 1"."""
    if "anyOf" in rules:
        return ", or ".join(map(_wanted, rules["anyOf"]))
    if "const" in rules:
        return show(rules["const"])
    if "enum" in rules:
        return f"one of {', '.join(map(show, rules['enum']))}"
    if "items" in rules:
        return f"a list in which each is {_wanted(rules['items'])}"
    limits = [f"{word} {rules[limit]}" for limit, word in _LIMITS.items() if limit in rules]
    return " ".join([_TYPE_NAMES[rules["type"]], *limits])


def unknown_key(key: str, known: Iterable[str]) -> str:
    """Return the message for a key that is no setting, with the nearest of the `known` keys."""
    if key == "experiment":
        return "The experiment's file must begin with the line: # @package _global_"
    group = key.partition(".")[0]
    if group in GROUPS and key.endswith(("._target_", "data.train")):
        return f"{key} is for your own code. Add {group}=custom, or in a file: - override /{group}: custom"
    known = [name for name in known if not name.endswith("_kind_")]
    near = difflib.get_close_matches(key, known, 1, 0.75)
    near = near or [name for name in known if name.endswith(f".{key}")]
    if near:
        return f"{key} is not a setting. Did you mean {near[0]}?"
    parent = key.rpartition(".")[0]
    siblings = [name for name in known if name.rpartition(".")[0] == parent]
    return f"{key} is not a setting." + (f" There are: {', '.join(siblings)}." if siblings else "")


def _check_together(config: Config) -> None:
    """Refuse settings that contradict each other, or that are wrong in a way that their types cannot express."""
    if (
        not config.name.strip(". ")
        or re.search(r"[/\\\0]", config.name)
        or len(config.name.encode(errors="replace")) > 200
    ):
        raise InputError(f"name={config.name} cannot name a folder. Keep it short, without slashes.")
    if config.resume in ("", None) or isinstance(config.resume, list | dict):
        raise InputError("resume must be false, true, auto or a run's folder.")
    for key, value in {"fork": config.fork, "init_from": config.init_from, "run.dir": config.run.dir}.items():
        if value == "":
            raise InputError(f"{key} is empty. Give a path, or leave it out.")
    for key, value in {"run.root": config.run.root, "run.dir": config.run.dir}.items():
        if urls.is_url(value):
            raise InputError(f"{key} is a URL, and a run is written to a folder. Give a path, and run.mirror the URL.")
    if config.run.mirror is not None:
        config.run.mirror = urls.of_store("run.mirror", config.run.mirror)
    check_trackers(config.log, "log.")
    if config.trainer.max_time is not None and seconds_in(config.trainer.max_time) is None:
        raise InputError(f"trainer.max_time must be seconds, or such as 1h30m, not {config.trainer.max_time}.")
    if config.fork and config.init_from:
        raise InputError("Choose one: fork= takes the whole state, init_from= the weights alone.")
    if config.init_skip and not config.init_from:
        raise InputError("init_skip names layers to leave out of init_from=PATH. Add that, or drop it.")
    if config.trainer.micro_batches > config.data["batch_size"]:
        raise InputError(
            f"A batch of {config.data['batch_size']} cannot be split into {config.trainer.micro_batches}. "
            "Lower trainer.micro_batches."
        )
    _check_folds(config.data["folds"], config.data["fold"])
    if config.fork_step is not None and not config.fork:
        raise InputError("fork_step says where to branch off from fork=RUN. Add that, or drop it.")
    if virtual := config.trainer.virtual_ranks:
        if config.strategy == "fsdp" or config.ipex:
            cause = "FSDP in its own" if config.strategy == "fsdp" else "IPEX rearranges them"
            raise InputError(f"trainer.virtual_ranks sums gradients in one fixed order, and {cause}. Drop one of them.")
        parts = virtual * config.trainer.micro_batches
        if parts > config.data["batch_size"]:
            raise InputError(
                f"A batch of {config.data['batch_size']} cannot be split into {parts}. "
                "Lower trainer.virtual_ranks or trainer.micro_batches."
            )
    if config.trainer.cuda_graph and (config.strategy != "single" or config.trainer.virtual_ranks):
        other = "trainer.virtual_ranks" if config.trainer.virtual_ranks else f"strategy={config.strategy}"
        raise InputError(f"trainer.cuda_graph is for one rank, and cannot be combined with {other}. Drop one of them.")
    if config.trainer.meta_init and kind_of(config.model) != "custom":
        raise InputError("trainer.meta_init is for model=custom. The built-in models are small, so drop it.")
    if config.ipex and (config.strategy == "fsdp" or config.precision == "fp16"):
        raise InputError("ipex=true works with neither strategy=fsdp nor precision=fp16. Drop one of them.")


def _check_folds(folds: int | None, fold: int | None) -> None:
    """Refuse `data.folds` without `data.fold` or the reverse, and a fold that does not exist."""
    if folds is None and fold is not None:
        raise InputError("data.fold chooses one of data.folds. Add that, such as data.folds=5.")
    if folds is not None and (fold is None or fold >= folds):
        raise InputError(
            f"data.folds={folds} needs a data.fold from 0 to {folds - 1}. "
            f"To train them all: -m 'data.fold=range({folds})'"
        )


def check_trackers(log: schema.LogConfig, prefix: str) -> None:
    """Refuse an MLflow URI or a W&B project that cannot work, or that holds credentials."""
    if log.mlflow is not None:
        urls.require_no_credentials(f"{prefix}mlflow", log.mlflow)
        if log.mlflow.startswith("file:") or not (urls.is_url(log.mlflow) or log.mlflow == "databricks"):
            raise InputError(
                f"{prefix}mlflow must be a server's URL, or such as sqlite:///mlflow.db, not {log.mlflow}."
            )
    if log.wandb is not None and not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", log.wandb):
        raise InputError(f"{prefix}wandb must be PROJECT or TEAM/PROJECT, without any of \\#?%: in it.")
