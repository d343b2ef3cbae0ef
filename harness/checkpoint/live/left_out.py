"""Save the attributes that change in a tracked object, although its `state_dict` leaves them out.

Such an attribute may be a forgotten counter, and it may be a timer or a cache. So it is saved and restored, but never
compared. In an installed library's classes only public numbers are looked at, since the rest is mostly caches.
"""

import copy
import inspect
import io
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from harness.checkpoint import manifest, shards, tree
from harness.checkpoint.live import kinds
from harness.runtime import console, torch_private
from harness.runtime.errors import InputError

MOST_DEPTH = 4  # of objects within objects
MOST_COPIED_BYTES = 1 << 20

_OPTIMIZERS_OWN = {"state", "param_groups", "defaults", "_zero_grad_profile_name", torch_private.STEP_MARK}


class _First(NamedTuple):
    """An attribute was like this when its object was tracked."""

    value: Any
    digest: str | None  # None if a checkpoint cannot hold it
    is_copied: bool  # only a small one is
    copy: Any


class LeftOut:
    """LeftOut watches the attributes of one tracked object, and of the objects in it, that no `state_dict` covers."""

    def __init__(self, name: str, root: Any, tracked: Callable[[], Collection[int]]) -> None:
        """Note the attributes' first values. `tracked` returns the ids of the objects that are saved by themselves."""
        self._name = name
        self._root = root
        self._tracked = tracked
        self._warned: set[str] = set()
        self._first = {}
        for path, value in self.attributes().items():
            content = _content_of(value)
            digest, size = _measure(content)
            is_copied = digest is not None and size <= MOST_COPIED_BYTES
            self._first[path] = _First(value, digest, is_copied, copy.deepcopy(content) if is_copied else None)

    def attributes(self) -> dict[str, Any]:
        """Return the live attributes that are watched, by their dotted paths."""
        return dict(_uncovered(self._root, "", set(), self._tracked, ()))

    def changed(self) -> dict[str, Any]:
        """Return the content of the attributes that are no longer as at first. Warn of any that cannot be saved."""
        changed = {}
        for path, value in self.attributes().items():
            first = self._first.get(path)
            is_replaced = first is None or value is not first.value
            content = _content_of(value)
            digest, _ = _measure(content)
            if digest is None or (is_replaced and kinds.has_state_dict(value)):  # a restore could not make it
                if is_replaced or (first and first.digest) or _is_iterator(value):
                    self._warn(path, value)
            elif first is None or digest != first.digest:
                changed[path] = content
        return changed

    def _warn(self, path: str, value: Any) -> None:
        is_private = path.rpartition(".")[2].startswith("_")
        if path in self._warned or is_private or inspect.isroutine(value) or _is_of_autograd(value):
            return
        self._warned.add(path)
        console.warn(
            f"{self._name}.{path} changes and is not saved: state_dict leaves it out, and a checkpoint cannot hold "
            f"this {type(value).__name__}. If training depends on it, a resume will differ. "
            f"To save the whole object, track it as {self._name}=harness.Opaque(...)."
        )

    def rewind(self, saved: Collection[str]) -> dict[str, Any]:
        """Undo the changes to attributes that a checkpoint lacks: when it was saved, they were still as at first.

        Those that have appeared since are deleted. The first values of the others are returned, for `put`.
        """
        first_values = {}
        first_owners = {"", *map(_parent, self._first)}
        for path, value in self.attributes().items():
            if path in saved:
                continue
            first = self._first.get(path)
            digest, _ = _measure(_content_of(value))
            if first is None and digest and not kinds.has_state_dict(value) and _parent(path) in first_owners:
                owner, name = self._owner_of(path)
                del vars(owner)[name]
            elif first and first.is_copied and digest and digest != first.digest:
                first_values[path] = copy.deepcopy(first.copy)
        return first_values

    def put(self, contents: Mapping[str, Any]) -> None:
        """Give each attribute its content. One that has a `state_dict` of its own loads it."""
        for path, content in contents.items():
            owner, name = self._owner_of(path)
            if not hasattr(owner, "__dict__"):
                console.warn(
                    f"{self._name}.{path} is not restored, since {self._name} has no {_parent(path)} yet. "
                    f"If training depends on it, create that before {self._name} is tracked."
                )
                continue
            live = vars(owner).get(name)
            if live is content:
                continue
            if kinds.has_state_dict(live) and isinstance(content, dict):
                vars(owner)[name].load_state_dict(content)
            else:
                vars(owner)[name] = content

    def _owner_of(self, path: str) -> tuple[Any, str]:
        """Return the object that has the attribute at a dotted path, or None, and the attribute's own name."""
        *steps, name = path.split(".")
        owner = self._root
        for step in steps:
            owner = getattr(owner, step, None)
        return owner, name


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _uncovered(
    owner: Any, prefix: str, outer: set[str], tracked: Callable[[], Collection[int]], within: tuple[int, ...]
) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each attribute that no `state_dict` covers, in `owner` and the objects within it.

    `outer` has the names that the enclosing object covers, and `within` the ids of all the enclosing objects.
    """
    if id(owner) in within or len(within) > MOST_DEPTH:
        return
    attributes = getattr(owner, "__dict__", {})
    if not kinds.is_users(owner):
        attributes = {
            name: value for name, value in attributes.items() if isinstance(value, int | float) and name[0] != "_"
        }
    if not attributes:
        return
    covered = _covered(owner) if kinds.has_state_dict(owner) else outer
    elsewhere = tracked()
    for name, value in list(attributes.items()):
        if id(value) in elsewhere or id(value) in within:
            continue
        is_covered = name in covered or name.lstrip("_") in covered
        is_object = kinds.is_component(value) and not isinstance(value, dict | list | deque | set)
        if not is_covered and (kinds.has_state_dict(value) or not is_object):
            yield prefix + name, value
        if is_object:
            inner = covered if is_covered else set()
            yield from _uncovered(value, f"{prefix}{name}.", inner, tracked, (*within, id(owner)))


def _covered(owner: Any) -> set[str]:
    """Return the names that an object saves itself: its state's keys, and those that `load_state_dict` uses."""
    state = owner.state_dict()
    names = {key for key in state if isinstance(key, str)} if isinstance(state, Mapping) else set()
    for cls in type(owner).__mro__:
        code = getattr(inspect.unwrap(vars(cls).get("load_state_dict", len)), "__code__", None)
        if code:
            names.update(code.co_names)
    if isinstance(owner, Optimizer):
        names |= _OPTIMIZERS_OWN
        names.update(name for name in vars(owner) if name.startswith("_optimizer_") and name.endswith("_hooks"))
    return names


def _content_of(value: Any) -> Any:
    return value.state_dict() if kinds.has_state_dict(value) else value


def _is_iterator(value: Any) -> bool:
    """Return whether a value is an iterator other than a file. Its position changes, but cannot be seen."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _is_of_autograd(value: Any) -> bool:
    """Return whether a value holds parameters, which are their module's to save, or the activations of one step."""
    if isinstance(value, dict | list | tuple | deque) and len(value) > tree.MOST_ITEMS:
        return False
    tensors = (leaf for leaf in torch_private.tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return any(tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) for tensor in tensors)


def _measure(content: Any) -> tuple[str | None, int]:
    """Return a digest of a value and the bytes in its tensors. The digest is None if the value cannot be saved."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        node = tree.split(content, "", tensors, pack=True)
    except InputError:
        return None, 0
    if tensors and (_is_of_autograd(content) or any(map(shards.is_sharded, tensors.values()))):
        return None, 0
    described = {name: tree.describe(tensor) for name, tensor in tensors.items()}
    return manifest.digest(manifest.leaves({"": node}, described)), sum(tensor.nbytes for tensor in tensors.values())
