"""This module does `report`: it writes one page, or one picture, that needs no other file."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from markupsafe import Markup

from harness.config.settings import Settings
from harness.evidence import pages, tables
from harness.evidence.reports import charts, curves, gallery
from harness.evidence.reports.charts import Drawn
from harness.record import status
from harness.record.folder import RunFolder
from harness.runtime import console, files
from harness.runtime.errors import InputError

_BADGES = {"state": ("running", "finished", "stopped", "failed", "crashed"), "seam": tuple(charts.VERDICTS)}


def write(folders: Sequence[RunFolder], output: Path) -> None:
    """Write the report of these runs, as a picture if `output` ends in .png and otherwise as HTML."""
    names = tables.labels([str(folder) for folder in folders])
    runs = [
        Drawn(name, status.of(folder), curves.read(folder.metrics)) for name, folder in zip(names, folders, strict=True)
    ]
    picture = io.BytesIO()
    as_png = output.suffix.lower() == ".png"
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {} if as_png else {"Creator": None, "Date": None, "Format": None, "Type": None}
        charts.figure(runs).savefig(picture, format="png" if as_png else "svg", dpi=130, metadata=metadata)
    output.parent.mkdir(parents=True, exist_ok=True)
    content = picture.getvalue() if as_png else _page(folders, runs, picture.getvalue().decode()).encode()
    files.write_whole(output, content)


def _settings_or_nothing(folder: RunFolder) -> Settings:
    """Return a run's settings. A damaged config gets a warning, so that it does not cost the other runs' report."""
    try:
        return folder.settings(one_of_many=True)
    except InputError as problem:
        console.warn(str(problem))
        return {}


def _page(folders: Sequence[RunFolder], runs: Sequence[Drawn], svg: str) -> str:
    """Return the HTML page, with the chart `svg` inside it."""
    names = [run.label for run in runs]
    ranked = sorted(runs, key=lambda run: status.rank(run.status))
    settings = tables.differing([_settings_or_nothing(folder) for folder in folders], names)
    if len(settings[0]) > len(settings) > 1:  # a sweep has many runs and few settings
        settings = [list(row) for row in zip(["run", *names], *settings[1:], strict=True)]
    return pages.render(
        Path(__file__).with_name("report.html.jinja"),
        title=names[0] if len(runs) == 1 else console.count(len(runs), "run"),
        runs=runs,
        seams=[attempt["seam"] for run in runs for attempt in run.status["attempts"] if attempt["seam"]],
        summary=tables.runs([run.status for run in ranked], [run.label for run in ranked]),
        settings=settings,
        seeds=tables.over_seeds([run.status for run in runs]),
        svg=Markup(svg[svg.index("<svg") :]),
        galleries=[gallery.of(folder, only_last=len(folders) > 1) for folder in folders],
        badges=_BADGES,
        attempts=tables.attempts,
        count=console.count,
        some=console.some,
    )
