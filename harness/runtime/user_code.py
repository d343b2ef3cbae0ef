"""The user's own source and config files, as this process read them, and importing recorded ones in their place."""

import functools
import importlib.machinery
import importlib.util
import linecache
import os
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[1]


class Source(NamedTuple):
    path: str
    content: bytes


CONFIGS: dict[str, bytes] = {}  # that were composed, by their path in the config folder

_read: dict[str, tuple[Any, Source]] = {}  # by module: its spec, which a reload replaces, and its source
_mounted: dict[str, Source] = {}


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), str(PACKAGE)]
    folders += [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return tuple(folder + os.sep for folder in folders)


def is_users(path: str) -> bool:
    """Whether a file is of code that is not installed."""
    return not path.startswith(_installed()) and os.path.isfile(path)


def imported() -> dict[str, Source]:
    """The user's modules. Each file is read when it is first seen, so a later edit does not show."""
    found = {}
    for name, module in list(sys.modules.items()):
        fields = vars(module) if type(module) is types.ModuleType else {}
        # Under a second name, as multiprocessing gives the main module, it has the source of its first.
        known = _read.get(name) or _read.get(fields.get("__name__", ""))
        if known and known[0] is fields.get("__spec__") and known[1].path == fields.get("__file__"):
            found[name], _read[name] = known[1], known
        elif isinstance(path := fields.get("__file__"), str) and is_users(path):
            found[name] = Source(path, Path(path).read_bytes())
            _read[name] = fields.get("__spec__"), found[name]
    return found


def content_of(name: str, path: str) -> bytes | None:
    """What a module is, or would be if it were imported now."""
    if source := _read[name][1] if name in _read else _mounted.get(name):
        return source.content
    return Path(path).read_bytes() if os.path.isfile(path) else None


def mount(sources: Mapping[str, Source]) -> None:
    """From now on these modules have this source. They keep their paths, and so find the files beside them."""
    _mounted.update(sources)
    sys.meta_path.insert(0, _Recorded(sources))


def execute(source: Source, module: types.ModuleType) -> None:
    _read[module.__name__] = module.__spec__, source
    lines = importlib.util.decode_source(source.content).splitlines(keepends=True)
    linecache.cache[source.path] = len(source.content), None, lines, source.path  # for tracebacks
    exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(module))


class _Recorded:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if source := self._sources.get(name):
            inside = [os.path.dirname(source.path)] if Path(source.path).name == "__init__.py" else None
            loader: Any = self
            return importlib.util.spec_from_file_location(
                name, source.path, loader=loader, submodule_search_locations=inside
            )
        if any(one.startswith(f"{name}.") for one in self._sources):  # a folder without __init__.py, which may be gone
            found = importlib.machinery.PathFinder.find_spec(name, path)
            return found or importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        execute(self._sources[module.__name__], module)
