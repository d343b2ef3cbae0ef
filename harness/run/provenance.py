"""This module gathers what an attempt records of its origin: the machine, PyTorch, the source code and the command."""

import functools
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from harness.runtime import clock, command_secrets, signals, user_code
from harness.runtime.hardware import devices
from harness.runtime.user_code import Source

_STARTED_IN = os.getcwd()


def numerics(device: torch.device) -> dict[str, Any]:
    """Return the facts about this process that decide the bits. A resume compares them with the previous attempt's."""
    hardware = {"trainer.threads": torch.get_num_threads()} if device == devices.CPU else _accelerator_facts(device)
    return {
        "device": device.type,
        **hardware,
        "trainer.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch": str(torch.__version__),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "source of harness": own_source(),
        **{f"source of {name}": _hash(sources) for name, sources in _users_modules().items()},
    }


def _accelerator_facts(device: torch.device) -> dict[str, Any]:
    """Return an accelerator's model, driver and library settings, as far as they are known."""
    facts = {"hardware": devices.hardware(device), "driver": devices.driver(device)}
    if device.type == "cuda":
        facts.update({"cuDNN": torch.backends.cudnn.version(), **devices.tf32()})
    return {key: value for key, value in facts.items() if value is not None}


@functools.cache
def own_source() -> str:
    """Return a hash of the harness's own source files."""
    return _hash(Source(str(path), path.read_bytes()) for path in user_code.PACKAGE.rglob("*.py"))


def _users_modules() -> dict[str, set[Source]]:
    """Return the user's imported source files, grouped by top-level package."""
    by_package = defaultdict(set)
    for name, source in user_code.imported().items():
        by_package[name.partition(".")[0]].add(source)
    return by_package


def command() -> dict[str, Any]:
    """Return the arguments without their secrets, the working directory, and under torchrun an id of the launch."""
    launch = os.environ.get("TORCHELASTIC_RUN_ID") and _agent()
    return {"command": command_secrets.starred(sys.argv[1:]), "cwd": os.getcwd(), "launch": launch}


def _agent() -> str:
    """Return an id for the torchrun agent above this process. All ranks that it starts or restarts get the same."""
    ticks = clock.parent_ticks() or os.environ["TORCHELASTIC_RUN_ID"]
    return xxhash.xxh3_64_hexdigest(f"{platform.node()} {os.getppid()} {ticks}".encode())


def script() -> dict[str, Any] | None:
    """Return the command that would start this script again, or None in a notebook or an interactive session."""
    main = sys.modules["__main__"]
    if not getattr(main, "__file__", None) or signals.in_notebook():
        return None
    name = main.__spec__ and main.__spec__.name.removesuffix(".__main__")
    program = ["-m", name] if name else sys.argv[:1]
    return {**command_secrets.recorded([*program, *sys.argv[1:]]), "cwd": _STARTED_IN}


def _hash(sources: Iterable[Source]) -> str:
    """Return a hash of source files that ignores their line endings."""
    hasher = xxhash.xxh3_64()
    for source in sorted(sources):
        hasher.update(source.content.replace(b"\r\n", b"\n"))
    return hasher.hexdigest()


@functools.cache
def git() -> dict[str, Any]:
    """Return the working directory's commit, if it is in a repository, and whether tracked files differ from it."""
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(argv, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        status = b""
    commit = re.search(rb"^# branch.oid ([0-9a-f]+)$", status, re.MULTILINE)
    if not commit:
        return {"git": None}
    return {"git": commit[1].decode(), "dirty": bool(re.search(rb"^[^#]", status, re.MULTILINE))}
