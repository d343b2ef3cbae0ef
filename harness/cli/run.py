"""Supervise a script that uses harness.Run: start it again after a crash, a hang or a lost device.

What follows SCRIPT is the script's own.
"""

import argparse

from harness.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-restarts", type=int, default=5, help="restarts in a row without a new checkpoint (default: 5)"
    )
    parser.add_argument(
        "--hang-seconds",
        type=float,
        default=600,
        help="restart after so long without a step; 0 is no limit (default: 600)",
    )
    parser.add_argument("script", metavar="SCRIPT", help="the Python file to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own arguments")


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse the arguments in order, so that options after SCRIPT are left to the script."""
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace) -> int:
    from harness.launch.supervision.script_attempts import ScriptAttempts
    from harness.launch.supervision.supervisor import Supervisor

    if arguments.max_restarts < 0 or arguments.hang_seconds < 0:
        raise InputError("--max-restarts and --hang-seconds cannot be negative.")
    argv = [arguments.script, *arguments.arguments]
    attempts = ScriptAttempts(argv, arguments.max_restarts, arguments.hang_seconds or None)
    return Supervisor(attempts).run().status
