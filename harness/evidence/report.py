"""`report`: one page, or one picture, that needs no other file."""

import html
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from harness.evidence import charts, curves, status, tables
from harness.evidence.charts import Drawn
from harness.run.folder import RunFolder
from harness.runtime import console, files

_BADGES = {"state": ("running", "finished", "stopped", "failed", "crashed"), "seam": tuple(charts.VERDICTS)}


def write(folders: Sequence[RunFolder], output: Path) -> None:
    names = tables.labels([str(folder) for folder in folders])
    runs = [Drawn(name, status.of(one), curves.read(one.metrics)) for name, one in zip(names, folders, strict=True)]
    picture, as_png = io.BytesIO(), output.suffix.lower() == ".png"
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {} if as_png else {"Creator": None, "Date": None, "Format": None, "Type": None}
        charts.figure(runs).savefig(picture, format="png" if as_png else "svg", dpi=130, metadata=metadata)
    output.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(
        output, picture.getvalue() if as_png else _page(folders, runs, picture.getvalue().decode()).encode()
    )


def _page(folders: Sequence[RunFolder], runs: Sequence[Drawn], svg: str) -> str:
    names, statuses = [run.label for run in runs], [run.status for run in runs]
    title = _text(names[0] if len(runs) == 1 else console.count(len(runs), "run"))
    ranked = sorted(runs, key=lambda run: status.rank(run.status))
    body = [
        f"<h1>{title}</h1>",
        _verdict(statuses),
        _table(tables.runs([run.status for run in ranked], [run.label for run in ranked])),
        f"<figure>{svg[svg.index('<svg') :]}</figure>",
    ]
    if len(runs) > 1:
        body += [
            "<h2>Settings that differ</h2>",
            _settings(tables.differing([one.settings() for one in folders], names)),
        ]
    for run in runs:
        kept = console.some(map(str, run.status["checkpoints"]), 40) or "none"
        heading = "Attempts" if len(runs) == 1 else f"Attempts of {_text(run.label)}"
        body += [
            f"<h2>{heading}</h2>",
            _table(tables.attempts(run.status)),
            f'<p class="aside">Checkpoints kept: {kept}.</p>',
        ]
    style = Path(__file__).with_name("report.css").read_text()
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>\n{style}</style>\n<main>\n" + "\n".join(body) + "\n</main>\n</html>\n"
    )


def _settings(table: tables.Table) -> str:
    if len(table) == 1:
        return "<p>None.</p>"
    wide = len(table[0]) > len(table)  # a sweep has many runs and few settings
    return _table([list(row) for row in zip(["run", *table[0][1:]], *table[1:], strict=True)] if wide else table)


def _verdict(statuses: Sequence[status.Status]) -> str:
    seams = [attempt["seam"] for one in statuses for attempt in one["attempts"] if attempt["seam"]]
    if broken := seams.count("broken"):
        return f'<p class="verdict broken">Broken: {broken} of {console.count(len(seams), "seam")}.</p>'
    if not seams:
        return '<p class="verdict restored">Never resumed, so there is no seam.</p>'
    often = "once" if len(seams) == 1 else console.count(len(seams), "time")
    return f'<p class="verdict exact">Resumed {often}, and no seam is broken.</p>'


def _table(table: tables.Table) -> str:
    def cell(heading: str, value: str) -> str:
        badge = value in _BADGES.get(heading, ())
        return f'<td><span class="badge {value}">{value}</span></td>' if badge else f"<td>{_text(value)}</td>"

    head = "".join(f"<th>{_text(heading)}</th>" for heading in table[0])
    rows = "\n".join(f"<tr>{''.join(map(cell, table[0], row))}</tr>" for row in table[1:])
    return f'<div class="scroll"><table>\n<tr>{head}</tr>\n{rows}\n</table></div>'


def _text(value: str) -> str:
    return html.escape(console.plain(value))
