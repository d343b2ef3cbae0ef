"""These functions work on settings as plain dicts: they fill in defaults, compare them, and spell them as overrides."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import schema, yaml_files
from harness.config.groups import GROUPS
from harness.runtime import secrets, shapes, urls

Settings = dict[str, Any]

DATA_ROOT = "${data.root}"
ABSENT = "(not set)"

_BEST_AT = {  # the words in a metric's name that tell where it is best
    "min": r"(log|val|ce)?loss(es)?|err(ors?)?|(cross)?entropy|perplexity|distances?|r?mse|mae|mape|nll|ppl|[wc]er|fid"
    r"|bp[cbd]|l[12]|b?ce|kl",
    "max": r"acc(uracy)?\d*|precision|recall|rewards?|top ?\d+|f1|auc|auroc|m?iou|dice|bleu|psnr|ssim|r2",
}
_LENGTHS = dict.fromkeys(("epochs", "max_steps"), shapes.or_null(shapes.number))
_SCRIPT_OUTLINE: dict[str, shapes.Shape] = {
    **dict.fromkeys(("checkpoint", "eval", "log", "run"), shapes.mapping),
    "name": lambda value: shapes.text(value) or shapes.number(value),
    "seed": shapes.number,
    "recipe": shapes.or_null(shapes.mapping),
}
_TRAINER_OUTLINE: dict[str, shapes.Shape] = {
    **_SCRIPT_OUTLINE,
    **dict.fromkeys(GROUPS, shapes.record({}, {"_kind_": shapes.text})),
    "trainer": shapes.record({}, _LENGTHS),
    "recovery": shapes.mapping,
    "run": shapes.record({}, {"sweep": shapes.or_null(shapes.mapping), "mirror": shapes.or_null(shapes.text)}),
}
_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a clone


@dataclass(frozen=True)
class Difference:
    """A difference is one dotted key with its old and new value. Either may be `ABSENT`."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key} {show(self.old)} -> {show(self.new)}"


def kind_of(group: Mapping[str, Any]) -> str:
    """Return which option a group holds, such as `adam`. One that names the user's code is `custom`."""
    return group.get("_kind_", "custom")


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's settings without the key that names its option."""
    return {key: value for key, value in group.items() if key != "_kind_"}


def settings_of(config: schema.Config) -> Settings:
    """Return a config as config.yaml keeps it: without credentials, or what applies only to this one command."""
    settings = dataclasses.asdict(config)
    settings.update(resume=False, code="current")
    settings["trainer"].update(stop_at=None, max_time=None, profile=False)
    settings["run"]["dir"] = None
    url = settings["data"].get("url")
    if isinstance(url, str):
        settings["data"]["url"] = secrets.masked(urls.without_credentials(url), "data.url")
    return settings


def is_own_loop(settings: Settings) -> bool:
    """Return whether saved settings are those of a script's own loop, and not the trainer's."""
    return "recipe" in settings


def fault_in_shape(settings: Settings) -> str | None:
    """Say what is wrong with the outline of saved settings, or return None. `validate` checks each value, slowly."""
    if not all(isinstance(key, str) for key in settings):
        return "a key is not text"
    wrong = shapes.wrong_keys(settings, _SCRIPT_OUTLINE if is_own_loop(settings) else _TRAINER_OUTLINE)
    return f"{wrong[0]} holds a value of the wrong type" if wrong else None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys. Lists and empty dicts stay whole."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@functools.cache
def _classes() -> dict[str, str]:
    """Return the class of each dotted key that the schema lists."""
    sections: list[tuple[str, Any]] = [("", schema.Config)]
    sections += [(f"{field.name}.", field.type) for field in dataclasses.fields(schema.Config)]
    sections += [(f"{group}.", kind) for group, kinds in GROUPS.items() for kind in kinds.values()]
    return {
        prefix + field.name: field.metadata["class"]
        for prefix, section in sections
        if dataclasses.is_dataclass(section)
        for field in dataclasses.fields(section)
    }


def is_built_in(key: str) -> bool:
    """Return whether the schema lists a dotted key. Any other is an argument of the user's code, or a mistake."""
    return key in _classes()


@functools.lru_cache(4096)
def class_of(key: str) -> str:
    """Return a key's class, such as `RECIPE`. A key that is not listed goes to the user's code, so it is recipe."""
    return _classes().get(".".join(key.split(".")[:2]), schema.RECIPE)


def _defaults(name: str) -> Settings:
    """Return a fresh copy of the settings in one of the built-in config files."""
    return json.loads(_defaults_as_json(name))  # a copy, five times as fast as deepcopy's


@functools.cache
def _defaults_as_json(name: str) -> str:
    return json.dumps(
        {key: value for key, value in yaml_files.read(CONF / name).items() if key not in ("defaults", "hydra")}
    )


def with_defaults(settings: Settings) -> Settings:
    """Fill in the keys that a user's file, or a run from an earlier release, leaves out."""
    if is_own_loop(settings):
        return settings
    defaults = _defaults("config.yaml")
    filled = {**defaults, **settings}
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(filled[key], dict):
            filled[key] = {**default, **filled[key]}
    for group, kinds in GROUPS.items():
        given = filled.get(group)
        if isinstance(given, dict) and str(kind_of(given)) in kinds:
            filled[group] = {**_defaults(f"{group}/{kind_of(given)}.yaml"), **given}
    return filled


def differences(old: Settings, new: Settings, *classes: str) -> list[Difference]:
    """Return the differences in settings of these classes, or of any if none is given. A swapped group is one."""
    old, new = dict(with_defaults(old)), dict(with_defaults(new))
    for group in GROUPS:
        before, after = old.get(group), new.get(group)
        if isinstance(before, dict) and isinstance(after, dict) and kind_of(before) != kind_of(after):
            old[group], new[group] = kind_of(before), kind_of(after)
    return [
        difference
        for difference in compare_flat(flatten(old), flatten(new))
        if not classes or class_of(difference.key) in classes
    ]


def compare_flat(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    """Return the differences between two flat dicts. A rotated secret is none, and no difference shows a secret."""
    changed = []
    for key in {**old, **new}:
        before = old.get(key, ABSENT)
        after = new.get(key, ABSENT)
        if before == after or repr(before) == repr(after):  # NaN is not equal to itself
            continue
        if key in old:
            before = secrets.masked(before, key)
        if key in new:
            after = secrets.masked(after, key)
        if key not in old or key not in new or not secrets.differ_only_in_secrets(before, after):
            changed.append(Difference(key, before, after))
    return changed


def show(value: Any) -> str:
    """Return a value as it would be typed in an override."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def override(key: str, value: Any) -> str:
    """Return `key=value`, with quotes if Hydra's grammar would otherwise read another value."""
    text = show(value)
    if isinstance(value, str) and (
        not re.fullmatch(r"[A-Za-z_./][A-Za-z0-9_./:+-]*", text)
        or re.fullmatch(r"true|false|null|inf|nan|\.\d.*", text.lower())
    ):
        text = "'" + text.replace("'", "\\'") + "'"
    return f"{key}={text}"


def seconds_in(duration: float | str) -> float | None:
    """Return the seconds in a number or a text such as 1h30m, or None if it is zero or cannot be read."""
    match = re.fullmatch(
        r"(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m)?(?:(^[\d.]+$|[\d.]+(?=s))s?)?", str(duration).replace(" ", "")
    )
    try:
        parts = zip(match.groups("0") if match else (), (86400, 3600, 60, 1), strict=False)
        return sum(float(count) * unit for count, unit in parts) or None
    except ValueError:
        return None


def known_mode(monitor: str) -> str | None:
    """Return "min" or "max" if a metric's name tells where it is best, and otherwise None."""
    word_boundary = r"[^A-Za-z0-9]|(?<=[A-Za-z0-9])(?=[A-Z][a-z]{2})|(?<=[a-z]{2})(?=[A-Z])"  # snake_case or CamelCase
    words = re.sub(word_boundary, " ", monitor.rpartition("/")[2]).lower()
    return next((mode for mode, names in _BEST_AT.items() if re.search(rf"\b({names})\b", words)), None)


def wants_highest(monitor: str, mode: str | None) -> bool:
    """Return whether a higher value of a metric is better. Without a mode or a telling name, it is."""
    return (mode or known_mode(monitor)) != "min"
