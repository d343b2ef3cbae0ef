"""Read other people's pickles without running any of their code."""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np


class Skipped(dict):
    """Skipped stands in for any class or function that is not allowed. It accepts and ignores whatever it is given."""

    name: ClassVar[str] = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "Skipped":
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    append = extend = add = __setstate__


def _plain_dtype(code: Any, *flags: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufc":
        raise pickle.UnpicklingError(f"it holds a NumPy array of {dtype}, not of numbers")
    return dtype


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.str).item()


def _from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.str).reshape(shape, order=order)


# The names that any pickle may ask for, each with a harmless equivalent.
_BASICS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),  # how protocol 2 spells bytes
    "numpy.dtype": _plain_dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.uint8),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ndarray": Skipped,  # only ever an argument of _reconstruct
}


def restricted(allowed: Mapping[str, Any], on_skip: Callable[[str], object]) -> type[pickle.Unpickler]:
    """Return an unpickler class that imports nothing. It knows containers, numeric arrays and the names in `allowed`.

    Any other name is passed to `on_skip`, and gets a `Skipped` in its place.
    """
    known = {**_BASICS, **allowed}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
            full_name = f"{module}.{name}"
            if full_name in known:
                return known[full_name]
            on_skip(full_name)
            return type("Skipped", (Skipped,), {"name": full_name})

    return Unpickler


def loads(data: bytes, allowed: Mapping[str, Any] | None = None, encoding: str = "ASCII") -> Any:
    """Unpickle plain data, and refuse anything else."""

    def refuse(name: str) -> None:
        raise pickle.UnpicklingError(f"it asks to run {name}")

    return restricted(allowed or {}, refuse)(io.BytesIO(data), encoding=encoding).load()
