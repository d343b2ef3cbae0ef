"""This module writes the errors page: one HTML file that needs no other, and that runs no script."""

import dataclasses
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from harness.evidence import pages
from harness.evidence.errors import confusion, views
from harness.evidence.errors.tally import Tally
from harness.runtime import console, files
from harness.runtime.errors import InputError
from harness.training.build import Parts

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_MOST_POINTS = 4000
_MOST_NUMBERS = 6  # of a sample's quantities


def write(parts: Parts, split: str | None, title: str, output: Path) -> None:
    """Evaluate the model in `parts` on a split, and write the page. By default that is the validation split."""
    available = [name for name in ("val", "test", "train") if name in parts.data.named]
    split = split or available[0]
    if split not in available:
        raise InputError(f"This data has no {_SPLIT_NAMES[split]} split. Give --split {' or '.join(available)}.")
    tally = Tally()
    observer: Any = tally
    evaluator = dataclasses.replace(parts.evaluator({"": parts.task_module}), objects=observer)
    metrics = evaluator.on(split)
    content = _render(parts, split, title, tally, metrics)
    output.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(output, content.encode())


def _render(parts: Parts, split: str, title: str, tally: Tally, metrics: Mapping[str, float]) -> str:
    """Fill in the template. It escapes every value, so the user's names and cells cannot become markup."""
    names = parts.data.classes or []
    matrix = confusion.matrix(tally.confusion, names) if tally.confusion else None
    return pages.render(
        Path(__file__).with_name("errors.html.jinja"),
        title=title,
        tally=tally,
        summary=_summary(tally, _SPLIT_NAMES[split]),
        metrics=metrics,
        matrix=matrix,
        upright=matrix is not None and sum(map(len, matrix.names)) > 60,
        classes=confusion.scores(tally.confusion, names),
        unit="label" if tally.kind == "positions" else "sample",
        chart=_chart(*tally.quantities()) if tally.kind == "quantities" else None,
        order=_order(tally),
        shown=views.of_worst(tally, parts, split),
        name_of=lambda label: confusion.name_of(label, names),
        percent=lambda share: "n/a" if share is None else f"{share:.1%}",
        numbers=_numbers,
    )


def _summary(tally: Tally, split: str) -> str:
    """Return the sentence at the top of the page."""
    samples = console.count(tally.count, f"{split} sample")
    if tally.kind == "quantities":
        true, predicted = tally.quantities()
        errors = np.abs(predicted - true)
        rmse = np.sqrt(np.square(errors).mean())
        return f"On {samples}, the RMSE is {_number(rmse)} and the MAE {_number(errors.mean())}."
    total = tally.confusion.total()
    if not total:
        return f"{samples} evaluated."
    wrong = sum(count for (true, predicted), count in tally.confusion.items() if true != predicted)
    if tally.kind == "positions":
        return f"Wrong on {wrong:,} of {console.count(total, 'label')} in {samples} ({wrong / total:.1%})."
    return f"Wrong on {wrong:,} of {console.count(total, f'{split} sample')} ({wrong / total:.1%})."


def _order(tally: Tally) -> str:
    """Return a sentence that says by what the worst samples are ranked."""
    if tally.kind == "quantities":
        return "The largest errors come first."
    if tally.kind != "classes":
        return "The samples with the highest mean cross-entropy come first."
    if all(sample.share_wrong for sample in tally.worst):
        return "The mistakes that give the true class the least probability come first."
    return "Any mistakes come first, and then the right answers of which the model is least sure."


def _number(value: float) -> str:
    """Return a number with five significant digits, or all digits before the point if it has more."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:,.5g}"


def _numbers(values: Sequence[float]) -> str:
    return console.some(map(_number, values), _MOST_NUMBERS)


def _chart(true: np.ndarray, predicted: np.ndarray) -> Markup | None:
    """Draw predicted against true values as SVG, or return None if none is finite."""
    import matplotlib  # only quantities need it, and it takes a while to import
    from matplotlib.figure import Figure

    from harness.evidence.reports import charts

    finite = np.flatnonzero(np.isfinite(true) & np.isfinite(predicted))
    if not len(finite):
        return None
    drawn = finite
    if len(finite) > _MOST_POINTS:  # an even sample shows the shape, and would miss the outliers
        evenly = finite[np.linspace(0, len(finite) - 1, _MOST_POINTS).astype(int)]
        outliers = finite[np.abs(predicted[finite] - true[finite]).argsort()[-100:]]
        drawn = np.union1d(evenly, outliers)
    picture = io.StringIO()
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure = Figure(figsize=(5.4, 5.2), layout="constrained")
        axes = figure.subplots()
        ends = [min(true[drawn].min(), predicted[drawn].min()), max(true[drawn].max(), predicted[drawn].max())]
        axes.plot(ends, ends, color="#8c959f", linewidth=1, label="predicted = true")
        axes.plot(true[drawn], predicted[drawn], "o", color="#0969da", markersize=4, alpha=0.55, markeredgewidth=0)
        axes.set(xlabel="true", ylabel="predicted", aspect="equal")
        if len(drawn) < len(true):
            axes.set_title(f"{len(drawn):,} of {len(true):,} values")
        axes.legend(loc="upper left")
        figure.savefig(picture, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = picture.getvalue()
    return Markup(svg[svg.index("<svg") :])
