"""This module remembers the user's source and config files as they were read, and can import recorded ones instead."""

import functools
import importlib.machinery
import importlib.util
import linecache
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[1]
# A cluster's modules, Nix and layered environments put other environments' packages on the path.
_PACKAGE_FOLDER = re.compile(r"[/\\](site|dist)-packages[/\\]")


class Source(NamedTuple):
    """A source is a module's file: where it was, and what it held."""

    path: str
    content: bytes


CONFIGS: dict[str, bytes] = {}  # the user's config files that Hydra read, by path in their folder, without secrets

_read: dict[str, tuple[Any, Source]] = {}  # by module: its spec, which a reload replaces, and its source
_mounted: dict[str, Source] = {}


@functools.cache
def _installed() -> tuple[str, ...]:
    """Return the folders whose code is not the user's: Python's own, installed packages, and the harness."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), str(PACKAGE)]
    folders += [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return tuple(folder + os.sep for folder in folders)


def is_users(path: str) -> bool:
    """Return whether a path is a file of the user's own code, as opposed to installed code."""
    return not (path.startswith(_installed()) or _PACKAGE_FOLDER.search(path)) and os.path.isfile(path)


def imported() -> dict[str, Source]:
    """Return the source of each imported module of the user's. A file is read once, so a later edit does not show."""
    sources = {}
    for name, module in list(sys.modules.items()):
        attributes = vars(module) if type(module) is types.ModuleType else {}
        spec = attributes.get("__spec__")
        path = attributes.get("__file__")
        # multiprocessing lists the main module under a second name, which must get the source of the first.
        known = _read.get(name) or _read.get(attributes.get("__name__", ""))
        if known and known[0] is spec and known[1].path == path:
            _read[name] = known
        elif isinstance(path, str) and is_users(path):
            _read[name] = spec, Source(path, Path(path).read_bytes())
        else:
            continue
        sources[name] = _read[name][1]
    return sources


def content_of(name: str, path: str) -> bytes | None:
    """Return the source that a module was imported from, or that it would be imported from now."""
    source = _read[name][1] if name in _read else _mounted.get(name)
    if source:
        return source.content
    return Path(path).read_bytes() if os.path.isfile(path) else None


def mount(sources: Mapping[str, Source]) -> None:
    """Make later imports of these modules run these sources. They keep their paths, so they find files beside them."""
    _mounted.update(sources)
    sys.meta_path.insert(0, _Recorded(sources))


def execute(source: Source, module: types.ModuleType) -> None:
    """Run a recorded source as the body of a module. Tracebacks then show the recorded lines."""
    _read[module.__name__] = module.__spec__, source
    lines = importlib.util.decode_source(source.content).splitlines(keepends=True)
    linecache.cache[source.path] = len(source.content), None, lines, source.path  # for tracebacks
    exec(compile(source.content, source.path, "exec", dont_inherit=True), vars(module))


class _Recorded:
    """This finder and loader imports modules from recorded sources, ahead of the files on disk."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if source := self._sources.get(name):
            inside = [os.path.dirname(source.path)] if Path(source.path).name == "__init__.py" else None
            loader: Any = self
            return importlib.util.spec_from_file_location(
                name, source.path, loader=loader, submodule_search_locations=inside
            )
        # The name may be that of a folder without __init__.py, which may be gone from the disk.
        if any(module.startswith(f"{name}.") for module in self._sources):
            on_disk = importlib.machinery.PathFinder.find_spec(name, path)
            return on_disk or importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        execute(self._sources[module.__name__], module)
