"""Messages for the user, on the terminal and in a run's train.log."""

import contextlib
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness.runtime import command_secrets, files, secrets

VERBATIM = "--%"

_BARE = re.compile(r"--?[A-Za-z][\w-]*|[\w./+][\w./:=+-]*", re.ASCII)
_POWERSHELL_READS = re.compile(r'[$`"\u201c-\u201e]|\\$|^$')
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_cell(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    text = plain(text).replace("\n", "\\n")
    return (
        f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+][\d.]+", text) else text
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def command(*words: object) -> str:
    """A harness command line that can be pasted into a shell: on Windows, into cmd and PowerShell alike."""
    join = join_for_windows if os.name == "nt" else shlex.join
    return "python -m harness " + join(command_secrets.masked([str(word) for word in words]))


def join_for_windows(words: Sequence[str]) -> str:
    """Double quotes mean the same to both shells, unless PowerShell would read something inside them.

    Then the line starts with `--%`, after which PowerShell reads as cmd does. cmd passes it on, to be dropped.
    """
    if sum(word.count("%") for word in words) < 2 and not any(map(_POWERSHELL_READS.search, words)):
        return " ".join(word if _BARE.fullmatch(word) else _quoted(word) for word in words)
    # Nothing escapes a % in both. With quotes between each pair, no pair encloses the name of a variable.
    spelled = (word if _BARE.fullmatch(word) else "%".join(map(_quoted, word.split("%"))) for word in words)
    return " ".join([VERBATIM, *spelled])


def _quoted(text: str) -> str:
    """As the C runtime reads it: a quote is doubled, and so are the backslashes before any quote."""
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", text).replace('"', '""') + '"'


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time because the progress bar replaces them.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # A closed terminal must not cost the checkpoint.
        bars = sys.modules.get("tqdm.std")  # the user's are taken down, and drawn again below the message
        with contextlib.suppress(OSError), bars.tqdm.external_write_mode(stream) if bars else contextlib.nullcontext():
            stream.write(record.getMessage().encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The checkpoint writer reports a failing disk; a traceback for each message would bury that."""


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
    """Also append each message to a file."""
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
