"""This module draws a search: its validation curves with the pruned ones faint, and each setting against the score."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from harness.config.settings import show
from harness.record.search.halving import Standing, Standings
from harness.runtime import console

COLUMNS = 3
_KINDS: dict[str, dict[str, Any]] = {  # how each kind of trial is drawn
    "best": {"color": "#1a7f37", "alpha": 1.0, "zorder": 4, "lw": 2.2, "ms": 9, "marker": "*"},
    "not pruned": {"color": "#0969da", "alpha": 0.9, "zorder": 3, "lw": 1.3, "ms": 5, "marker": "o"},
    "pruned": {"color": "#6e7781", "alpha": 0.35, "zorder": 2, "lw": 0.9, "ms": 4, "marker": "o"},
    "diverged or failed": {"color": "#cf222e", "alpha": 0.6, "zorder": 2, "lw": 0.9, "ms": 6, "marker": "x"},
}


def figure(standings: Standings) -> Figure:
    """Draw the trials' curves above a grid with one panel for each searched setting."""
    space = standings.plan.space
    best = standings.best
    trials = [(standing, _kind(standing, best)) for standing in standings.trials]
    metric = console.plain(standings.monitor or "score")
    columns = min(COLUMNS, len(space))
    rows = math.ceil(len(space) / columns)
    drawing = Figure(figsize=(11, 4.2 + 2.6 * rows), layout="constrained")
    grid = drawing.add_gridspec(1 + rows, columns, height_ratios=[1.6, *[1] * rows])
    _curves(drawing.add_subplot(grid[0, :]), trials, metric)
    for index, (key, dimension) in enumerate(space.items()):
        axes = drawing.add_subplot(grid[1 + index // columns, index % columns])
        _setting(axes, key, dimension, trials, metric)
    kinds = [kind for kind in _KINDS if any(kind == drawn for _, drawn in trials)]
    labels = [f"best: {best.trial.name}" if best and kind == "best" else kind for kind in kinds]
    drawing.legend([Line2D([], [], **_KINDS[kind]) for kind in kinds], labels, loc="outside lower center", ncols=4)
    return drawing


def _kind(standing: Standing, best: Standing | None) -> str:
    if standing is best:
        return "best"
    if standing.state in ("diverged", "failed"):
        return "diverged or failed"
    return "pruned" if standing.state == "pruned" else "not pruned"


def _curves(axes: Any, trials: Sequence[tuple[Standing, str]], metric: str) -> None:
    """Draw each trial's validation curve over the part of its length, since trials may differ in their steps."""
    axes.set_title(metric)
    drawn: list[float] = []
    for standing, kind in trials:
        curve = standing.curve
        points = {step: value for step, value in curve.evaluations.items() if value is not None}
        length = max(1, curve.total_steps - curve.first_step)
        parts = [(step - curve.first_step) / length for step in points]
        if points:
            axes.plot(parts, list(points.values()), markevery=[-1], **_KINDS[kind])
            drawn += points.values()
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0%}")
    axes.set_xlabel("part of the trial's length", color="#57606a")
    _scale_scores(axes, drawn)


def _setting(axes: Any, key: str, dimension: str, trials: Sequence[tuple[Standing, str]], metric: str) -> None:
    """Draw each trial's score against its value of one setting. One that diverged is marked at the worse edge."""
    axes.set_title(console.plain(key))
    axes.set_ylabel(metric, color="#57606a")
    values = [standing.trial.values.get(key) for standing, _ in trials]
    are_numbers = all(type(value) in (int, float) for value in values)
    labels = [console.plain(show(value)) for value in values]
    positions: list[Any] = values
    if not are_numbers or (dimension.startswith("choice") and len(set(labels)) <= 8):
        ticks = sorted(set(labels), key=float if are_numbers else str)
        positions = [ticks.index(label) for label in labels]
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif dimension.startswith("tag(log"):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    scores = []
    is_higher_better = any(standing.curve.mode == "max" for standing, _ in trials)
    worse_edge = 0 if is_higher_better else 1
    for position, (standing, kind) in zip(positions, trials, strict=True):
        style = {**_KINDS[kind], "ls": ""}
        if kind == "diverged or failed":
            axes.plot([position], [worse_edge], clip_on=False, transform=axes.get_xaxis_transform(), **style)
        elif standing.score is not None:
            axes.plot([position], [standing.score], **style)
            scores.append(standing.score)
    _scale_scores(axes, scores)


def _scale_scores(axes: Any, scores: Sequence[float]) -> None:
    """Use a log scale if the scores span so much that the good ones could not be told apart."""
    if scores and 0 < 30 * min(scores) < max(scores):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.4g}")
