"""Write saved values into live objects, at any depth, so that a script's own names for those objects stay good."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.checkpoint import generators, packing, shards, tree
from harness.checkpoint.live import kinds
from harness.runtime.errors import InputError


class Anchor(NamedTuple):
    """An Anchor remembers a live object, and the objects in it that can change, by key, index or attribute."""

    value: Any
    children: dict[Any, "Anchor"]


def refill(anchor: Anchor, saved: Any, path: str) -> Any:
    """Give the anchored object, and those in it, the saved content, and return it.

    If it is another kind of object than the saved one, it is left alone, and `saved` is returned to take its place.
    """
    live = anchor.value
    if live is saved and not anchor.children:
        return live
    if isinstance(live, MutableMapping) and isinstance(saved, Mapping):
        _refill_mapping(live, anchor, saved, path)
        return live
    if live is saved and kinds.is_component(live):  # it has loaded its state, perhaps into new attributes
        attributes = vars(live)
        _refill_mapping(attributes, anchor, attributes, path)
        return live
    for kind in (list, deque, tuple):
        if isinstance(live, kind) and isinstance(saved, kind):
            return _refill_sequence(anchor, saved, path)
    are_arrays = isinstance(live, np.ndarray) and isinstance(saved, np.ndarray)
    if are_arrays and (live.shape, live.dtype) != (saved.shape, saved.dtype):
        raise _misfit(path, f"{saved.dtype} {list(saved.shape)}", f"{live.dtype} {list(live.shape)}")
    return live if overwrite(live, saved) else saved


def _refill_mapping(live: MutableMapping[Any, Any], anchor: Anchor, saved: Mapping[Any, Any], path: str) -> None:
    items = dict(saved)
    for key, child in anchor.children.items():
        if key in items:
            items[key] = refill(child, items[key], tree.child(path, key))
    if live is saved:  # it may belong to a library, or to another thread, so only what differs is touched
        for key in anchor.children.keys() & items.keys():
            if live[key] is not items[key]:
                live[key] = items[key]
        return
    live.clear()
    live.update(items)


def _refill_sequence(anchor: Anchor, saved: Any, path: str) -> Any:
    live = anchor.value
    items = list(saved)
    for index, child in anchor.children.items():
        if index < len(items):
            items[index] = refill(child, items[index], tree.child(path, index))
    if isinstance(live, tuple):
        if len(live) == len(items) and all(old is new for old, new in zip(live, items, strict=True)):
            return live
        # An older checkpoint does not name a namedtuple's class.
        is_named = packing.is_namedtuple(live) and len(live) == len(items) and type(saved) is tuple
        cls = type(live) if is_named else type(saved)
        return tuple.__new__(cls, items) if hasattr(cls, "_fields") else tuple(items)
    if isinstance(live, list):
        list.__setitem__(live, slice(None), items)
        return live
    if live.maxlen != saved.maxlen:
        raise _misfit(path, f"a deque with maxlen={saved.maxlen}", f"one with maxlen={live.maxlen}")
    # A subclass's own methods may keep books, which are restored apart from its items.
    deque.clear(live)
    deque.extend(live, items)
    return live


def _misfit(path: str, saved: str, live: str) -> InputError:
    return InputError(
        f"{path} cannot be restored in place: it is {saved} in the checkpoint, and {live} here. "
        "Create it as it is in the checkpoint, or start a new run."
    )


def overwrite(live: Any, saved: Any) -> bool:
    """Copy a saved tensor, array, set or generator into a live one of its kind, and return whether that worked."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return _overwrite_tensor(live, saved)
    if isinstance(live, np.ndarray) and isinstance(saved, np.ndarray):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return False
        if not live.flags.writeable:
            return live.tobytes() == saved.tobytes()
        live[...] = saved
        return True
    if isinstance(live, set) and isinstance(saved, set):
        live.clear()
        live.update(saved)
        return True
    if generators.are_alike(live, saved):
        generators.set_state(live, generators.state_of(saved))
        return True
    return False


def _overwrite_tensor(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if live.layout != saved.layout:
        return False
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if shards.is_sharded(live) and not shards.is_sharded(saved):
            saved = shards.cut(saved, like=live)
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):  # the script has resized it, or set its `data`
            live.data = saved.to(live.device)
            return True
        if not live.is_sparse and _is_expanded(live):
            return torch.equal(live, saved.to(live.device))
        live.copy_(saved)
    return True


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several of a tensor's elements share their memory, so that it cannot be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
