"""Small checks tell whether a value that was read from a file has the shape that its readers rely on.

pydantic could do this, but importing it would take longer than `status` does for a hundred runs.
"""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

Shape = Callable[[Any], bool]

_LARGEST = 2**63  # a larger integer would overflow NumPy's arrays, or a float


def text(value: Any) -> bool:
    return type(value) is str


def flag(value: Any) -> bool:
    return type(value) is bool


def integer(value: Any) -> bool:
    return type(value) is int


def count(value: Any) -> bool:
    """Accept a whole number from zero, such as a step."""
    return type(value) is int and 0 <= value < _LARGEST


def number(value: Any) -> bool:
    """Accept a float, or an integer of a size that arithmetic with floats can take."""
    return type(value) is float or (type(value) is int and abs(value) < _LARGEST)


def mapping(value: Any) -> bool:
    return type(value) is dict


def sequence(value: Any) -> bool:
    return type(value) is list


def moment(value: Any) -> bool:
    """Accept an ISO time that has a zone. One without cannot be compared with the others."""
    try:
        return datetime.datetime.fromisoformat(value).tzinfo is not None
    except (TypeError, ValueError):
        return False


def file_name(value: Any) -> bool:
    """Accept the name of a file, without a folder."""
    return type(value) is str and value not in ("", ".", "..") and not any(mark in value for mark in "/\\\0")


def one_of(*choices: str) -> Shape:
    """Return a shape that accepts only these words."""
    return lambda value: value in choices


def or_null(shape: Shape) -> Shape:
    """Return a shape that also accepts None."""
    return lambda value: value is None or shape(value)


def list_of(shape: Shape) -> Shape:
    """Return a shape for a list whose items all have `shape`."""
    return lambda value: type(value) is list and all(map(shape, value))


def dict_of(shape: Shape) -> Shape:
    """Return a shape for a dict whose values all have `shape`."""
    return lambda value: type(value) is dict and all(map(shape, value.values()))


def record(required: Mapping[str, Shape], optional: Mapping[str, Shape] | None = None) -> Shape:
    """Return a shape for a dict with known keys. Further keys are accepted, since a later release may add some."""
    known = {**required, **(optional or {})}
    return lambda value: type(value) is dict and required.keys() <= value.keys() and not wrong_keys(value, known)


def wrong_keys(value: Mapping[str, Any], shapes: Mapping[str, Shape]) -> list[str]:
    """Return the keys that `value` has, and under which it holds something of another shape than `shapes` gives."""
    return [key for key, shape in shapes.items() if key in value and not shape(value[key])]
