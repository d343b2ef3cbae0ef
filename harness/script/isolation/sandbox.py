"""This module keeps a script that is being rerun from changing the user's files.

It works in three layers, which a `sitecustomize` module sets up before the script's first line:

1. Python's file functions, `torch.save` and the like go through a copy-on-write view, so an ordinary script just works.
2. An audit hook refuses a write from Python that went around the view.
3. On Linux, Landlock refuses the writes of C code and of other programs. Elsewhere the script may start no program.
"""

import errno
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from harness.runtime import user_code
from harness.script.isolation import landlock, redirects
from harness.script.isolation.overlay import Overlay

VARIABLE = "HARNESS_SANDBOX"  # the scratch folder, under which the script may write

# Python would print an exception from `sitecustomize` and go on, so the script would run unprotected.
_SITECUSTOMIZE = """\
try:
    from harness.script.isolation import sandbox

    sandbox.enter()
except BaseException:
    import os, traceback

    traceback.print_exc()
    os._exit(1)
"""
# Libraries keep downloads and compiled kernels in these, often from C code. They hold no results.
_CACHE_VARIABLES = ("HF_HOME", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_CACHE_NAMES = ("huggingface", "torch", "torch_extensions", "matplotlib", "fontconfig", "neo_compiler_cache")
# For each audit event that changes files, these are the positions of the paths that it changes.
_CHANGING_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0,)),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
}
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def environment_for(folder: Path) -> dict[str, str]:
    """Prepare a sandbox in `folder`, and return the variables that put a new Python process into it."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    search_path = [str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(search_path)}


def is_active() -> bool:
    """Return whether this process is in a sandbox."""
    return redirects.are_installed()


def enter() -> None:
    """Put this process into the sandbox that its environment names."""
    folder = os.environ[VARIABLE]
    writable = [folder, *_library_caches()]
    # This is `control.VARIABLE`. That module imports this one, and libraries that must not come before the redirects.
    supervisors_folder = os.environ.get("HARNESS_CONTROL", "").rpartition(os.pathsep)[0]
    if supervisors_folder:
        writable.append(supervisors_folder)
    # The name is short because sockets are made in it, whose paths may have only about 100 characters.
    temporary = os.path.join(folder, "t")
    os.makedirs(temporary, exist_ok=True)
    os.environ["TMPDIR"] = temporary
    if not os.path.isdir(os.path.expanduser("~/.triton")):
        os.environ.setdefault("TRITON_CACHE_DIR", temporary)
    sys.dont_write_bytecode = True

    overlay = Overlay(os.path.join(folder, "files"), writable)
    confined = landlock.forbid_writes_outside([*writable, "/dev", "/proc"])
    redirects.install(overlay)
    sys.addaudithook(lambda event, arguments: _audit(overlay, confined, event, arguments))
    sys.path.remove(os.path.join(folder, "site"))
    _run_shadowed_sitecustomize()


def _library_caches() -> list[str]:
    """List the libraries' cache folders that exist, except any that holds the script's working directory."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    caches = [home / name for name in _CACHE_NAMES]
    caches += [Path(os.path.expanduser(name)) for name in ("~/.triton", "~/.nv")]
    caches += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    return [str(path) for path in caches if path.is_dir() and not Path.cwd().is_relative_to(path.resolve())]


def _run_shadowed_sitecustomize() -> None:
    """Run the installation's own `sitecustomize`, if it has one, which ours has hidden from Python."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _audit(overlay: Overlay, confined: bool, event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse an operation that is about to change a protected file, or to start an unconfined program."""
    if event == "open":
        paths = [arguments[0]] if arguments[2] & redirects.WRITE_FLAGS else []
    elif event in _CHANGING_EVENTS:
        paths = [arguments[position] for position in _CHANGING_EVENTS[event]]
    elif event in _PROGRAM_EVENTS and not confined and _is_called_by_user():
        raise PermissionError(errno.EACCES, "A rerun starts no other program, which could change your files")
    else:
        return
    if redirects.is_suspended():
        return
    with redirects.suspended():
        for path in paths:
            if isinstance(path, int) or not overlay.is_protected(os.fsdecode(path), follow_link=event == "open"):
                continue
            # Opening a pipe changes no file, and `tempfile` names a folder here while it makes a file in it.
            if event != "open" or os.path.isfile(path) or not os.path.exists(overlay.for_reading(os.fsdecode(path))):
                raise PermissionError(errno.EACCES, "A rerun does not change your files", path)


def _is_called_by_user() -> bool:
    """Return whether the nearest caller outside the standard library is the user's code, not an installed package."""
    frame: Any = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        in_standard_library = path.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "site-packages" not in path
        if path != __file__ and not in_standard_library:
            return user_code.is_users(path)
        frame = frame.f_back
    return False
