"""This module shows how the recorded code and packages of two attempts differ."""

import difflib
from collections.abc import Iterator

from harness.config.settings import ABSENT, Difference, compare_flat
from harness.record.code_record import CodeRecord

MOST_LINES = 40  # of each file's diff


def files(first: CodeRecord, second: CodeRecord) -> dict[str, list[str]]:
    """Return a unified diff, by path, for each file that differs or that only one record has."""
    old_files = first.files()
    new_files = second.files()
    diffs = {}
    for path in (change.key for change in compare_flat(old_files, new_files)):
        old_name, old_lines = _side(first, path)
        new_name, new_lines = _side(second, path)
        if lines := list(difflib.unified_diff(old_lines, new_lines, old_name, new_name, n=1, lineterm="")):
            diffs[path] = lines
    return diffs


def _side(record: CodeRecord, path: str) -> tuple[str, list[str]]:
    """Return the heading and the lines of one side of a file's diff."""
    stored_as = record.files().get(path)
    if stored_as is None:
        return "(absent)", []
    return path, record.content(stored_as).decode(errors="replace").splitlines()


def shown(diffs: dict[str, list[str]]) -> Iterator[str]:
    """Yield the lines to print of these diffs, with each file's cut short after `MOST_LINES`."""
    for lines in diffs.values():
        yield from lines[:MOST_LINES]
        if len(lines) > MOST_LINES:
            yield f"... and {len(lines) - MOST_LINES} more lines"


def packages(first: CodeRecord, second: CodeRecord) -> list[Difference]:
    """List the packages that differ. Changed versions come first, since they are likelier to matter than absences."""
    changes = compare_flat(first.packages(), second.packages())
    return sorted(changes, key=lambda change: ABSENT in (change.old, change.new))
