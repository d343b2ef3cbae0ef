"""This module collects what is wrong with a table's columns, so that one error names them all with their cures."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from harness.runtime.errors import InputError


class Troubles:
    """This collector words each column's fault with the setting that cures it, and raises them together."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        """Take the present `data.*` settings. An override replaces a whole list, so a cure has to repeat them."""
        self._settings = settings or {}
        self._faults: list[str] = []
        self._cures: dict[str, Any] = {}

    def add(self, fault: str, **cure: Sequence[str] | str) -> None:
        """Note a fault. A keyword names the `data.*` setting that cures it, with its value or the items to add."""
        for key, value in cure.items():
            fault = f"{fault} {self.override(key, value)}"
            self._cures[key] = value if isinstance(value, str) else [*self._cures.get(key, ()), *value]
        self._faults.append(fault)

    def override(self, key: str, value: Sequence[str] | str) -> str:
        """Return the override, as it is typed in a shell, that sets a value or adds items to a list."""
        if isinstance(value, str):
            return f"data.{key}={value}"
        items = dict.fromkeys([*(self._settings.get(key) or ()), *value])
        return shlex.quote(f"data.{key}=[{','.join(map(_spelled, items))}]")

    def raise_any(self) -> None:
        """Raise one `InputError` for all the faults that were noted, if there are any."""
        lines = list(self._faults)
        if len(lines) > 1 and self._cures:
            lines.append(f"Together: {' '.join(self.override(key, value) for key, value in self._cures.items())}")
        if lines:
            raise InputError("\n".join(lines))


def _spelled(item: str) -> str:
    """Return a list's item as Hydra's grammar reads it back as the same text."""
    is_bare = re.fullmatch(r"[A-Za-z_]\w*", item, re.ASCII) and item.lower() not in (
        "null",
        "true",
        "false",
        "nan",
        "inf",
    )
    return item if is_bare else json.dumps(item, ensure_ascii=False)
