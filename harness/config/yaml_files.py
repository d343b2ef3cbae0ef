"""Settings in YAML files, read within limits and without Hydra."""

import contextlib
import functools
import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from harness.runtime import files
from harness.runtime.errors import InputError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 32

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


class OverLimit(InputError):
    """No damage makes a file so."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    # YAML 1.1 takes 1e-3 for text. Hydra, and everyone who types it, takes it for a number.
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def checked(path: Path) -> bytes:
    """The file's content, if it is YAML of a believable size once its aliases are expanded."""
    try:
        content = files.read_limited(path, MAX_BYTES)
        _measure(content)
    except (OSError, ValueError, yaml.YAMLError) as problem:
        reason = _TOO_DEEP if "maximum nesting depth" in str(problem) else problem  # libyaml looks ahead
        kind = OverLimit if "the limit of" in str(reason) else InputError
        raise kind(f"Cannot read {path}: {reason}\nCorrect the file, or restore a copy.") from None
    return content


def _measure(content: bytes) -> None:
    values, deepest = 0, 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and height of what each one stands for
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _Loader):
        size, height = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor], size = (values - start, deepest - len(opened)), 0
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"its alias *{event.anchor} contains itself")
            size, height = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            limit_nesting(event.value)
        values, deepest = values + size, max(deepest, len(opened) + height)
        if deepest > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")


def limit_nesting(text: str) -> None:
    """Hydra's parser takes seconds for a value that is nested a few hundred deep."""
    if len(text) > 2 * MAX_DEPTH and "${" in text:
        depths = itertools.accumulate(1 if mark == "${" else -1 for mark in re.findall(r"\$\{|\}", text))
        if max(depths) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)


def read(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(checked(path), _Loader)
    except (ValueError, yaml.YAMLError) as problem:
        raise InputError(f"Cannot read {path}: {problem}\nCorrect the file, or restore a copy.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. Correct the file, or restore a copy.")
    return settings


def read_one_of_many(path: Path) -> dict[str, Any]:
    """As `read`, but not to be changed. A sweep's runs share most sections, so each is parsed once."""
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        sections = re.split(rb"\n(?=\w+:)", files.read_limited(path, MAX_VALUES))
        return {key: value for section in sections for key, value in _section(section)}
    return read(path)


@functools.lru_cache(256)
def _section(content: bytes) -> list[tuple[str, Any]]:
    _measure(content)
    return list(dict.items(yaml.load(content + b"\n", _Loader)))


def dump(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def write(path: Path, settings: dict[str, Any]) -> None:
    content = dump(settings).encode()
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"written out, it is over the limit of {MAX_BYTES >> 20} MiB")
        _measure(content)
    except ValueError as problem:
        raise InputError(f"The config is too large: {problem}. Keep bulk data in its own file.") from None
    files.write_whole(path, content)
