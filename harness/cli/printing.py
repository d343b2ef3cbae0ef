"""This module prints tables and JSON on standard output."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from harness.evidence import tables
from harness.evidence.tables import Table
from harness.record.status import Status
from harness.runtime import console

_BOLD = 1  # this and the colours are ANSI codes
_COLOURS = {"finished": 32, "exact": 32, "running": 36, "restored": 36, "stopped": 33, "close": 33}
_COLOURS.update(passed=32, failed=31, crashed=31, broken=31)


def table(rows: Table) -> None:
    """Print a table. Lines are never wrapped or cut, so that a path can be copied and a pipe can be searched."""
    from rich.cells import cell_len

    cells = [[console.plain(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for number, row in enumerate(cells):
        line = ""
        for heading, cell, width in zip(cells[0], row, widths, strict=True):
            code = _COLOURS.get(cell) if heading in ("state", "seam", "result") else None
            if number == 0:
                code = _BOLD
            line += f"\x1b[{code}m{cell}\x1b[0m" if coloured and code else cell
            line += " " * (width - cell_len(cell) + 2)
        print(line.rstrip().encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def over_seeds(statuses: Sequence[Status]) -> None:
    """Print the mean and spread over seeds, if some of these runs differ only in their seed."""
    if summary := tables.over_seeds(statuses):
        print()
        table(summary)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
