"""This module builds the table, the summary and the JSON that describe a search."""

from typing import Any

from harness.config.settings import show
from harness.evidence import tables
from harness.record.search.halving import Standing, Standings


def state_of(standing: Standing) -> str:
    """Return a trial's state in the search, or "running" if it is training at this moment."""
    return "running" if standing.state == "waiting" and standing.run.in_use() else standing.state


def trials(standings: Standings) -> tables.Table:
    """Return a table with one row for each trial, best first."""
    searched = list(standings.plan.space)
    table = [["trial", "state", "rung", "step", standings.monitor or "score", *searched]]
    for standing in standings.trials:
        curve = standing.curve
        rung = f"{standing.rung.number}/{len(standings.rungs)}"
        step = f"{curve.step}/{curve.total_steps}" if curve.total_steps else ""
        values = [show(standing.trial.values.get(key)) for key in searched]
        table.append([standing.trial.name, state_of(standing), rung, step, tables.loss(standing.score), *values])
    return table


def summary(standings: Standings) -> list[str]:
    """Return sentences on how far the search has got, the steps that pruning has saved, and the best trial."""
    lines = []
    trained, unpruned = standings.steps()
    if rung := standings.open_rung:
        lines.append(
            f"The search is at rung {rung.number} of {len(standings.rungs)}, "
            f"where {len(standings.waiting)} of {rung.trials} trials are left to train."
        )
    elif unpruned > trained:
        saved = unpruned - trained
        lines.append(f"Trained {trained:,} steps. Pruning saved {saved:,} of {unpruned:,} ({saved / unpruned:.0%}).")
    else:
        lines.append(f"Trained {trained:,} steps. Pruning saved none.")
    if best := standings.best:
        title = "The winner" if standings.winner else "The best so far"
        step = next(step for step, value in best.curve.evaluations.items() if value == best.score)
        when = f" at step {step}" if step < best.curve.step else ""
        lines.append(f"{title} is {best.run}, with {best.curve.monitor} {best.score:.4g}{when}.")
    return lines


def as_json(standing: Standing, standings: Standings) -> dict[str, Any]:
    """Return what `status --json` adds to the status of a trial's run."""
    return {
        "trial": standing.trial.number,
        "values": standing.trial.values,
        "state": state_of(standing),
        "rung": standing.rung.number,
        "rungs": len(standings.rungs),
        "score": standing.score,
        "rank": standings.trials.index(standing) + 1,
        "winner": standing is standings.winner,
    }
