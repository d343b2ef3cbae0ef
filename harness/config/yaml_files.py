"""This module reads and writes settings in YAML files, within limits on their size and without importing Hydra."""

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
    """A config file exceeds a limit. Damage does not do that, so a resume refuses the file outright."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """This safe loader also reads 1e-3 as a number."""


class _Dumper(yaml.SafeDumper):
    """This dumper writes repeated values out in full, without aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    # YAML 1.1 takes 1e-3 for text. Hydra, and everyone who types it, takes it for a number.
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def checked(path: Path) -> bytes:
    """Return a file's bytes, or raise `InputError` unless it is YAML within the limits, with its aliases expanded."""
    try:
        content = files.read_limited(path, MAX_BYTES)
        _measure(content)
    except (OSError, ValueError, yaml.YAMLError) as problem:
        reason = _TOO_DEEP if "maximum nesting depth" in str(problem) else problem  # libyaml looks ahead
        kind = OverLimit if "the limit of" in str(reason) else InputError
        raise kind(f"Cannot read {path}: {reason}\nCorrect the file, or restore a copy.") from None
    return content


def _measure(content: bytes) -> None:
    """Raise ValueError if YAML would expand to too many values or levels. It is parsed, but not built."""
    values = 0
    deepest = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and height of what each anchor stands for
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the count at its start
    for event in yaml.parse(content, _Loader):
        size, height = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor] = values - start, deepest - len(opened)
            size = 0
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"its alias *{event.anchor} contains itself")
            size, height = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            limit_nesting(event.value)
        values += size
        deepest = max(deepest, len(opened) + height)
        if deepest > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")


def limit_nesting(text: str) -> None:
    """Raise ValueError for deeply nested interpolations, which would take Hydra's parser seconds."""
    if len(text) > 2 * MAX_DEPTH and "${" in text:
        depths = itertools.accumulate(1 if mark == "${" else -1 for mark in re.findall(r"\$\{|\}", text))
        if max(depths) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)


def read(path: Path) -> dict[str, Any]:
    """Return the settings in a YAML file, or raise `InputError` if it cannot be read."""
    try:
        settings = yaml.load(checked(path), _Loader)
    except (ValueError, yaml.YAMLError) as problem:
        raise InputError(f"Cannot read {path}: {problem}\nCorrect the file, or restore a copy.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. Correct the file, or restore a copy.")
    return settings


def read_one_of_many(path: Path) -> dict[str, Any]:
    """Return what `read` does, but parse only once each section that several files share, as a sweep's runs do.

    The sections are shared between the results, so the caller must not change them.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        sections = re.split(rb"\n(?=\w+:)", files.read_limited(path, MAX_VALUES))
        return {key: value for section in sections for key, value in _section(section)}
    return read(path)


@functools.lru_cache(256)
def _section(content: bytes) -> list[tuple[str, Any]]:
    """Parse one top-level section, and return its key and value as a list of pairs."""
    _measure(content)
    return list(dict.items(yaml.load(content + b"\n", _Loader)))


def dump(settings: dict[str, Any]) -> str:
    """Return settings as YAML text, in their own order."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def write(path: Path, settings: dict[str, Any]) -> None:
    """Replace a YAML file atomically. Settings that `read` would refuse as too large are refused here."""
    content = dump(settings).encode()
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"written out, it is over the limit of {MAX_BYTES >> 20} MiB")
        _measure(content)
    except ValueError as problem:
        raise InputError(f"The config is too large: {problem}. Keep bulk data in its own file.") from None
    files.write_whole(path, content)
