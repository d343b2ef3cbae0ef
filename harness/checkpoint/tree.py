"""Turn a tree of Python values into JSON plus named tensors, and back, with nothing lost on the way.

A value that JSON lacks becomes an object whose first key is a tag, such as `{"$tuple": [1, 2]}`.
"""

import json
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint import generators, packing
from harness.checkpoint.manifest import CLASS, UNCOMPARED
from harness.runtime import torch_private
from harness.runtime.errors import InputError

MAX_DEPTH = 20
PACKED = "$packed"
# A container with more items than this is packed. Plain numbers and text are cheap in JSON, so more of them may stay.
MOST_ITEMS = 1024
MOST_PLAIN_ITEMS = 65536


class Unstorable(InputError):
    """A value cannot be turned into JSON and tensors."""


@dataclass(frozen=True)
class Uncompared:
    """Uncompared wraps a part of a state that is saved and restored, but may differ between equal runs, as paths do."""

    value: Any


def child(path: str, key: object) -> str:
    """Return the path of what lies under `key` at `path`. A tensor is stored under its path."""
    return f"{path}/{str(key).replace('%', '%25').replace('/', '%2F')}"


def split(value: Any, path: str, tensors: dict[str, torch.Tensor], pack: bool = False) -> Any:
    """Return the value as JSON, and put its tensors into `tensors`, uncopied. `pack` has long containers packed."""
    if isinstance(value, torch.Tensor):
        return _split_tensor(value, path, tensors)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":  # np.float64 is a float too
        return {"$number": [value.dtype.str, value.tobytes().hex()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if path.count("/") > MAX_DEPTH:
        raise Unstorable(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
    if isinstance(value, Uncompared):
        return {UNCOMPARED: split(value.value, path, tensors, pack)}
    if isinstance(value, Mapping | list | tuple | deque | set):
        return _split_container(value, path, tensors, pack)
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_name(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"$array": _split_tensor(torch.from_numpy(value.copy()), path, tensors)}
    if family := generators.family_of(value):
        return {"$generator": split([family, generators.state_of(value)], path, tensors)}
    raise Unstorable(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickling it. "
        "Keep state as tensors, arrays, numbers, text, generators, and containers of those."
    )


def _split_container(container: Any, path: str, tensors: dict[str, torch.Tensor], pack: bool) -> Any:
    is_mapping = isinstance(container, Mapping)
    packed = pack and not isinstance(container, set) and _is_long(container.values() if is_mapping else container)

    def split_items(items: Any) -> Any:
        if packed:
            return {PACKED: split(packing.pack(items), path, tensors)}
        return [split(item, child(path, index), tensors, pack) for index, item in enumerate(items)]

    if is_mapping:
        fits_json = not isinstance(container, Counter) and all(type(key) is str and key[:1] != "$" for key in container)
        if fits_json and not packed:
            return {key: split(item, child(path, key), tensors, pack) for key, item in container.items()}
        tag = "$counter" if isinstance(container, Counter) else "$dict"
        return {tag: split_items(part for pair in container.items() for part in pair)}
    if packing.is_namedtuple(container):
        return {"$tuple": split_items(container), CLASS: [type(container).__name__, list(container._fields)]}
    if isinstance(container, tuple):
        return {"$tuple": split_items(container)}
    if isinstance(container, deque):
        return {"$deque": split_items([container.maxlen, *container])}
    if isinstance(container, set):
        return {"$set": sorted(split_items(container), key=json.dumps)}
    return split_items(container)


def _is_long(items: Collection[Any]) -> bool:
    if len(items) <= MOST_ITEMS:
        return False
    is_plain = (isinstance(item, int | float | str | None) and not isinstance(item, np.number) for item in items)
    return len(items) > MOST_PLAIN_ITEMS or not all(is_plain)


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


# For each tag, the function that rebuilds a value from what the tag holds, once that is itself joined.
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
    "$generator": lambda pair: generators.build(*pair),
    PACKED: packing.unpack,
    UNCOMPARED: lambda value: value,
}


def join(node: Any, fetch: Callable[[str], Any]) -> Any:
    """Return the value that `split` turned into `node`. `fetch` returns a tensor by its name."""
    if isinstance(node, list):
        return [join(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    tag = next(iter(node), "")
    if tag == "$tensor":
        return fetch(node[tag])
    if CLASS in node:
        return tuple.__new__(packing.namedtuple_class(*node[CLASS]), join(node["$tuple"], fetch))
    if tag in _JOINERS:
        return _JOINERS[tag](join(node[tag], fetch))
    return {key: join(item, fetch) for key, item in node.items()}


def is_packed(node: Any) -> bool:
    """Return whether any container in a split value is packed."""
    if isinstance(node, dict):
        return PACKED in node or any(map(is_packed, node.values()))
    return isinstance(node, list) and any(map(is_packed, node))


def to_json(value: Any) -> Any:
    """Return a small value as JSON alone, with the bytes of its tensors spelled out in hex."""
    tensors: dict[str, torch.Tensor] = {}
    node = split(value, "", tensors)
    spelled = {name: {**outline(tensor), "hex": content_of(tensor).tobytes().hex()} for name, tensor in tensors.items()}
    return {"value": node, "tensors": spelled}


def from_json(node: Any) -> Any:
    """Return the value that `to_json` turned into `node`."""

    def fetch(name: str) -> torch.Tensor:
        spelled = node["tensors"][name]
        content = torch.tensor(list(bytes.fromhex(spelled["hex"])), dtype=torch.uint8)
        return content.view(getattr(torch, spelled["dtype"])).view(spelled["shape"])

    return join(node["value"], fetch)


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as a manifest has it, such as float32."""
    return str(dtype).removeprefix("torch.")


def outline(tensor: torch.Tensor) -> dict[str, Any]:
    """Return a tensor's dtype and shape, as JSON."""
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """Return a tensor's entry in a manifest: dtype, shape and checksum. No device or memory format changes it."""
    return {**outline(tensor), "checksum": xxhash.xxh3_128_hexdigest(content_of(tensor).data)}


def content_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's bytes in row-major order. For a contiguous tensor on the CPU that is a view, not a copy."""
    flat = tensor.cpu().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, and `view` then refuses it.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
