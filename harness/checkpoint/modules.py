"""A module's state: its `state_dict`, and what changes in it although no `state_dict` holds it."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from harness.checkpoint import tree
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices


def plain(key: str) -> str:
    return key.replace(f"{torch_private.COMPILED}.", "")


def unwrapped(value: Any) -> Any:
    while isinstance(value, nn.Module):
        if isinstance(value, nn.DataParallel | nn.parallel.DistributedDataParallel):
            value = value.module
        elif (compiled := dict(value.named_children()).get(torch_private.COMPILED)) is not None:
            value = compiled
        else:
            break
    return value


def restore(
    module: nn.Module, saved: CheckpointReader, entry: str, *, exact: bool = True, skip: Collection[str] = ()
) -> None:
    """Copy saved weights into a module. Unless `exact`, they may be of another dtype."""
    stored = {key: saved.tensors.get(tree.child(entry, key)) for key in saved.state[entry]}
    device = next((one.device for one in module.parameters()), devices.CPU)
    state = module.state_dict()
    if _shape_buffers(
        module, {plain(key): value for key, value in state.items()}, stored, saved.buffers(entry), device
    ):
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
    module: nn.Module, live: Mapping[str, Any], stored: Mapping[str, Any], known: Collection[str], device: torch.device
) -> bool:
    """Give buffers that get their size in training, or only appear then, the shape that they were saved in."""
    odd = {key: one for key, one in stored.items() if one and one["shape"] != _shape(live.get(key))}
    owners = (
        {plain(f"{name}.").lstrip("."): one for name, one in module.named_modules(remove_duplicate=False)}
        if odd
        else {}
    )
    places = []
    for key, outline in odd.items():
        name = key.rpartition(".")[2]
        owner = owners.get(key.removesuffix(name))
        if owner is None or not (torch_private.is_buffer(owner, name) or (key in known and not hasattr(owner, name))):
            return False  # another model, then, which is for `require_fit` to say
        places.append((owner, name, outline))
    for owner, name, outline in places:
        before = getattr(owner, name, None)
        where = device if before is None else before.device
        owner.register_buffer(name, torch.empty(outline["shape"], dtype=getattr(torch, outline["dtype"]), device=where))
    return bool(places)


def _is_extra(key: str) -> bool:
    return key.endswith("_extra_state")


def _misfits(live: Mapping[str, Any], stored: Mapping[str, Any], exact: bool) -> list[str]:
    lines = [f"{key}: {_shape(live[key])} here, missing there" for key in live if key not in stored]
    for key, outline in stored.items():
        there = outline["shape"] if outline else "an entry"
        if key not in live:
            lines.append(f"{key}: {there} there, missing here")
        elif outline and not _is_extra(key):
            if there != _shape(live[key]):
                lines.append(f"{key}: {there} there, {_shape(live[key])} here")
            elif exact and outline["dtype"] != (dtype := tree.dtype_name(live[key].dtype)):
                lines.append(f"{key}: {outline['dtype']} there, {dtype} here")
    return lines


def require_fit(entry: str, live: Mapping[str, Any], stored: Mapping[str, Any], exact: bool) -> None:
    if lines := _misfits(live, stored, exact):
        listed = "".join(f"\n  {line}" for line in lines[:20])
        more = f"\n  and {len(lines) - 20} more" if len(lines) > 20 else ""
        raise InputError(
            f"The checkpoint does not fit {entry}:{listed}{more}\n"
            "Choose the experiment or model that it was saved from. To start a run from the layers that fit, "
            "use init_from=PATH 'init_skip=[LAYER]'."
        )


def _shape(value: Any) -> Any:
    return list(value.shape) if isinstance(value, torch.Tensor) else "an entry"


def placed(saved: Any, live: Any) -> Any:
    """The saved value, with each tensor on the device of the live one that it replaces."""
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.to(live.device)
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: placed(item, live.get(key)) for key, item in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        return type(saved)(placed(*pair) for pair in zip(saved, live, strict=True))
    return saved


class Unsaved:
    """Buffers that are not persistent, and the sums of torchmetrics' objects.

    Most are constants, such as masks, so only those that are no longer as they were at first are saved.
    """

    def __init__(self, module: nn.Module, first: dict[str, Any]) -> None:
        self._owners, self._first = _owners(module), first

    @staticmethod
    def first_values(module: nn.Module) -> dict[str, Any]:
        return torch_private.tree_map_only(
            torch.Tensor, lambda one: one.detach().clone(), Unsaved(module, {})._values()
        )

    def _values(self) -> dict[str, Any]:
        found = {}
        for prefix, owner in self._owners.items():
            values = torch_private.unsaved_buffers(owner)
            if hasattr(type(owner), "update_count"):
                values |= {**owner.metric_state, "_update_count": owner.update_count}
            found.update({prefix + name: value for name, value in values.items()})
        return found

    def changed(self) -> dict[str, Any]:
        return {key: value for key, value in self._values().items() if not _same(value, self._first.get(key))}

    def load(self, saved: Mapping[str, Any]) -> None:
        live = self._values()
        for key in {**self.changed(), **saved}:
            name = key.rpartition(".")[2]
            owner, value = self._owners[key.removesuffix(name)], saved.get(key, copy.deepcopy(self._first.get(key)))
            if key in live:
                setattr(owner, name, placed(value, live[key]))
            else:
                owner.register_buffer(name, value, persistent=False)


def _owners(module: nn.Module) -> dict[str, Any]:
    return {plain(f"{name}.").lstrip("."): one for name, one in module.named_modules()}


def _same(value: Any, first: Any) -> bool:
    if isinstance(value, torch.Tensor) and isinstance(first, torch.Tensor):
        alike = value.shape == first.shape and value.layout == first.layout == torch.strided
        first = first.to(value.device, value.dtype)  # the model may have been moved since
        return alike and torch.equal(value, first)
    return type(value) is type(first) and (not (value or first) if isinstance(value, list) else value == first)
