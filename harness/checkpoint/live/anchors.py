"""Remember which objects hold a run's state, so that a restore knows which of them to write into.

A script that tracks `{"total": total}` can go on in two ways. It can change the tensor, by `total.add_(1)`: then a
restore must write into that tensor. Or it can put another there, by `state["total"] = ...`: then a restore must leave
the first one alone, since it may be a constant or a model's weight. So the objects are remembered, as anchors, when
they are tracked, and each checkpoint lists the paths at which they have been replaced since.
"""

from collections import deque
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from harness.checkpoint import generators, tree
from harness.checkpoint.live import in_place, kinds
from harness.checkpoint.live.in_place import Anchor
from harness.runtime import console

EVERY_CHILD = "*"  # ends a path that stands for all the items of a long container

_MUTABLE = (torch.Tensor, np.ndarray, MutableMapping, list, deque, set)
_SCALARS = (int, float, str, bytes, type(None), np.generic)


class Anchors:
    """Anchors knows the objects in each entry of the state: as they were tracked, and as last saved or restored."""

    def __init__(self) -> None:
        self._first: dict[str, Anchor] = {}
        self._latest: dict[str, Anchor] = {}

    def add(self, entry: str, value: Any) -> None:
        """Remember the objects in an entry that has just been tracked."""
        self._first[entry] = _anchor_at(value, whole=True)

    def note(self, entry: str, value: Any) -> None:
        """Remember the objects that now hold what a checkpoint holds. Going back to it writes into these."""
        self._latest[entry] = _anchor_at(value, self._first[entry])

    def replaced(self, values: Mapping[str, Any]) -> list[str] | None:
        """Return the paths whose objects were replaced since they were tracked, or None if nothing is anchored."""
        anchored = [entry for entry, anchor in self._first.items() if anchor.children]
        if not anchored:
            return None
        return [path for entry in anchored for path in _replaced_paths(self._first[entry], values[entry], entry)]

    def refill(self, entry: str, saved: Any, replaced: Collection[str] | None) -> Any:
        """Write an entry's saved value into the objects that held it, and return the value made of those objects.

        `replaced` is the checkpoint's list. It is None for one of an earlier release.
        """
        anchor = self._latest.get(entry)
        if anchor is None and replaced is not None:
            anchor = _without(self._first[entry], entry, set(replaced))
        elif anchor is None:
            anchor = _containers_only(self._first[entry])
        return in_place.refill(anchor, saved, entry)

    def warn_of_new_objects(self, entry: str) -> None:
        """Name the tensors and arrays that `refill` is about to replace, because the checkpoint has no list."""
        paths = [] if entry in self._latest else _buffer_paths(self._first[entry], entry)
        if paths:
            console.warn(
                "The checkpoint is of an earlier release, so these are restored as new objects: "
                f"{console.some(paths)}. If the script has names of its own for them, set those again after run.track."
            )


def _items_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return vars(value) if kinds.is_component(value) else {}


def _anchor_at(value: Any, first: Anchor | None = None, whole: bool = False, within: tuple[int, ...] = ()) -> Anchor:
    """Return an anchor for a value and everything in it.

    Unless `whole`, the items of a long container are anchored only if they still are those of the anchor `first`.
    That spares each save a walk through a replay buffer. `within` has the ids of the containers around the value.
    """
    if isinstance(value, torch.Tensor | np.ndarray) or id(value) in within or len(within) > tree.MAX_DEPTH:
        return Anchor(value, {})
    known = first.children if first else {}
    is_long = not whole and isinstance(value, Mapping | list | tuple | deque) and len(value) > tree.MOST_ITEMS
    if is_long and not known:
        return Anchor(value, {})
    children = {}
    for key, item in _items_of(value).items():
        if isinstance(item, _SCALARS) or (is_long and (key not in known or known[key].value is not item)):
            continue
        child = _anchor_at(item, known.get(key), whole, (*within, id(value)))
        if child.children or isinstance(item, _MUTABLE) or generators.family_of(item):
            children[key] = child
    return Anchor(value, children)


def _replaced_paths(anchor: Anchor, value: Any, path: str) -> list[str]:
    """Return the paths below `path` at which `value` no longer holds the anchored object."""
    items = _items_of(value)
    paths = []
    for key, child in anchor.children.items():
        item = items.get(key)
        are_tuples = isinstance(item, tuple) and isinstance(child.value, tuple)  # a new one may hold the old tensors
        if item is not child.value and not are_tuples:
            paths.append(tree.child(path, key))
        elif child.children:
            paths += _replaced_paths(child, item, tree.child(path, key))
        if len(paths) > tree.MOST_ITEMS and len(anchor.children) > tree.MOST_ITEMS:
            return [tree.child(path, EVERY_CHILD)]
    return paths


def _without(anchor: Anchor, path: str, replaced: set[str]) -> Anchor:
    """Return the anchor without the objects at the paths that `_replaced_paths` has listed."""
    if len(anchor.children) > tree.MOST_ITEMS and tree.child(path, EVERY_CHILD) in replaced:
        return Anchor(anchor.value, {})
    children = {}
    for key, child in anchor.children.items():
        child_path = tree.child(path, key)
        if child_path not in replaced:
            children[key] = _without(child, child_path, replaced)
    return Anchor(anchor.value, children)


def _containers_only(anchor: Anchor) -> Anchor:
    """Return the anchor with only the containers in its dicts: writing into a replaced tensor would do harm."""
    children = {}
    if isinstance(anchor.value, dict):
        for key, child in anchor.children.items():
            if isinstance(child.value, dict | list | deque | set):
                children[key] = _containers_only(child)
    return Anchor(anchor.value, children)


def _buffer_paths(anchor: Anchor, path: str) -> list[str]:
    if isinstance(anchor.value, torch.Tensor | np.ndarray):
        return [path]
    return [inner for key, child in anchor.children.items() for inner in _buffer_paths(child, tree.child(path, key))]
