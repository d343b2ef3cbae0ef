"""Messages for the user go through this module to the terminal and to a run's train.log, without any secrets."""

import contextlib
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness.runtime import command_secrets, files, secrets

VERBATIM = "--%"  # PowerShell passes on what follows this without reading it

_BARE = re.compile(r"--?[A-Za-z][\w-]*|[\w./+][\w./:=+-]*", re.ASCII)
_POWERSHELL_READS = re.compile(r'[$`"\u201c-\u201e]|\\$|^$')
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Return text with its control characters escaped, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_cell(text: str) -> str:
    """Return text for a CSV cell, quoted so that a spreadsheet does not take it for a formula."""
    text = plain(text).replace("\n", "\\n")
    is_signed_number = re.fullmatch(r"[-+][\d.]+", text)
    if text.lstrip().startswith(("=", "+", "-", "@")) and not is_signed_number:
        return f"'{text}"
    return text


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 line" or "1,200 lines"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return seconds as "4.2 s", or from a minute on as "0:01:05"."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def some(names: Iterable[str], most: int = 8) -> str:
    """List the first `most` names, and say how many more there are."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def command(*words: object) -> str:
    """Return a harness command line that can be pasted into a shell, with its secrets as references to variables."""
    join = join_for_windows if os.name == "nt" else shlex.join
    return "python -m harness " + join(command_secrets.masked([str(word) for word in words]))


def join_for_windows(words: Sequence[str]) -> str:
    """Join arguments into a command line that cmd and PowerShell read alike.

    Double quotes do for both, unless PowerShell would expand something inside them. Then the line starts with `--%`,
    after which PowerShell reads as cmd does. cmd passes that mark on, and the harness drops it.
    """
    if sum(word.count("%") for word in words) < 2 and not any(map(_POWERSHELL_READS.search, words)):
        return " ".join(word if _BARE.fullmatch(word) else _quoted(word) for word in words)
    # Nothing escapes a % in both. With quotes between each pair, no pair encloses the name of a variable.
    spelled = (word if _BARE.fullmatch(word) else "%".join(map(_quoted, word.split("%"))) for word in words)
    return " ".join([VERBATIM, *spelled])


def _quoted(text: str) -> str:
    """Quote text for the Windows C runtime: each quote is doubled, and so are the backslashes before one."""
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", text).replace('"', '""') + '"'


class _Terminal(logging.Handler):
    """This handler prints warnings and errors to stderr, and other messages to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time because the progress bar replaces them.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # The user's tqdm bars are taken down, and drawn again below the message.
        tqdm = sys.modules.get("tqdm.std")
        bars_hidden = tqdm.tqdm.external_write_mode(stream) if tqdm else contextlib.nullcontext()
        with contextlib.suppress(OSError), bars_hidden:  # a closed terminal must not cost the checkpoint
            stream.write(record.getMessage().encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


class _LogFile(logging.FileHandler):
    """This handler appends messages to train.log, and keeps quiet if it cannot."""

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. The checkpoint writer reports a failing disk, and tracebacks would bury that."""


_log = logging.Logger("harness", logging.INFO)
_terminal = _Terminal()
_log.addHandler(_terminal)


def say(message: str) -> None:
    _log.info(plain(secrets.starred(message)))


def warn(message: str) -> None:
    _log.warning(plain(secrets.starred(f"Warning: {message}")))


def error(message: str) -> None:
    _log.error(plain(secrets.starred(f"Error: {message}")))


@contextlib.contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """Append each message to a file as well, for the duration of the block."""
    files.repair_tail(path)
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


@contextlib.contextmanager
def showing(level: int) -> Iterator[None]:
    """Keep messages below a logging level off the terminal."""
    before = _terminal.level
    _terminal.setLevel(level)
    try:
        yield
    finally:
        _terminal.setLevel(before)
