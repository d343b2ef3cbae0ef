"""Restore a module: its `state_dict`, and what changes in it although no `state_dict` holds it."""

import copy
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from harness.checkpoint import packing, tree
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices

MOST_MISFITS = 20  # that an error lists
_OTHER_MODEL = (
    "Choose the experiment or model that it was saved from. To start a run from the layers that fit, "
    "use init_from=PATH 'init_skip=[LAYER]'."
)

# A notebook tracks a half-trained module again. What its unsaved values were at first must not change with that.
_FIRST_VALUES: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()


def plain(key: str) -> str:
    """Return a state dict's key without the parts that torch.compile adds to it."""
    return key.replace(f"{torch_private.COMPILED}.", "")


def unwrapped(value: Any) -> Any:
    """Return the module inside DataParallel, DDP and torch.compile. Any other value is returned as it is."""
    while isinstance(value, nn.Module):
        if isinstance(value, nn.DataParallel | nn.parallel.DistributedDataParallel):
            value = value.module
            continue
        children = dict(value.named_children())
        if torch_private.COMPILED not in children:
            break
        value = children[torch_private.COMPILED]
    return value


def restore(
    module: nn.Module, saved: CheckpointReader, entry: str, *, exact: bool = True, skip: Collection[str] = ()
) -> None:
    """Copy saved weights into a module, except for the keys in `skip`. Unless `exact`, their dtype may differ."""
    stored = {key: saved.tensors.get(tree.child(entry, key)) for key in saved.state[entry]}
    device = next((parameter.device for parameter in module.parameters()), devices.CPU)
    state = module.state_dict()
    by_plain_key = {plain(key): value for key, value in state.items()}
    if _shape_buffers(module, by_plain_key, stored, saved.buffers(entry), device):
        state = module.state_dict()
    live = {plain(key): value for key, value in state.items() if plain(key) not in skip}
    require_fit(entry, live, stored, exact)
    targets = {tree.child(entry, key): live[key] for key in live if stored[key] and not _is_extra(key)}
    values = saved.value(entry, targets, device)
    # The tensors are in place. Loading them again takes time that grows with the square of a module's children.
    if len(targets) < len(live) or not all(map(torch_private.loads_plainly, module.modules())):
        for key in state:
            state[key] = placed(values.get(plain(key), state[key]), state[key])
        module.load_state_dict(state)


def _shape_buffers(
    module: nn.Module, live: Mapping[str, Any], stored: Mapping[str, Any], late: Collection[str], device: torch.device
) -> bool:
    """Give buffers that get their size in training their saved shape, and return whether there were any.

    `late` has the keys of the buffers that only appeared in training. These are created.
    """
    misshapen = {
        key: outline for key, outline in stored.items() if outline and outline["shape"] != _shape(live.get(key))
    }
    if not misshapen:
        return False
    owners = _by_prefix(module, remove_duplicate=False)
    buffers = []
    for key, outline in misshapen.items():
        name = key.rpartition(".")[2]
        owner = owners.get(key.removesuffix(name))
        if owner is None or not (torch_private.is_buffer(owner, name) or (key in late and not hasattr(owner, name))):
            return False  # it is another model, which is for `require_fit` to say
        buffers.append((owner, name, outline))
    for owner, name, outline in buffers:
        before = getattr(owner, name, None)
        place = device if before is None else before.device
        owner.register_buffer(name, torch.empty(outline["shape"], dtype=getattr(torch, outline["dtype"]), device=place))
    return True


def _by_prefix(module: nn.Module, remove_duplicate: bool = True) -> dict[str, Any]:
    """Return the module and all within it, each under the prefix of its keys, such as "layer1.bn."."""
    named = module.named_modules(remove_duplicate=remove_duplicate)
    return {plain(f"{name}.").lstrip("."): owner for name, owner in named}


def _is_extra(key: str) -> bool:
    """Return whether a key is for a module's `get_extra_state`, which need not keep its shape."""
    return key.endswith("_extra_state")


def _misfits(live: Mapping[str, Any], stored: Mapping[str, Any], exact: bool) -> list[str]:
    """Return a line for each key that only one side has, or whose shape differs, or with `exact` its dtype."""
    lines = [f"{key}: {_shape(live[key])} here, missing there" for key in live if key not in stored]
    for key, outline in stored.items():
        saved_shape = outline["shape"] if outline else "an entry"
        if key not in live:
            lines.append(f"{key}: {saved_shape} there, missing here")
        elif outline and not _is_extra(key):
            if saved_shape != _shape(live[key]):
                lines.append(f"{key}: {saved_shape} there, {_shape(live[key])} here")
            elif exact and outline["dtype"] != tree.dtype_name(live[key].dtype):
                lines.append(f"{key}: {outline['dtype']} there, {tree.dtype_name(live[key].dtype)} here")
    return lines


def require_fit(
    entry: str, live: Mapping[str, Any], stored: Mapping[str, Any], exact: bool, remedy: str = _OTHER_MODEL
) -> None:
    """Raise InputError, listing the differences, unless the outlines in `stored` fit the live tensors."""
    lines = _misfits(live, stored, exact)
    if lines:
        listed = "".join(f"\n  {line}" for line in lines[:MOST_MISFITS])
        more = f"\n  and {len(lines) - MOST_MISFITS} more" if len(lines) > MOST_MISFITS else ""
        raise InputError(f"The checkpoint does not fit {entry}:{listed}{more}\n{remedy}")


def _shape(value: Any) -> Any:
    return list(value.shape) if isinstance(value, torch.Tensor) else "an entry"


def placed(saved: Any, live: Any) -> Any:
    """Return the saved value, with each tensor on the device of the live one that it replaces."""
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.to(live.device)
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: placed(item, live.get(key)) for key, item in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        items = [placed(*pair) for pair in zip(saved, live, strict=True)]
        cls: Any = type(saved)
        return tuple.__new__(cls, items) if packing.is_namedtuple(saved) else cls(items)
    return saved


class Unsaved:
    """Unsaved saves a module's buffers that are not persistent, and the sums of the torchmetrics objects in it.

    Most are constants, such as masks, so only those that are no longer as they were at first are saved.
    """

    def __init__(self, module: nn.Module) -> None:
        self._owners = _by_prefix(module)
        if module not in _FIRST_VALUES:
            clones = torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), self.values())
            _FIRST_VALUES[module] = clones
        self._first = _FIRST_VALUES[module]

    def values(self) -> dict[str, Any]:
        """Return all the live values, by the keys that they would have in a state dict."""
        values = {}
        for prefix, owner in self._owners.items():
            own = torch_private.unsaved_buffers(owner)
            if hasattr(type(owner), "update_count"):  # a torchmetrics object
                own |= {**owner.metric_state, "_update_count": owner.update_count}
            values.update({prefix + name: value for name, value in own.items()})
        return values

    def changed(self) -> dict[str, Any]:
        """Return the values that are no longer as they were at first."""
        return {key: value for key, value in self.values().items() if not _same(value, self._first.get(key))}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Give the module the saved values. Any other that has changed goes back to what it was at first."""
        first = {key: copy.deepcopy(self._first.get(key)) for key in self.changed() if key not in saved}
        self.put(placed({**first, **saved}, self.values()))

    def put(self, values: Mapping[str, Any]) -> None:
        """Set these values on the modules that own them. A key that the module lacks becomes a buffer."""
        live = self.values()
        for key, value in values.items():
            name = key.rpartition(".")[2]
            owner = self._owners[key.removesuffix(name)]
            if key not in live:
                owner.register_buffer(name, value, persistent=False)
            elif live[key] is not value:
                setattr(owner, name, value)


def _same(value: Any, first: Any) -> bool:
    """Return whether a live value equals its first one. Lists, which metrics fill, count as equal only if empty."""
    if isinstance(value, torch.Tensor) and isinstance(first, torch.Tensor):
        is_comparable = value.shape == first.shape and value.layout == first.layout == torch.strided
        return is_comparable and torch.equal(value, first.to(value.device, value.dtype))  # the model may have moved
    if type(value) is not type(first):
        return False
    return not (value or first) if isinstance(value, list) else value == first
