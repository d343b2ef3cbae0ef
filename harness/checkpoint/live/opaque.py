"""Track an object that has no `state_dict`, such as an environment, by pickle, and restore it in place.

When the object is tracked, each part of it that can change is indexed by its path. The pickle refers to those parts by
path, and holds their content apart from them. A restore looks each path up in the live object, and pours the content
into what it finds. So `env.unwrapped` is the same object before and after, and a wrapper's lambda is never pickled.

Only `Pickled.load` unpickles, and only a script that tracks an `Opaque` calls it. To every other reader of a
checkpoint the pickle is a tensor of bytes.
"""

import collections
import io
import pickle
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.checkpoint import generators, tree
from harness.checkpoint.live import in_place
from harness.runtime.errors import InputError

_CONTAINERS = (dict, list, set, collections.deque)
_SCALARS = (int, float, str, bytes, type(None), np.generic)
# These hold no state worth saving, and often cannot be pickled. The restored object keeps its own.
_KEPT = (types.FunctionType, type, types.ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
_PROTOCOL = 4


class Opaque:
    """Track an object that has no `state_dict`: `run.track(env=harness.Opaque(env))`.

    The object is pickled into each checkpoint, and restored in place. Equal objects need not have equal pickles, so
    its bytes are never compared: the repeated steps of a resume show whether it was restored rightly.
    """

    def __init__(self, thing: Any) -> None:
        if not (isinstance(thing, tuple) or _role_of(thing) in ("container", "object", "buffer")):
            raise InputError(
                f"A {type(thing).__name__} cannot be restored in place, even as Opaque. "
                "Keep it in a dict, use it only through that dict, and track harness.Opaque of the dict."
            )
        self.thing = thing


class _Reference(NamedTuple):
    """A _Reference stands in the pickle for a part that the object had when it was tracked."""

    path: str
    role: str  # as `_role_of` names it
    class_name: str
    spare: Any  # a buffer's content; for others, what it takes to make the part if the live object lacks it


def _role_of(value: Any) -> str | None:
    """Return how a part is restored in place, or None if it is simply pickled, and replaced by the copy."""
    if isinstance(value, _KEPT):
        return "kept"
    if isinstance(value, torch.Tensor | np.ndarray) or generators.family_of(value):
        return "buffer"
    if isinstance(value, _CONTAINERS):
        return "container"
    return "object" if _is_plain_object(value) else None


def _is_plain_object(value: Any) -> bool:
    """Return whether an object is no more than its attributes, so that it can take on another's."""
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    if not (hasattr(value, "__dict__") or hasattr(cls, "__slots__")) or isinstance(value, (*_SCALARS, tuple)):
        return False
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return False
    if cls.__hash__ not in (None, object.__hash__):  # it may be a key, which must not change
        return False
    if hasattr(cls, "__setstate__") and not isinstance(cls.__setstate__, types.FunctionType):  # compiled code's
        return False
    try:
        return len(value.__reduce_ex__(_PROTOCOL)[1]) == 1  # more would be arguments for __new__
    except (TypeError, RuntimeError, pickle.PicklingError):
        return False


def _has_own_state(value: Any) -> bool:
    """Return whether a class chooses what to pickle. gymnasium's EzPickle chooses no state at all, and is overruled."""
    chooses = getattr(type(value), "__getstate__", None) is not getattr(object, "__getstate__", None)
    return (chooses or hasattr(type(value), "__setstate__")) and not hasattr(value, "_ezpickle_args")


def _attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots_of(type(value)):
        if hasattr(value, name):
            attributes[name] = slot.__get__(value)
    return attributes


def _slots_of(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)


def _index(root: Any) -> dict[str, Any]:
    """Return each part of an object that can be restored in place, by the shortest path to it."""
    parts = {}
    seen = set()
    waiting = collections.deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen.add(id(value))
        role = _role_of(value)
        if role:
            parts[path] = value
        if isinstance(value, dict):
            for position, (key, item) in enumerate(value.items()):
                label = repr(key) if isinstance(key, str | int) else f"#{position}"
                waiting.append((f"{path}[{label}]", item))
        elif isinstance(value, list | tuple | collections.deque):
            waiting.extend((f"{path}[{position}]", item) for position, item in enumerate(value))
        if role in ("container", "object"):
            waiting.extend((f"{path}.{name}", item) for name, item in _attributes_of(value).items())
        if role != "kept" and _is_local(type(value)):
            waiting.append((f"{path}.__class__", type(value)))
    return parts


def _is_local(cls: type) -> bool:
    """Return whether a class was defined inside a function, where pickle cannot find it."""
    return "<locals>" in cls.__qualname__


def _content_of(part: Any) -> tuple[Any, Any]:
    """Return the items and the attributes of a container or an object."""
    if isinstance(part, _CONTAINERS):
        return list(part.items() if isinstance(part, dict) else part), _attributes_of(part)
    if _has_own_state(part):
        return None, part.__getstate__() if hasattr(part, "__getstate__") else _attributes_of(part)
    return None, _attributes_of(part)


def _pour(part: Any, items: Any, attributes: Any) -> None:
    """Give a container or an object what `_content_of` returned."""
    if isinstance(part, dict):
        part.clear()
        for key, item in items:
            part[key] = item
    elif isinstance(part, _CONTAINERS):
        base: Any = next(base for base in _CONTAINERS if isinstance(part, base))
        base.clear(part)
        if isinstance(part, set):
            set.update(part, items)
        else:
            base.extend(part, items)
    has_own_state = items is None and _has_own_state(part)
    if has_own_state and hasattr(part, "__setstate__"):
        part.__setstate__(attributes)
        return
    if not has_own_state:  # otherwise it keeps what its __getstate__ left out
        for name in _attributes_of(part).keys() - attributes.keys():
            object.__delattr__(part, name)
    slots = dict(_slots_of(type(part)))
    for name, value in (attributes or {}).items():
        if name in slots:
            slots[name].__set__(part, value)
        else:
            vars(part)[name] = value


class Pickled:
    """Pickled saves and restores the object of one `Opaque`. It is made when that is tracked."""

    def __init__(self, name: str, thing: Any) -> None:
        self._name = name
        self._thing = thing
        self._parts = _index(thing)
        self._paths = {id(part): path for path, part in self._parts.items()}

    def dump(self, tracked: Collection[int]) -> torch.Tensor:
        """Return the pickle as a tensor of bytes. Parts whose ids are in `tracked` are left out."""
        references: dict[int, tuple[Any, ...]] = {}
        unwritten: collections.deque[Any] = collections.deque()  # parts whose content is still to be pickled

        def refer(value: Any) -> tuple[Any, ...] | None:
            if id(value) not in self._paths:
                return None
            if id(value) not in references:
                reference = self._reference_to(value, id(value) in tracked and value is not self._thing)
                references[id(value)] = tuple(reference)
                if reference.role in ("container", "object"):
                    unwritten.append(value)
            return references[id(value)]

        file = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(refer)})(file, _PROTOCOL)
        path = ""
        try:
            pickler.dump(self._thing)
            while unwritten:
                part = unwritten.popleft()
                path = self._paths[id(part)]
                pickler.dump((part, *_content_of(part)))
            pickler.dump(None)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as problem:
            raise InputError(
                f"{self._name}{path} cannot be pickled: {str(problem).removesuffix('.')}. Take that part out, "
                "or give the class that holds it a __getstate__ that leaves it out."
            ) from None
        return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)

    def _reference_to(self, part: Any, is_tracked: bool) -> _Reference:
        cls = type(part)
        role = "kept" if is_tracked else _role_of(part)
        spare: Any = None
        if role == "buffer":
            spare = _copy_of(part)
        elif role != "kept" and not _is_local(cls):
            spare = (cls, part.maxlen if isinstance(part, collections.deque) else None)
        return _Reference(self._paths[id(part)], role or "object", cls.__name__, spare)

    def load(self, content: torch.Tensor) -> None:
        """Restore the object in place from what `dump` returned."""
        resolved: dict[str, Any] = {}

        def resolve(fields: tuple[Any, ...]) -> Any:
            reference = _Reference(*fields)
            if reference.path not in resolved:
                resolved[reference.path] = self._part_for(reference)
            return resolved[reference.path]

        file = io.BytesIO(tree.content_of(content).tobytes())
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(resolve)})(file)
        try:
            unpickler.load()
            contents = list(iter(unpickler.load, None))
        except (pickle.UnpicklingError, ImportError, AttributeError) as problem:
            raise InputError(
                f"{self._name} cannot be unpickled: {problem}. Define its classes as they were, before it is tracked."
            ) from None
        for part, items, attributes in reversed(contents):  # inner parts first, since a __setstate__ may read them
            _pour(part, items, attributes)

    def _part_for(self, reference: _Reference) -> Any:
        """Return the live part that a reference stands for, or a new one if the object was built without it."""
        live = self._parts.get(reference.path)
        fits = type(live).__name__ == reference.class_name
        if reference.role == "buffer":
            fits = in_place.overwrite(live, reference.spare)
        elif isinstance(live, collections.deque) and reference.spare:
            fits = fits and live.maxlen == reference.spare[1]
        if fits:
            return live
        if reference.spare is None or not reference.path:
            raise InputError(
                f"{self._name}{reference.path} is not the {reference.class_name} that the checkpoint has there. "
                f"Build {self._name} as it was, before it is tracked."
            )
        if reference.role == "buffer":
            return reference.spare
        cls, maxlen = reference.spare
        part = cls.__new__(cls)
        if isinstance(part, collections.deque):
            collections.deque.__init__(part, maxlen=maxlen)
        return part


def _copy_of(buffer: Any) -> Any:
    """Return another object with a tensor's, array's or generator's content, which is then pickled as usual."""
    if isinstance(buffer, torch.Tensor):
        return buffer.detach().to("cpu", copy=True)
    if isinstance(buffer, np.ndarray):
        return buffer.view()
    return generators.build(generators.family_of(buffer) or "", generators.state_of(buffer))
