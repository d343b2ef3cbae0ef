"""A manifest's values are checked here. Its checksum cannot vouch for them if someone edited it and sealed it again."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from harness.config.settings import fault_in_shape
from harness.runtime import shapes
from harness.runtime.shapes import count, dict_of, list_of, mapping, number, or_null, record, text

BEST = record(
    {
        "monitor": text,
        "mode": shapes.one_of("min", "max"),
        "value": lambda value: number(value) and math.isfinite(value),
        "step": count,
    }
)


def _digest(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


CURVE = record({"since": count, "digest": _digest}, {"with_own_row": _digest})

_SCORES = dict_of(number)
_FILE = record({"bytes": count, "checksum": text})
_FROZEN_FILES = record({"parity.safetensors": _FILE, **{f"stripe-{number}.safetensors": _FILE for number in range(8)}})
_SPANS = list_of(lambda span: list_of(count)(span) and len(span) == 3)
_NEXT_BATCH = record({"value": record({"signature": shapes.sequence}), "tensors": mapping})
_DESCRIPTION = record(
    {},
    {
        "shape": or_null(list_of(count)),
        "outputs": or_null(count),
        "classes": or_null(shapes.sequence),
        "target_scale": or_null(list_of(number)),
        "encoding": or_null(dict_of(mapping)),
        "table": or_null(record({"target": text, "target_unit": text, "missing": list_of(text)})),
        "image": or_null(record({"resize": count, "size": count, "mean": list_of(number), "std": list_of(number)})),
    },
)
_MANIFEST = {
    "step": count,
    "epoch": count,
    "offset": count,
    "origin": lambda value: dict_of(count)(value) and value.keys() == {"step", "epoch", "offset"},
    "attempt": count,
    "notes": mapping,
    "kinds": dict_of(text),
    "state": mapping,
    "tensors": dict_of(record({"dtype": text, "shape": list_of(count), "checksum": text})),
    "on_host": list_of(text),
    "non_finite": list_of(text),
    "replaced": list_of(text),
    "files": dict_of(_FILE),
    "frozen": dict_of(record({"files": _FROZEN_FILES, "tensors": list_of(text)})),
    "shards": list_of(record({"rows": _SPANS, "tensors": list_of(text)})),
}
_NOTES = {
    "run": or_null(text),
    "recipe": lambda value: mapping(value) and not fault_in_shape(value),
    "curve": or_null(CURVE),
    "media": count,
    "scores": _SCORES,
    "best": or_null(BEST),
    "since_best": count,
    "loss": or_null(number),
    "epoch": or_null(
        record({"step": or_null(count), "loss": number, "losses": count, "seconds": number, "scores": _SCORES})
    ),
    "data": mapping,
    "samples": dict_of(list_of(shapes.sequence)),
    "next_batches": list_of(or_null(_NEXT_BATCH)),
    "data_version": count,
    "buffers": dict_of(list_of(text)),
    "seed": or_null(shapes.integer),
    "optimizer": mapping,
    "scheduler": mapping,
    "description": or_null(_DESCRIPTION),
    "parent": or_null(record({}, {"step": count, "digest": text})),
    "left_early": or_null(count),
    "own_batches": shapes.flag,
    "epoch_begun": shapes.flag,
    "changed_after_loop": shapes.flag,
    "loaders": mapping,
    "constructed": dict_of(mapping),
}


def wrong_keys(fields: Any) -> list[str]:
    """Return the keys of a parsed manifest, those of its notes included, whose values no release has written."""
    if not mapping(fields):
        return ["its top level"]
    wrong = shapes.wrong_keys(fields, _MANIFEST)
    if mapping(fields.get("notes")):
        wrong += [f"notes.{key}" for key in shapes.wrong_keys(fields["notes"], _NOTES)]
    return wrong


def row_count(shape: Sequence[int]) -> int:
    """Return how many rows a tensor has. A scalar counts as one row."""
    return shape[0] if shape else 1


def fault_in_cover(spans: Iterable[Sequence[int]], shape: Sequence[int]) -> str | None:
    """Say how spans of rows, each a start and a stop, fail to cover a tensor exactly once, or return None."""
    rows = row_count(shape)
    reached = 0
    for start, stop in sorted((start, stop) for start, stop in spans if start < stop):
        if start != reached:
            return f"lack row {reached}" if start > reached else f"hold row {start} twice"
        reached = stop
    if reached != rows:
        return f"lack row {reached}" if reached < rows else f"have {reached} rows instead of {rows}"
    return None
