"""This module chooses the pictures, texts and histograms that a report shows, and prepares them for its page."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import PIL.Image

from harness.metrics import media_index
from harness.metrics.media_index import Entry
from harness.record.folder import RunFolder

MOST_NAMES = 40
MOST_STEPS = {"image": 8, "histogram": 8, "text": 4}  # of one name
LARGEST_SIDE = 768  # in pixels; a larger picture is scaled down, so that the page stays small
LONGEST_TEXT = 4000


@dataclass(frozen=True)
class Strip:
    """A Strip shows what was logged under one name, at a few steps from the first to the last."""

    name: str
    kind: str
    logged: int  # at how many steps in all
    frames: list[dict[str, Any]]  # each has its `step`, and what the template needs for its kind


@dataclass(frozen=True)
class Gallery:
    """A Gallery holds one run's strips, and the names that the page has no room for."""

    strips: list[Strip]
    left_out: list[str]


def of(folder: RunFolder, only_last: bool) -> Gallery:
    """Return a run's gallery. With `only_last`, each strip has just its last step, as suits a page of many runs."""
    series: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in filter(None, media_index.read(folder.media_index)):
        series[entry.kind, entry.name].append(entry)
    # Histograms come last, since there is often one for each layer.
    ordered = sorted(series.values(), key=lambda entries: entries[0].kind == "histogram")
    strips = [_strip(folder, entries, only_last) for entries in ordered[:MOST_NAMES]]
    return Gallery(strips, [entries[0].name for entries in ordered[MOST_NAMES:]])


def _strip(folder: RunFolder, entries: Sequence[Entry], only_last: bool) -> Strip:
    kind = entries[0].kind
    shown = _spread(entries, 1 if only_last else MOST_STEPS[kind])
    if kind == "image":
        frames = [_picture(folder, entry) for entry in shown]
    elif kind == "text":
        frames = [_text(entry) for entry in shown]
    else:
        low = min(entry.content["edges"][0] for entry in shown)
        high = max(entry.content["edges"][-1] for entry in shown)
        frames = [_histogram(entry, low, high) for entry in shown]
    return Strip(entries[0].name, kind, len(entries), frames)


def _spread(entries: Sequence[Entry], most: int) -> Sequence[Entry]:
    """Return at most so many entries, evenly spaced, and ending with the last."""
    if len(entries) <= most or most == 1:
        return entries[-most:]
    return [entries[round(number * (len(entries) - 1) / (most - 1))] for number in range(most)]


def _picture(folder: RunFolder, entry: Entry) -> dict[str, Any]:
    """Return a picture's frame. Its `source` is a data URL, or None if the file is missing or damaged."""
    png = media_index.picture(folder.media, entry)
    side = max(entry.content["width"], entry.content["height"])
    if png and side > LARGEST_SIDE:
        png = _scaled_down(png)
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}" if png else None
    return {"step": entry.step, "source": source, "is_small": side < 200}


def _scaled_down(png: bytes) -> bytes | None:
    smaller = io.BytesIO()
    try:
        with PIL.Image.open(io.BytesIO(png), formats=["PNG"]) as picture:
            picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
            picture.save(smaller, "PNG")
    except (OSError, PIL.Image.DecompressionBombError):
        return None
    return smaller.getvalue()


def _text(entry: Entry) -> dict[str, Any]:
    text = entry.content["text"]
    return {"step": entry.step, "text": text[:LONGEST_TEXT], "cut": max(0, len(text) - LONGEST_TEXT)}


def _histogram(entry: Entry, low: float, high: float) -> dict[str, Any]:
    """Return a histogram's frame: its outline in a box of 100 by 40, whose width spans `low` to `high`."""
    counts = entry.content["counts"]
    places = [100 * (edge - low) / (high - low or 1) for edge in entry.content["edges"]]
    tallest = max(*counts, 1)
    corners = [(places[0], 40.0)]
    for left, right, count in zip(places, places[1:], counts, strict=False):
        top = 40 - 39 * count / tallest
        corners += [(left, top), (right, top)]
    corners.append((places[-1], 40.0))
    return {
        "step": entry.step,
        "outline": " ".join(f"{x:.2f},{y:.1f}" for x, y in corners),
        "low": f"{low:.3g}",
        "high": f"{high:.3g}",
        "non_finite": entry.content["non_finite"],
    }
