"""Each event of attempts.jsonl is checked here, so that no reader meets a value of the wrong type."""

from typing import Any

from harness.checkpoint.manifest_shape import BEST, CURVE
from harness.metrics import rows
from harness.runtime import shapes
from harness.runtime.shapes import Shape, count, dict_of, flag, list_of, or_null, record, text

Event = dict[str, Any]


def _positive(value: Any) -> bool:
    return count(value) and value > 0


_NUMERICS: dict[str, Shape] = {
    **dict.fromkeys(("device", "precision", "strategy", "torch"), text),
    **dict.fromkeys(("ranks", "trainer.micro_batches", "trainer.threads"), _positive),
    **dict.fromkeys(("ipex", "trainer.channels_last", "trainer.compile", "trainer.deterministic"), flag),
}


def _numerics(value: Any) -> bool:
    if not shapes.mapping(value) or shapes.wrong_keys(value, _NUMERICS):
        return False
    return all(text(item) for key, item in value.items() if key.startswith("source of "))


_SCRIPT = record(
    {"words": lambda value: list_of(text)(value) and bool(value), "cwd": text},
    {"secrets": dict_of(text), "path": or_null(text), "number": or_null(count)},
)

# Without these keys an event means nothing.
_ESSENTIAL: dict[str, Shape] = {"event": text, "attempt": count, "step": count, "time": shapes.moment}
_ESSENTIAL_BY_KIND: dict[str, dict[str, Shape]] = {
    "plan": {"total_steps": or_null(count)},
    "code": {"code": or_null(shapes.file_name)},
    "seam": {"seam": text, "detail": text, "repeated": count},
    "end": {"state": shapes.one_of("finished", "stopped", "failed", "crashed")},
}
# An event still counts if one of these is damaged.
_DETAILS_BY_KIND: dict[str, dict[str, Shape]] = {
    "start": {
        **dict.fromkeys(("run", "hardware", "harness", "python", "git", "cwd", "launch"), or_null(text)),
        "device": text,
        "numerics": _numerics,
        "changed": list_of(text),
        "total_steps": or_null(count),
        "tensorboard": flag,
        "dirty": flag,
        "command": list_of(text),
        "ranks": _positive,
        "code": or_null(shapes.file_name),
        "script": or_null(_SCRIPT),
    },
    "end": {"cause": or_null(text), "best": or_null(BEST), "curve": or_null(CURVE), "non_finite": or_null(count)},
    "overlap": {"rows": list_of(rows.is_row), "batches": shapes.sequence, "state": or_null(shapes.mapping)},
}


def usable_part(event: Event | None) -> Event | None:
    """Return an event without its malformed details, or None if an essential key is missing or malformed."""
    if event is None or not _has_all(event, _ESSENTIAL):
        return None
    if not _has_all(event, _ESSENTIAL_BY_KIND.get(event["event"], {})):
        return None
    malformed = shapes.wrong_keys(event, _DETAILS_BY_KIND.get(event["event"], {}))
    return {key: value for key, value in event.items() if key not in malformed} if malformed else event


def _has_all(event: Event, required: dict[str, Shape]) -> bool:
    return required.keys() <= event.keys() and not shapes.wrong_keys(event, required)
