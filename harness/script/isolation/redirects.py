"""This module replaces the functions that take file paths by ones that go through an `Overlay`."""

import builtins
import contextlib
import functools
import importlib.util
import io
import os
import pathlib
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from harness.script.isolation.overlay import Overlay

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# By module and function, these are the arguments that are paths: (position, keyword, what is done to the file).
_READ = ((0, "path", "read"),)
_READ_LINK = ((0, "path", "read link"),)
_UPDATE = ((0, "path", "update"),)
_SAFETENSORS: dict[str, Any] = {"save_file": ((1, "filename", "write"),), "load_file": ((0, "filename", "read"),)}
_PATH_ARGUMENTS: dict[str, dict[str, tuple[tuple[int, str, str], ...]]] = {
    "os": {
        **dict.fromkeys(("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"), _READ),
        **dict.fromkeys(("lstat", "readlink"), _READ_LINK),
        **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), _UPDATE),
        "mkdir": ((0, "path", "create"),),
        "link": ((0, "src", "update"), (1, "dst", "create")),
        "symlink": ((1, "dst", "create"),),
    },
    # These go to the system without Python's `open`.
    "ntpath": {"exists": _READ, "isfile": _READ, "isdir": _READ, "islink": _READ_LINK, "lexists": _READ_LINK},
    "_winapi": {"CopyFile2": ((0, "existing_file_name", "read"), (1, "new_file_name", "write"))},
    "torch": {"save": ((1, "f", "write"),), "load": ((0, "f", "read"),)},
    "torch.jit": {"save": ((1, "f", "write"),), "load": ((0, "f", "read"),)},
    "safetensors.torch": _SAFETENSORS,
    "safetensors.numpy": _SAFETENSORS,
    "sqlite3": {"connect": ((0, "database", "update"),)},
    "cv2": {"imwrite": ((0, "filename", "write"),)},
}

_thread = threading.local()
_installed: list[Overlay] = []


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Let this thread see the real file system, as the overlay's own code must."""
    before = is_suspended()
    _thread.suspended = True
    try:
        yield
    finally:
        _thread.suspended = before


def is_suspended() -> bool:
    return getattr(_thread, "suspended", False)


def are_installed() -> bool:
    return bool(_installed)


def install(overlay: Overlay) -> None:
    """Redirect the file functions of this process for good, also those of the libraries that it imports later."""
    _installed.append(overlay)
    for name in _PATH_ARGUMENTS.keys() & sys.modules.keys():
        _redirect_module(overlay, name)
    sys.meta_path.insert(0, _RedirectOnImport(overlay))
    _replace(io, "open", functools.partial(_open, overlay))
    builtins.open = io.open
    _replace(os, "open", functools.partial(_open_descriptor, overlay))
    _replace(os, "listdir", functools.partial(_listdir, overlay))
    _replace(os, "scandir", functools.partial(_scandir, overlay))
    for name in ("rename", "replace"):
        _replace(os, name, functools.partial(_move, overlay))
    for name, kind in (("remove", "file"), ("unlink", "file"), ("rmdir", "empty folder")):
        _replace(os, name, functools.partial(_remove, overlay, kind))
    _replace(shutil, "rmtree", functools.partial(_remove_tree, overlay))
    # Python 3.10's pathlib has kept the original functions in this object.
    accessor = getattr(pathlib, "_normal_accessor", None)
    for name in dir(accessor):
        function = io.open if name == "open" else getattr(os, name, None)
        if isinstance(function, _Redirected):
            setattr(accessor, name, function)


class _Redirected:
    """A _Redirected stands in for a file function. Like a built-in function, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._replacement = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A path that is relative to an open folder cannot be looked up. The audit hook refuses changes through one.
        relative_to_descriptor = any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items())
        if is_suspended() or relative_to_descriptor:
            return self._original(*args, **kwargs)
        return self._replacement(self._original, *args, **kwargs)


def _replace(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have `module.name(...)` call `replacement(original, ...)`."""
    original = getattr(module, name)
    redirected = _Redirected(original, replacement)
    setattr(module, name, redirected)
    if original in os.supports_follow_symlinks:  # shutil asks this set before it passes that argument
        os.supports_follow_symlinks.add(redirected)


def _redirect_module(overlay: Overlay, name: str) -> None:
    for function, paths in _PATH_ARGUMENTS[name].items():
        if hasattr(sys.modules[name], function):
            _replace(sys.modules[name], function, functools.partial(_call_with_paths, overlay, paths))


class _RedirectOnImport:
    """This import hook redirects a library's file functions as soon as the library has been imported."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATH_ARGUMENTS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or not spec.has_location:  # built-in modules share one loader, which must stay as it is
            return spec
        execute = spec.loader.exec_module

        def execute_and_redirect(module: Any) -> None:
            execute(module)
            _redirect_module(self._overlay, name)

        spec.loader.exec_module = execute_and_redirect
        return spec


def _translate(overlay: Overlay, path: Any, access: str, follow_link: bool = True) -> Any:
    """Return the path to use for this kind of access. Descriptors, open files and SQLite's `:memory:` pass through."""
    if not isinstance(path, str | bytes | os.PathLike) or path in ("", b"", ":memory:"):
        return path
    name = os.fsdecode(path)
    with suspended():
        if access.startswith("read"):
            translated = overlay.for_reading(name, follow_link and access == "read")
        elif access == "create":
            translated = overlay.for_creating(name)
        else:
            translated = overlay.for_writing(name, keep_contents=access == "update", follow_link=follow_link)
    return path if translated == name else translated


def _call_with_paths(overlay: Overlay, paths: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `original` with those of its arguments translated that `paths` lists."""
    positional = list(args)
    follow_link = kwargs.get("follow_symlinks", True)
    for position, keyword, access in paths:
        if position < len(positional):
            positional[position] = _translate(overlay, positional[position], access, follow_link)
        elif keyword in kwargs:
            kwargs[keyword] = _translate(overlay, kwargs[keyword], access, follow_link)
    return original(*positional, **kwargs)


def _open(overlay: Overlay, original: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "w" in mode:
        access = "write"
    elif set(mode) & set("ax+"):
        access = "update"
    else:
        access = "read"
    return original(_translate(overlay, file, access), mode, *args, **kwargs)


def _open_descriptor(overlay: Overlay, original: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & os.O_TRUNC and flags & os.O_CREAT and not flags & os.O_EXCL:
        access = "write"
    else:
        access = "update" if flags & WRITE_FLAGS else "read"
    return original(_translate(overlay, path, access), flags, *args, **kwargs)


def _move(overlay: Overlay, original: Any, /, src: Any, dst: Any, **kwargs: Any) -> None:
    with suspended():
        source, target = os.fsdecode(src), os.fsdecode(dst)
        if overlay.is_protected(source) or overlay.is_protected(target):
            overlay.move(source, target)
        else:
            original(src, dst)


def _remove(overlay: Overlay, kind: str, original: Any, /, path: Any, **kwargs: Any) -> None:
    with suspended():
        overlay.remove(os.fsdecode(path), kind)


def _remove_tree(
    overlay: Overlay, original: Any, /, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any
) -> None:
    with suspended(), contextlib.suppress(*([OSError] if ignore_errors else [])):
        overlay.remove(os.fsdecode(path), "tree")


def _changed_listing(overlay: Overlay, path: Any) -> list[Any] | None:
    """List a folder's names if the view has changed it. Return None if the system's own listing will do."""
    if isinstance(path, int):
        return None
    folder = os.fsdecode(os.curdir if path is None else path)
    with suspended():
        if not overlay.is_changed(folder):
            return None
        names = overlay.names_in(folder)
    return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names


def _listdir(overlay: Overlay, original: Any, /, path: Any = None) -> list[Any]:
    names = _changed_listing(overlay, path)
    return original(_translate(overlay, path, "read")) if names is None else names


def _scandir(overlay: Overlay, original: Any, /, path: Any = None) -> Any:
    names = _changed_listing(overlay, path)
    if names is None:
        return original(_translate(overlay, path, "read"))
    return _Entries(_Entry(os.curdir if path is None else path, name) for name in names)


class _Entry:
    """An _Entry stands in for an `os.DirEntry`, which Python code cannot construct."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(os.lstat(self.path).st_mode)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return os.lstat(self.path).st_ino


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """An _Entries stands in for what `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
