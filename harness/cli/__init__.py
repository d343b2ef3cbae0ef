"""This package is the command line. Each command is a module with `add_arguments` and `run`, imported when named."""

import argparse
import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from harness.runtime import clock, console  # noqa: F401  (it notes when the command began)
from harness.runtime.errors import HarnessError, InputError
from harness.runtime.version import __version__

COMMANDS = {
    "train": "start or continue a run, or with -m a sweep",
    "search": "search for the best settings, and prune the trials that fall behind",
    "run": "supervise a script that uses harness.Run",
    "status": "show one run, or a table of the runs under a folder",
    "check": "verify a run's checkpoints, curve and seams",
    "drill": "find out whether a configuration, or a script, resumes exactly",
    "reproduce": "train a run again from its own record, and compare",
    "report": "draw curves and seams as .html or .png",
    "eval": "evaluate a checkpoint, and show what it gets wrong",
    "predict": "predict for images or a table with a run's model",
    "export": "write a checkpoint as .safetensors or .pt, or a model to hand over as ONNX, .pt2 or pretrained",
    "doctor": "list devices and what to install, or test that runs resume on one",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or else on the command line, and return its exit status."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # as under `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # as under `| head`. Python would try again on its way out, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(argv: list[str]) -> int:
    """Import and run the named command, and turn the errors that a user can cause into messages."""
    if argv[:1] in (["-sc"], ["--shell-completion"], ["--hydra-help"]):  # where Hydra's users and scripts put them
        argv.insert(0, "train")
    listing = "\n".join(f"  {name:11}{purpose}" for name, purpose in COMMANDS.items())
    top = argparse.ArgumentParser(
        "harness",
        "harness COMMAND [--help] ...",
        f"A PyTorch trainer whose runs continue bit for bit after a kill.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    top.add_argument("--version", action="version", version=f"harness {__version__}")
    name = top.parse_args(argv[:1] or ["--help"]).command
    try:
        command = importlib.import_module(f"harness.cli.{name}")
        parser = argparse.ArgumentParser(
            f"harness {name}", description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.add_arguments(parser)
        parse = getattr(command, "parse", argparse.ArgumentParser.parse_intermixed_args)
        return command.run(parse(parser, argv[1:]))
    except HarnessError as problem:
        console.error(str(problem))
        return problem.status
    except BrokenPipeError:
        return 1
    except UnicodeEncodeError as problem:
        console.error(f"{problem.object} is not text in this locale. Use a UTF-8 locale, or set PYTHONUTF8=1.")
        return InputError.status
    except OSError as problem:
        console.error(f"{problem}. Check the path, its permissions and the free space.")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """Turn the garbage collector off for a block of imports. Importing torch makes many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
