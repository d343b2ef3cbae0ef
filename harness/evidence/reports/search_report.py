"""This module does `report` for a search: it writes one page, or one picture, that needs no other file."""

import io
import warnings
from collections import Counter
from pathlib import Path

import matplotlib
from markupsafe import Markup

from harness.evidence import pages, search_tables
from harness.evidence.reports import charts, search_chart
from harness.record.search.halving import Standings
from harness.runtime import console, files


def write(standings: Standings, title: str, output: Path) -> None:
    """Write the report of a search, as a picture if `output` ends in .png and otherwise as HTML."""
    picture = io.BytesIO()
    as_png = output.suffix.lower() == ".png"
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {} if as_png else {"Creator": None, "Date": None, "Format": None, "Type": None}
        search_chart.figure(standings).savefig(picture, format="png" if as_png else "svg", dpi=130, metadata=metadata)
    output.parent.mkdir(parents=True, exist_ok=True)
    content = picture.getvalue() if as_png else _page(standings, title, picture.getvalue().decode()).encode()
    files.write_whole(output, content)


def _page(standings: Standings, title: str, svg: str) -> str:
    """Return the HTML page, with the chart `svg` inside it."""
    attempts = [attempt for standing in standings.trials for attempt in standing.run.history()]
    return pages.render(
        Path(__file__).with_name("search_report.html.jinja"),
        title=title,
        standings=standings,
        summary=search_tables.summary(standings),
        trials=search_tables.trials(standings),
        seams=Counter(attempt.seam.verdict for attempt in attempts if attempt.seam),
        svg=Markup(svg[svg.index("<svg") :]),
        count=console.count,
    )
