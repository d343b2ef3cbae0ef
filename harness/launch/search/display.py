"""This module shows how a search is going: a line for each trial, and on a terminal a bar for the open rung."""

import contextlib
import sys
import time
from typing import Any

from harness.config.settings import show
from harness.metrics import rows
from harness.record.search import trial_curve
from harness.record.search.halving import Rung, Standing, Standings
from harness.record.search.plan import Trial
from harness.runtime import console

REDRAW_SECONDS = 0.5


class Display:
    """This display shows the open rung, how many of its trials are done, and the best score so far."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar = _start_bar() if enabled and sys.stdout.isatty() else None
        self._rung: Rung | None = None
        self._standings: Standings | None = None
        self._drawn_at = 0.0

    def begin_rung(self, standings: Standings) -> None:
        """Announce the open rung, unless it has been announced."""
        self._standings = standings
        rung = standings.open_rung
        if self._enabled and rung and rung != self._rung:
            goal = "the end" if rung.part == 1 else f"{_part_text(rung)} of their length"
            done = rung.trials - len(standings.waiting)
            line = f"Rung {rung.number} of {len(standings.rungs)}: {console.count(rung.trials, 'trial')} to {goal}"
            console.say(f"{line}, of which {done} are there." if done > 0 else f"{line}.")
        self._rung = rung

    def end_trial(self, trial: Trial, standings: Standings) -> None:
        """Print a trial's result, beside the best so far."""
        self._standings = standings
        standing = next(standing for standing in standings.trials if standing.trial == trial)
        if self._enabled:
            values = " ".join(f"{key}={show(value)}" for key, value in trial.values.items())
            console.say(f"  {trial.name}  {values}  {_result(standing)}  {_best(standings)}".rstrip())

    def tick(self) -> None:
        """Draw the bar again if that is due. It also advances with the steps of the running trials."""
        standings = self._standings
        rung = self._rung
        if not (self._bar and standings and rung) or time.monotonic() < self._drawn_at + REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        waiting = standings.waiting if standings.open_rung == rung else []
        done = max(0, rung.trials - len(waiting))
        running = [standing for standing in waiting if standing.run.in_use()]
        completed = done + sum(_share_trained(standing, rung) for standing in running)
        text = f"rung {rung.number}/{len(standings.rungs)}  {done}/{rung.trials} trials  {_best(standings)}"
        with contextlib.suppress(OSError):  # the terminal may have gone
            self._bar.update(self._bar.task_ids[0], completed=completed, total=rung.trials, description=text)
            self._bar.refresh()

    def close(self) -> None:
        """Take the bar down, if there is one."""
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()


def _part_text(rung: Rung) -> str:
    return str(rung.part) if rung.part.denominator < 1000 else f"{float(rung.part):.1%}"


def _result(standing: Standing) -> str:
    curve = standing.curve
    if standing.state == "diverged":
        return f"diverged at step {curve.diverged_at or curve.step}"
    if standing.state == "failed" or standing.score is None:
        return standing.state
    return f"{curve.monitor} {standing.score:.4g} by step {curve.step}"


def _best(standings: Standings) -> str:
    best = standings.best
    return f"(best: {best.score:.4g}, {best.trial.name})" if best else ""


def _share_trained(standing: Standing, rung: Rung) -> float:
    """Return how much of the way to the rung a running trial has come, from 0 to 1."""
    with contextlib.suppress(OSError):  # a resume may be replacing the files
        for attempt in standing.run.history()[:1]:
            step = next(rows.backwards(standing.run.metrics), {"step": attempt.start_step})["step"]
            goal = trial_curve.rung_step(attempt.start_step, attempt.total_steps or step, rung.part)
            return min(1.0, (step - attempt.start_step) / max(1, goal - attempt.start_step))
    return 0.0


def _start_bar() -> Any:
    """Draw a rich progress bar of one line, and return it."""
    from rich import console as rich_console
    from rich import progress, table

    bar = progress.Progress(
        progress.BarColumn(bar_width=None, table_column=table.Column(ratio=1)),
        progress.TextColumn("{task.description}  ", markup=False),  # with room for the terminal's ^C
        console=rich_console.Console(soft_wrap=True),
        auto_refresh=False,  # its thread could hold a lock while a trial forks
        redirect_stderr=sys.stderr.isatty(),
        transient=True,
        expand=True,
    )
    bar.add_task("starting", total=None)
    bar.start()
    bar.console.show_cursor()  # a killed process could not bring it back
    return bar
