"""This module shows how training is going, as a bar on a terminal and as plain lines anywhere else."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.metrics import keys, rows
from harness.metrics.rows import Row
from harness.runtime import console

_MOST_ENTRIES = 4  # a vector metric with more entries than this is shown by its range


def metrics_text(evaluation: Mapping[str, float]) -> str:
    """Return an evaluation's metrics as one line of text, in which a long vector or a matrix takes one place."""
    vectors: dict[str, dict[str, float]] = {}
    for key, value in evaluation.items():
        vectors.setdefault(re.sub(r"(_\d+)+$", "_*", key), {})[key] = value
    parts = []
    for name, entries in vectors.items():
        if len(entries) <= _MOST_ENTRIES:
            parts += [f"{key} {value:.4g}" for key, value in entries.items()]
        else:
            numbers = [value for value in entries.values() if not math.isnan(value)] or [math.nan]
            parts.append(f"{name} {min(numbers):.4g} to {max(numbers):.4g} ({len(entries):,} values)")
    return "  ".join(parts)


def best_text(best: Mapping[str, Any], curve: Path) -> str:
    """Return the line that names a run's best step, with the scores that its row in the file `curve` has."""
    row = next((row for row in rows.backwards(curve) if row["step"] <= best["step"]), None)
    scores = {best["monitor"]: best["value"]}
    if row and row["step"] == best["step"]:  # a fork's curve, or a damaged one, may lack that row
        scores = {key: math.nan if row[key] is None else row[key] for key in filter(keys.is_evaluation, row)}
    return f"The best {best['monitor']} came at step {best['step']}.  {metrics_text(scores)}"


class Progress:
    """This display shows an attempt's step, loss, speed and time left. It gives way to a script's own tqdm bar."""

    def __init__(self, step: int, total: int | None, own_loop: bool = False) -> None:
        self.total = total
        self._began = self._said = time.monotonic()
        self._first: tuple[int, float] | None = None  # the first step is slow, and says little of the rest
        self._bar: Any = None
        if not own_loop and sys.stdout.isatty():
            self._bar = _start_bar(step, total)
        self._own_loop = own_loop

    def show(self, row: Row, speed: str, last: bool = False) -> None:
        """Update the bar with the newest row, and print a line if one is due."""
        now = time.monotonic()
        step = row["step"]
        first = self._first is None
        if self._first is None:
            self._first = step, now
        first_step, first_time = self._first
        if self._own_loop and _has_tqdm_bar():  # two bars would draw over each other
            self.close()
        elif self._own_loop and first and sys.stdout.isatty():
            self._bar = _start_bar(step, self.total)

        parts = [f"epoch {row['epoch']}"]
        if key := keys.main_loss(row):
            parts.append(f"loss {row[key]:.4f}")
        if keys.LR in row:
            parts.append(f"lr {row[keys.LR]:.3g}")
        parts.append(speed)
        if self.total and first_step < step < self.total:
            left = (self.total - step) * (now - first_time) / (step - first_step)
            parts.append(f"{console.duration(left)} left")
        if self._bar:
            with contextlib.suppress(OSError):  # the terminal may have gone
                self._bar.update(self._bar.task_ids[0], completed=step, total=self.total, description="  ".join(parts))
                self._bar.refresh()

        evaluation = metrics_text({key: row[key] for key in filter(keys.is_evaluation, row)})
        quiet = now - self._said
        interval = min(60, max(2, (now - self._began) / 10))  # lines come less often as the run goes on
        routine = not self._bar and (first or last or quiet >= interval)
        if routine or (evaluation and quiet >= 1 and not last):
            shown = parts[:1] if self._bar else parts
            console.say("  ".join([f"step {step}/{self.total or '?'}", *shown, evaluation]).rstrip())
            self._said = now

    def close(self) -> None:
        """Take the bar down, if there is one."""
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None


def _has_tqdm_bar() -> bool:
    """Return whether the user's code is showing a tqdm bar."""
    tqdm = sys.modules.get("tqdm.std")
    return bool(tqdm and tqdm.tqdm._instances)  # tqdm has no public way to ask


def _start_bar(step: int, total: int | None) -> Any:
    """Draw a rich progress bar, and return it."""
    from rich import console as rich_console
    from rich import progress, table

    bar = progress.Progress(
        progress.BarColumn(bar_width=None, table_column=table.Column(ratio=1)),
        progress.MofNCompleteColumn(table_column=table.Column(no_wrap=True)),
        progress.TextColumn("{task.description}", markup=False),
        progress.TextColumn("  "),  # room for the terminal's ^C, which would otherwise start a new line
        console=rich_console.Console(soft_wrap=True),  # so that a printed command can be copied whole
        auto_refresh=False,  # its thread could hold a lock while a data worker forks
        redirect_stderr=sys.stderr.isatty(),
        expand=True,
    )
    bar.add_task("starting", completed=step, total=total)
    bar.start()
    bar.console.show_cursor()  # a killed process could not bring it back
    return bar
