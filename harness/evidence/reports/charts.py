"""This module draws the curves of one run or several, with their seams and checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from harness.evidence.reports.curves import Curves, Series
from harness.metrics import keys
from harness.record.status import Status, rank
from harness.runtime import console

POINTS = 1200  # the most that a curve is drawn with
GREY_POINTS = 100
MOST_NAMED = 24  # runs
GREY = "#d0d7de"
VERDICTS = {"exact": "#1a7f37", "restored": "#0969da", "close": "#bf8700", "broken": "#cf222e"}
COLOURS = ("#24292f", "#e16f24", "#8250df", "#1b7c83", "#bf3989", "#6e7781", "#4d8f00", "#953800")
STYLE: Any = {
    "font.size": 9.5,
    "text.parse_math": False,  # a run's name is text, whatever dollar signs it has
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10.5,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
}
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Drawn:
    """A Drawn is a run as the chart needs it: its label in the legend, its status and its curves."""

    label: str
    status: Status
    curves: Curves


def figure(runs: Sequence[Drawn]) -> Figure:
    """Draw the training loss above a grid of smaller panels. In a large sweep, all but the best runs are grey."""
    panels = _panels(runs)
    others: Sequence[Drawn] = []
    if len(runs) > MOST_NAMED:
        ranked = sorted(runs, key=lambda run: rank(run.status))
        runs = ranked[: len(COLOURS)]
        others = ranked[len(COLOURS) :]
    columns = max(1, min(3, len(panels) - 1))
    rows = math.ceil((len(panels) - 1) / columns)
    drawing = Figure(figsize=(11, 4.2 + 2.4 * rows + 0.07 * len(runs)), layout="constrained")
    grid = drawing.add_gridspec(1 + rows, columns, height_ratios=[1.7, *[1] * rows])
    for index, (title, shown) in enumerate(panels.items()):
        place = grid[1 + (index - 1) // columns, (index - 1) % columns] if index else grid[0, :]
        axes = drawing.add_subplot(place)
        _background(axes, shown, others)
        _panel(axes, title, shown, runs, main=not index)
    _legend(drawing, runs, len(others))
    return drawing


def _panels(runs: Sequence[Drawn]) -> dict[str, list[str]]:
    """Return the keys to draw, by panel title: the training loss, up to five evaluated metrics, and the rate."""
    names = list(dict.fromkeys(key for run in runs for key in run.curves.series))
    metrics: dict[str, list[str]] = {}
    for key in filter(keys.is_evaluation, names):
        title = key.partition("/")[2].replace("_", " ").capitalize()
        metrics.setdefault(title, []).append(key)
    losses = [key for key in names if keys.is_loss(key)] + metrics.pop("Training loss", [])
    panels = {"Training loss": losses, **dict(list(metrics.items())[:5])}
    if keys.LR in names:
        panels["Learning rate"] = [keys.LR]
    return panels


def _background(axes: Any, names: list[str], runs: Sequence[Drawn]) -> None:
    """Draw these keys of the runs that have no colour of their own, as thin grey lines."""
    curves = [run.curves.series[key] for run in runs for key in names if key in run.curves.series]
    lines = [np.column_stack(_means(series, _bin_starts(series, GREY_POINTS))) for series in curves]
    if lines:
        axes.add_collection(LineCollection(lines, colors=GREY, lw=0.6, rasterized=True))
        axes.plot(*np.array([line[-1] for line in lines]).T, ".", color=GREY, ms=2, rasterized=True)


def _bin_starts(series: Series, count: int) -> np.ndarray:
    """Split a series into at most `count` bins of equal length, and return the index at which each begins."""
    return np.unique(np.linspace(0, len(series.steps), count, endpoint=False).astype(int))


def _means(series: Series, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean step and the mean value of each bin."""
    sizes = np.diff(starts, append=len(series.steps))
    return np.add.reduceat(series.steps, starts) / sizes, np.add.reduceat(series.values, starts) / sizes


def _panel(axes: Any, title: str, names: list[str], runs: Sequence[Drawn], main: bool) -> None:
    """Draw the keys `names` of every run, and the seams. The `main` panel also marks the kept checkpoints."""
    axes.set_title(console.plain(names[0] if len(names) == 1 and keys.is_evaluation(names[0]) else title))
    lowest = np.inf
    highest = -np.inf
    for number, run in enumerate(runs):
        for index, key in enumerate(names):
            if series := run.curves.series.get(key):
                colour = COLOURS[(number if len(runs) > 1 else index) % len(COLOURS)]
                dashes = _DASHES[(index if len(runs) > 1 else 0) % len(_DASHES)]
                _line(axes, series, colour, dashes, smooth=main)
                lowest = min(lowest, series.values.min())
                highest = max(highest, series.values.max())
        for verdict, colour in VERDICTS.items():
            steps = [attempt["start_step"] for attempt in run.status["attempts"] if attempt["seam"] == verdict]
            axes.vlines(
                steps, 0, 1, colour, "--", lw=1.1, alpha=0.9 if main else 0.35, transform=axes.get_xaxis_transform()
            )
        if main:
            kept = run.status["checkpoints"]
            colour = COLOURS[number % len(COLOURS)]
            axes.plot(
                kept, [0] * len(kept), "^", color=colour, ms=6, clip_on=False, transform=axes.get_xaxis_transform()
            )
    if len(names) > 1:
        styles = [(COLOURS[0], _DASHES[i % 4]) if len(runs) > 1 else (COLOURS[i % 8], "-") for i in range(len(names))]
        handles = [Line2D([], [], color=colour, ls=dashes) for colour, dashes in styles]
        axes.legend(handles, [f" {console.plain(key)}" for key in names], fontsize=8.5)
    if lowest > 0 and highest > 30 * lowest and any("loss" in key for key in names):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.4g}")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    axes.xaxis.set_major_locator(MaxNLocator(10 if main else 4, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("step", color="#57606a")


def _line(axes: Any, series: Series, colour: str, dashes: str, smooth: bool) -> None:
    """Draw one series. A long one is drawn as the means of bins, inside a band from lowest to highest value."""
    steps = series.steps
    values = series.values
    if len(steps) > (POINTS // 3 if smooth else POINTS):
        # Each point stands for a bin of steps: its mean, inside a band that hides no spike.
        starts = _bin_starts(series, POINTS // 3)
        low = np.minimum.reduceat(values, starts)
        high = np.maximum.reduceat(values, starts)
        steps, values = _means(series, starts)
        axes.fill_between(steps, low, high, color=colour, alpha=0.16, lw=0)
    axes.plot(steps, values, dashes, color=colour, lw=1.3, marker="o" if len(steps) <= 30 else None, ms=3)


def _legend(drawing: Figure, runs: Sequence[Drawn], others: int) -> None:
    """Add the legend of runs, seams and checkpoints below the panels. `others` counts the grey runs."""
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    entries = [
        (f" {console.plain(run.label)}", Line2D([], [], color=COLOURS[n % len(COLOURS)])) for n, run in enumerate(runs)
    ]
    if others:
        entries.append((console.count(others, "other run"), Line2D([], [], color=GREY)))
    seen = {attempt["seam"] for run in runs for attempt in run.status["attempts"]}
    for verdict, colour in VERDICTS.items():
        if verdict in seen:
            entries.append((f"seam: {verdict}", Line2D([], [], color=colour, ls="--")))
    entries.append(("kept checkpoint", Line2D([], [], color=COLOURS[0], marker="^", ls="")))
    labels, handles = zip(*entries, strict=True)
    fitting_columns = 130 // (8 + max(map(len, labels)))  # the figure is about 130 characters wide
    drawing.legend(handles, labels, loc="outside lower center", ncols=max(1, min(5, fitting_columns)))
