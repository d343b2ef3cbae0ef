"""Pack a long sequence, such as a replay buffer, into a few columns, and unpack it with every item's type.

Stored item by item, each small array would cost a manifest entry and a checksum. Packed, all values of one form share
one array, so time and space follow the bytes.

A column is a dict that holds a sequence of values. Its `form` says what they are. A column of containers holds their
lengths, and refers by number to the column of all their items, one after another. A `mixed` column refers to one
column for each form, and says for each value which that is. The last column is the whole sequence.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Column = dict[str, Any]
Form = tuple[Any, ...]  # the name of a form, then what its values must share, such as a dtype

MAX_DEPTH = 16  # what lies deeper is left to the caller, whose own limit stops a container that holds itself
_NUMBERS = {"bool": "|b1", "int": "<i8", "float": "<f8"}
_OTHER = ("other",)


def is_namedtuple(value: Any) -> bool:
    """Return whether a value was made by a class from `collections.namedtuple` or `typing.NamedTuple`."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def namedtuple_class(name: str, fields: Sequence[str]) -> type[tuple[Any, ...]]:
    """Return the newest namedtuple class in this process that has this name and these fields, or else a new one.

    Nothing is imported, so a checkpoint cannot make its reader run code.
    """
    matches = []
    waiting: list[Any] = [tuple]
    for base in waiting:
        subclasses = type.__subclasses__(base)
        waiting += subclasses
        matches += [cls for cls in subclasses if cls.__name__ == name and getattr(cls, "_fields", 0) == tuple(fields)]
    return matches[-1] if matches else collections.namedtuple(name, fields, rename=True)


def pack(values: Iterable[Any]) -> list[Column]:
    """Return the columns that hold the values. Those that have no packed form stay as they are, in a column `other`."""
    columns: list[Column] = []
    _add_column(list(values), columns, 0)
    return columns


def _add_column(values: list[Any], columns: list[Column], depth: int) -> int:
    """Append the column of these values, after the columns that it refers to, and return its number."""
    numbers: dict[Form, int] = {}
    which = [numbers.setdefault(_form_of(value), len(numbers)) for value in values]
    if not values or depth > MAX_DEPTH:
        columns.append(_column_of(_OTHER, values, columns, depth))
    elif len(numbers) == 1:
        columns.append(_column_of(next(iter(numbers)), values, columns, depth))
    else:
        groups: list[list[Any]] = [[] for _ in numbers]
        for number, value in zip(which, values, strict=True):
            groups[number].append(value)
        parts = []
        for form, group in zip(numbers, groups, strict=True):
            columns.append(_column_of(form, group, columns, depth))
            parts.append(len(columns) - 1)
        columns.append({"form": "mixed", "parts": parts, "which": _counts(which)})
    return len(columns) - 1


def _form_of(value: Any) -> Form:
    form = _form_of_class(type(value))  # type: ignore[arg-type]
    name = form[0]
    if name in ("array", "scalar"):
        return (name, value.dtype, value.shape) if value.dtype.kind in "biufc" else _OTHER
    if name == "tensor":
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_meta)
        return (name, value.dtype, value.shape, value.device) if is_dense else _OTHER
    if name == "int" and not -(1 << 63) <= value < 1 << 63:
        return _OTHER
    return form


@functools.lru_cache(256)
def _form_of_class(cls: type) -> Form:
    if cls in (torch.Tensor, torch.nn.Parameter):
        return ("tensor",)
    if issubclass(cls, np.number | np.bool_):  # before float, since np.float64 is one
        return ("scalar",)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return ("namedtuple", cls.__name__, cls._fields)
    if issubclass(cls, Mapping) and not issubclass(cls, collections.Counter):
        return ("dict",)
    if issubclass(cls, np.ndarray):
        return ("array",)
    for base in (type(None), bool, int, float, str, bytes, tuple, list):
        if issubclass(cls, base):
            return (base.__name__,)
    return _OTHER


def _column_of(form: Form, values: list[Any], columns: list[Column], depth: int) -> Column:
    """Return the column of values that share a form. The columns of their items are appended to `columns`."""
    name = form[0]
    column: Column = {"form": name, "count": len(values)}
    if name in _NUMBERS:
        column["bytes"] = _bytes_of(np.array(values, _NUMBERS[name]))
    elif name in ("array", "scalar"):
        column.update(dtype=form[1].str, shape=list(form[2]), bytes=_bytes_of(np.array(values, form[1])))
    elif name == "tensor":
        with torch.no_grad():
            column["stacked"] = torch.stack(values)
    elif name in ("str", "bytes"):  # each distinct one is stored once, since the keys of dicts repeat
        numbers: dict[Any, int] = {}
        column["which"] = _counts([numbers.setdefault(value, len(numbers)) for value in values])
        texts = [text.encode(errors="surrogatepass") if name == "str" else text for text in numbers]
        column.update(
            lengths=_counts(map(len, texts)), bytes=_bytes_of(np.frombuffer(bytearray().join(texts), np.uint8))
        )
    elif name in ("tuple", "namedtuple", "list", "dict"):
        column["lengths"] = _counts(map(len, values))
        column["items"] = _add_column(list(itertools.chain.from_iterable(values)), columns, depth + 1)
        if name == "dict":  # whose items are its keys
            column["values"] = _add_column([item for value in values for item in value.values()], columns, depth + 1)
        if name == "namedtuple":
            column.update(name=form[1], fields=list(form[2]))
    elif name == "other":
        column["values"] = values
    return column


def _bytes_of(array: np.ndarray) -> torch.Tensor:
    """Return an array's bytes as a tensor, which a save does not copy again as it would an array."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def _counts(numbers: Iterable[int]) -> np.ndarray:
    """Return lengths or positions as an array, with one byte for each if that is enough."""
    array = np.fromiter(numbers, np.int64)
    return array.astype(np.uint8) if array.max(initial=0) < 256 else array


def unpack(columns: Sequence[Column]) -> list[Any]:
    """Return the values that `pack` turned into these columns. Each array and tensor has memory of its own."""
    unpacked: list[list[Any]] = []
    for column in columns:
        unpacked.append(_values_of(column, unpacked))
    return unpacked[-1]


def _values_of(column: Column, earlier: list[list[Any]]) -> list[Any]:
    form = column["form"]
    if form == "mixed":
        parts = [iter(earlier[number]) for number in column["parts"]]
        return [next(parts[number]) for number in column["which"].tolist()]
    if form == "NoneType":
        return [None] * column["count"]
    if form in _NUMBERS:
        return np.frombuffer(column["bytes"].numpy(), _NUMBERS[form]).tolist()
    if form in ("array", "scalar"):
        shape = (column["count"], *column["shape"])
        stacked = np.frombuffer(column["bytes"].numpy(), column["dtype"]).reshape(shape)
        return list(stacked) if form == "scalar" else [np.array(row, stacked.dtype) for row in stacked]
    if form == "tensor":
        return [row.clone() for row in column["stacked"].unbind()]
    if form == "other":
        return column["values"]
    lengths = column["lengths"].tolist()
    if form in ("str", "bytes"):
        texts = _cut(column["bytes"].numpy().tobytes(), lengths)
        if form == "str":
            texts = [text.decode(errors="surrogatepass") for text in texts]
        return [texts[number] for number in column["which"].tolist()]
    items = _cut(earlier[column["items"]], lengths)
    if form == "dict":
        values = _cut(earlier[column["values"]], lengths)
        return [dict(zip(*keys_and_values, strict=True)) for keys_and_values in zip(items, values, strict=True)]
    if form == "list":
        return items
    cls = namedtuple_class(column["name"], column["fields"]) if form == "namedtuple" else tuple
    return [tuple.__new__(cls, fields) for fields in items]


def _cut(sequence: Any, lengths: list[int]) -> list[Any]:
    """Cut a sequence into consecutive pieces of these lengths."""
    bounds = itertools.accumulate(lengths, initial=0)
    return [sequence[start:end] for start, end in itertools.pairwise(bounds)]
