"""List the devices and versions on this machine, and what to install for those that are missing.

With --test, runs are trained, killed and resumed on the device, and their bits compared. It needs no download.
With --test --full, everything that can differ on a GPU is checked and timed, within eight minutes.
It exits with 0 if everything holds, 1 if not, and 2 if the device is absent.
"""

import argparse
import dataclasses
import importlib.metadata
import platform
import sys
import time

from harness.cli import heavy_imports, printing
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.version import __version__

_PACKAGES = ("torch", "torchvision", "hydra-core", "tensorboard", "safetensors")
_PLUGINS = ("hydra-joblib-launcher", "hydra-optuna-sweeper", "hydra-submitit-launcher")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="prove on this machine that a killed run continues")
    parser.add_argument("--full", action="store_true", help="test and time much more, and end with a Markdown table")
    parser.add_argument("--device", help="the device to test (default: auto)")
    parser.add_argument("--json", action="store_true", help="give the test's result as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.test:
        test = _full_test if arguments.full else _test
        return test(arguments.device or "auto", arguments.json)
    if arguments.device or arguments.json or arguments.full:
        raise InputError("--full, --device and --json belong to the test. Add --test.")
    with heavy_imports():
        from harness.evidence import survey

    console.say(_system())
    console.say(", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    console.say("Sweep plugins: " + ", ".join(f"{name} {_version(name)}" for name in _PLUGINS) + "\n")
    for line in survey.lines():
        console.say(line)
    return 0


def _test(device: str, as_json: bool) -> int:
    """Run the self-test on a device, print its result, and return the exit status."""
    with heavy_imports():
        import torch

        from harness.evidence.doctor import selftest

    machine = selftest.machine(device)
    checks = selftest.run(machine, (lambda line: None) if as_json else console.say)
    passed = all(check.passed for check in checks)
    if as_json:
        versions = {"harness": __version__, "torch": torch.__version__, "python": platform.python_version()}
        about = {**versions, "platform": platform.platform(), **dataclasses.asdict(machine)}
        printing.as_json({"passed": passed, **about, "checks": [dataclasses.asdict(check) for check in checks]})
    else:
        console.say(f"\n{_system()}, torch {torch.__version__}")
        driver = f", driver {machine.driver}" if machine.driver else ""
        console.say(f"{machine.device}: {machine.hardware}{driver}\n")
        rows = [[check.name, check.precision, "passed" if check.passed else "failed", check.detail] for check in checks]
        printing.table([["check", "precision", "result", "detail"], *rows])
        console.say("\nEverything holds." if passed else "\nSomething failed. Please paste this into a bug report.")
    return int(not passed)


def _full_test(device: str, as_json: bool) -> int:
    """Run the full test on a device, print each result as it comes and then the table, and return the exit status."""
    began = time.monotonic()
    with heavy_imports():
        from harness.evidence.doctor import full_test, results

    def show(line: str) -> None:
        print(console.plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    report = full_test.run(device, show, began)
    if as_json:
        printing.as_json(report.as_json())
    else:
        console.say(f"\n{results.markdown(report)}")
    return int(not report.passed)


def _system() -> str:
    return f"harness {__version__}, Python {platform.python_version()}, {platform.platform()}"


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
