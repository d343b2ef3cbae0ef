"""A tree of Python values as JSON plus named tensors, and back, with nothing lost on the way."""

import json
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from harness.runtime import torch_private
from harness.runtime.errors import InputError

MAX_DEPTH = 20


def child(path: str, key: object) -> str:
    """The name of what lies under `key`. A tensor is stored under its name."""
    return f"{path}/{str(key).replace('%', '%25').replace('/', '%2F')}"


def split(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The value as JSON. Its tensors go into `tensors`, uncopied. What JSON lacks is tagged with `$`."""
    if isinstance(value, torch.Tensor):
        return _split_tensor(value, path, tensors)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":  # np.float64 is a float too
        return {"$number": [value.dtype.str, value.tobytes().hex()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if path.count("/") > MAX_DEPTH:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")

    def each(items: Any) -> list[Any]:
        return [split(item, child(path, index), tensors) for index, item in enumerate(items)]

    if isinstance(value, Mapping):
        if not isinstance(value, Counter) and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: split(item, child(path, key), tensors) for key, item in value.items()}
        tag = "$counter" if isinstance(value, Counter) else "$dict"
        return {tag: each(part for pair in value.items() for part in pair)}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"$tuple": each(value)}
    if isinstance(value, deque):
        return {"$deque": each([value.maxlen, *value])}
    if isinstance(value, set):
        return {"$set": sorted(each(value), key=json.dumps)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_name(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"$array": _split_tensor(torch.from_numpy(value.copy()), path, tensors)}
    raise InputError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickling it. "
        "Keep state as tensors, arrays, numbers, text, and containers of those."
    )


def _split_tensor(tensor: torch.Tensor, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"{path} has no shape yet. Run the model once before tracking it.")
    if tensor.is_sparse:
        parts = [*torch_private.sparse_parts(tensor), list(tensor.shape), tensor.is_coalesced()]
        return {"$sparse": split(parts, path, tensors)}
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise InputError(f"{path} is a kind of tensor that a checkpoint cannot hold. Keep a dense one.")
    if tensor.is_complex():
        return {"$complex": _split_tensor(torch.view_as_real(tensor.resolve_conj()), child(path, 0), tensors)}
    tensors[path] = tensor.detach()
    return {"$tensor": path}


_JOINERS: dict[str, Callable[[Any], Any]] = {
    "$number": lambda pair: np.frombuffer(bytes.fromhex(pair[1]), pair[0])[0],
    "$float": float,
    "$dict": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    "$counter": lambda flat: Counter(dict(zip(flat[::2], flat[1::2], strict=True))),
    "$tuple": tuple,
    "$deque": lambda items: deque(items[1:], items[0]),
    "$set": set,
    "$bytes": bytes.fromhex,
    "$dtype": lambda name: getattr(torch, name),
    "$array": lambda tensor: tensor.cpu().numpy(),
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=True),
    "$complex": torch.view_as_complex,
}


def join(node: Any, fetch: Callable[[str], Any]) -> Any:
    """The value that `split` turned into `node`. `fetch` gives a tensor by name."""
    if isinstance(node, list):
        return [join(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    tag = next(iter(node), "")
    if tag == "$tensor":
        return fetch(node[tag])
    if tag in _JOINERS:
        return _JOINERS[tag](join(node[tag], fetch))
    return {key: join(item, fetch) for key, item in node.items()}


def to_json(value: Any) -> Any:
    """For a small value: its tensors are spelled out too."""
    tensors: dict[str, torch.Tensor] = {}
    node = split(value, "", tensors)
    return {
        "value": node,
        "tensors": {name: {**outline(one), "hex": content_of(one).tobytes().hex()} for name, one in tensors.items()},
    }


def from_json(node: Any) -> Any:
    def fetch(name: str) -> torch.Tensor:
        one = node["tensors"][name]
        content = torch.tensor(list(bytes.fromhex(one["hex"])), dtype=torch.uint8)
        return content.view(getattr(torch, one["dtype"])).view(one["shape"])

    return join(node["value"], fetch)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def outline(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """A tensor's entry in a manifest. It is the same on any device and in any memory format."""
    return {**outline(tensor), "checksum": xxhash.xxh3_128_hexdigest(content_of(tensor).data)}


def content_of(tensor: torch.Tensor) -> np.ndarray:
    flat = tensor.cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
