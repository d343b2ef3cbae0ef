"""What, besides the settings, decides the bits: the machine, PyTorch and the source code."""

import functools
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash

from harness.config.settings import compare_flat
from harness.runtime import clock, command_secrets, signals, user_code
from harness.runtime.hardware import devices
from harness.runtime.user_code import Source

_STARTED_IN = os.getcwd()


def numerics(device: torch.device) -> dict[str, Any]:
    return {
        "device": device.type,
        **({"trainer.threads": torch.get_num_threads()} if device == devices.CPU else _of_accelerator(device)),
        "trainer.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch": str(torch.__version__),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "source of harness": own_source(),
        **{f"source of {name}": _hash(paths) for name, paths in _users_modules().items()},
    }


def _of_accelerator(device: torch.device) -> dict[str, Any]:
    found = {"hardware": devices.hardware(device), "driver": devices.driver(device)}
    if device.type == "cuda":
        found.update({"cuDNN": torch.backends.cudnn.version(), **devices.tf32()})
    return {key: value for key, value in found.items() if value is not None}


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs. Something that only one attempt knows of, such as a module it imported, does not."""
    shared = [key for key in new if key in old]
    found = compare_flat({key: old[key] for key in shared}, {key: new[key] for key in shared})
    return [one.key if one.key.startswith("source of") else str(one) for one in found]


@functools.cache
def own_source() -> str:
    return _hash(Source(str(path), path.read_bytes()) for path in user_code.PACKAGE.rglob("*.py"))


def _users_modules() -> dict[str, set[Source]]:
    """The files of the user's code that is imported, by top-level name."""
    found = defaultdict(set)
    for name, source in user_code.imported().items():
        found[name.partition(".")[0]].add(source)
    return found


def command() -> dict[str, Any]:
    """What was typed, and where. `launch` is the same in all ranks that one torchrun has started and restarted."""
    launch = os.environ.get("TORCHELASTIC_RUN_ID") and _agent()
    return {"command": command_secrets.starred(sys.argv[1:]), "cwd": os.getcwd(), "launch": launch}


def _agent() -> str:
    ticks = clock.parent_ticks() or os.environ["TORCHELASTIC_RUN_ID"]
    return xxhash.xxh3_64_hexdigest(f"{platform.node()} {os.getppid()} {ticks}".encode())


def script() -> dict[str, Any] | None:
    """How this process was started, if it can be started so again."""
    main = sys.modules["__main__"]
    if not getattr(main, "__file__", None) or signals.in_notebook():
        return None
    name = main.__spec__ and main.__spec__.name.removesuffix(".__main__")
    program = ["-m", name] if name else sys.argv[:1]
    return {**command_secrets.recorded([*program, *sys.argv[1:]]), "cwd": _STARTED_IN}


def _hash(sources: Iterable[Source]) -> str:
    hasher = xxhash.xxh3_64()
    for source in sorted(sources):
        hasher.update(source.content.replace(b"\r\n", b"\n"))
    return hasher.hexdigest()


@functools.cache
def git() -> dict[str, Any]:
    """The commit of the working directory, if it is in a repository, and whether tracked files differ from it."""
    words = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(words, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        status = b""
    if not (commit := re.search(rb"^# branch.oid ([0-9a-f]+)$", status, re.MULTILINE)):
        return {"git": None}
    return {"git": commit[1].decode(), "dirty": bool(re.search(rb"^[^#]", status, re.MULTILINE))}
