"""How the code and the packages of two attempts differ."""

import difflib
from collections.abc import Iterator

from harness.config.settings import ABSENT, Difference, compare_flat
from harness.record.code_record import CodeRecord

MOST_LINES = 40  # of each file's diff


def files(first: CodeRecord, second: CodeRecord) -> dict[str, list[str]]:
    """For each file that differs, or that only one has, a unified diff."""
    named = first.files(), second.files()
    found = {}
    for path in (one.key for one in compare_flat(*named)):
        texts = (
            record.content(names[path]) if path in names else b""
            for record, names in zip((first, second), named, strict=True)
        )
        old, new = (text.decode(errors="replace").splitlines() for text in texts)
        sides = [path if path in names else "(absent)" for names in named]
        if lines := list(difflib.unified_diff(old, new, sides[0], sides[1], n=1, lineterm="")):
            found[path] = lines
    return found


def shown(diffs: dict[str, list[str]]) -> Iterator[str]:
    for lines in diffs.values():
        yield from lines[:MOST_LINES]
        yield from [f"... and {len(lines) - MOST_LINES} more lines"] * (len(lines) > MOST_LINES)


def packages(first: CodeRecord, second: CodeRecord) -> list[Difference]:
    """Other versions come first. A package that only one has is less likely to matter."""
    return sorted(compare_flat(first.packages(), second.packages()), key=lambda one: ABSENT in (one.old, one.new))
