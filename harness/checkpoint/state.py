"""The live objects of a run as one named tree: capturing it, and restoring it in place."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint import manifest, optimizers, shards, store, tree
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import console, devices, torch_private
from harness.runtime.errors import InputError

# In the order of restoring: an optimizer follows its parameters, and a scheduler its optimizer.
_KINDS: dict[str, Any] = {
    "module": nn.Module,
    "tensor": torch.Tensor,
    "dict": dict,
    "list": list,
    "optimizer": Optimizer,
    "scheduler": LRScheduler,
    "scaler": torch.amp.GradScaler,
    "generator": torch.Generator,
    "object": object,
}


class State:
    def __init__(self, checkpoints: Path | None = None, resumed: manifest.Manifest | None = None) -> None:
        """`resumed` is the checkpoint to go on from."""
        self._checkpoints, self._resumed = checkpoints, resumed
        self.objects: dict[str, Any] = {}
        self.kinds: dict[str, str] = {}
        self._parameter_names: dict[str, list[str]] = {}

    def add(self, objects: Mapping[str, Any]) -> list[str]:
        """Take objects in, and return their names in the order in which to restore them."""
        kinds = {name: _kind(name, value) for name, value in objects.items()}
        names = sorted(objects, key=lambda name: list(_KINDS).index(kinds[name]))
        for name in names:
            if name in self.objects:
                raise InputError(f"{name} is tracked already. Give each object a name of its own.")
            self.objects[name], self.kinds[name] = _unwrapped(objects[name]), kinds[name]
            if kinds[name] == "optimizer":
                self.names_in(name)  # now, because IPEX replaces the parameters later
        return names

    def restore_all(self, names: Iterable[str]) -> None:
        if self._checkpoints and self._resumed:  # opened anew, since Windows cannot prune a file that is mapped
            saved = CheckpointReader.at(store.path_of(self._checkpoints, self._resumed.step), self._resumed)
            for name in names:
                self.restore(name, saved)

    def untracked(self) -> list[str]:
        """What the checkpoint holds, and nothing stands for yet."""
        kinds = self._resumed.kinds if self._resumed else {}
        return [name for name in kinds if name not in self.kinds and kinds[name] != "scaler"]

    def verify(self) -> list[str]:
        """The paths at which the objects are not as the checkpoint has them."""
        if lost := self.untracked():
            raise InputError(f"The checkpoint holds {console.some(lost)} too. Track the same as before.")
        if self._resumed:
            return self.differences(self._resumed)
        self.capture()  # what cannot be saved is better found now
        return []

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: value for name, value in self.objects.items() if self.kinds[name] == kind}

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in self.objects.items():
            if isinstance(value, nn.Module):
                yield from ((f"{name}.{_plain(key)}", one) for key, one in value.named_parameters())
            elif isinstance(value, torch.Tensor):
                yield name, value

    def names_in(self, optimizer: str) -> list[str]:
        parameters = optimizers.parameters(self.objects[optimizer])
        if len(self._parameter_names.get(optimizer, ())) != len(parameters):
            known = {id(one): name for name, one in reversed(list(self.named_parameters()))}
            if any(id(one) not in known for one in parameters):
                raise InputError(
                    f"{optimizer} trains parameters that are not tracked. "
                    "Track their module or tensor before it, or with it."
                )
            self._parameter_names[optimizer] = [known[id(one)] for one in parameters]
        return self._parameter_names[optimizer]

    def device(self) -> torch.device:
        return next((parameter.device for _, parameter in self.named_parameters()), devices.CPU)

    def on_host(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """The tensors that are not to follow the model, when there is no live one to show where they belong."""
        if self.device() == devices.CPU:
            return []
        return [name for name, one in tensors.items() if one.is_cpu and self.kinds[name.split("/")[0]] != "optimizer"]

    def buffers(self) -> set[str]:
        """The names under which the modules' buffers are stored."""
        return {
            tree.child(name, _plain(key))
            for name, module in self.of_kind("module").items()
            for key, _ in module.named_buffers(remove_duplicate=False)
        }

    def capture(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The whole state as JSON, and its tensors, which are still the live ones."""
        tensors: dict[str, torch.Tensor] = {}
        return {name: tree.split(self._value(name), name, tensors) for name in self.objects}, tensors

    def _value(self, name: str) -> Any:
        live, kind = self.objects[name], self.kinds[name]
        if kind == "module":
            return {_plain(key): value for key, value in live.state_dict().items()}
        if kind == "optimizer":
            return optimizers.capture(live, self.names_in(name))
        if kind == "generator":
            return live.get_state()
        return live if kind in ("tensor", "dict", "list") else live.state_dict()

    def leaves(self) -> manifest.LeafDigests:
        state, tensors = self.capture()
        return manifest.leaves(state, {name: tree.describe(shards.whole(t)) for name, t in tensors.items()})

    def differences(self, saved: manifest.Manifest) -> list[str]:
        """The paths at which the live objects are not what a checkpoint holds."""
        live, expected = self.leaves(), saved.leaves()
        differing = []
        for path in manifest.differing_leaves(expected, live):
            name = path.partition("/")[0]
            kind = self.kinds.get(name) or saved.kinds[name]
            # Another PyTorch has further hyperparameters, and the scaler comes and goes with the precision.
            added = path not in expected and (kind == "scheduler" or f"{name}/param_groups/" in path)
            if not added and not (kind == "scaler" and (path in live) != (path in expected)):
                differing.append(path)
        return differing

    def restore(self, name: str, saved: CheckpointReader) -> None:
        live, kind = self.objects[name], self.kinds[name]
        if kind == "scaler" and not (live.is_enabled() and saved.state.get(name)):
            return
        if saved.kinds.get(name) != kind:
            there = console.some(f"{one} ({what})" for one, what in saved.kinds.items())
            raise InputError(f"The checkpoint has no {kind} named {name}. It has: {there}. Track the same.")
        if kind == "module":
            restore_module(live, saved, name)
        elif kind == "optimizer":
            optimizers.restore(live, self.names_in(name), saved, name)
        elif kind == "tensor":
            _require_fit(name, {name: live}, {name: saved.tensors.get(name)}, exact=True)
            saved.value(name, {name: live})
        elif kind == "generator":
            live.set_state(saved.value(name))
        else:
            self._load(name, _placed(saved.value(name, device=self.device()), self._value(name)))
            # Building a scheduler overwrote its optimizer's rates, and loading it does not undo that.
            for other, optimizer in self.of_kind("optimizer").items():
                if other in saved.state and getattr(live, "optimizer", None) is optimizer:
                    groups = saved.state[other]["param_groups"]
                    optimizers.put_settings(live.optimizer, tree.join(groups, lambda n: saved.read(n).clone()))

    def _load(self, name: str, value: Any) -> None:
        live = self.objects[name]
        if self.kinds[name] in ("dict", "list"):
            _refilled(live, value)
        else:
            live.load_state_dict(value)


def restore_module(
    module: nn.Module, saved: CheckpointReader, entry: str, *, exact: bool = True, skip: Collection[str] = ()
) -> None:
    """Copy saved weights into a module. Unless `exact`, they may be of another dtype."""
    state = module.state_dict()
    live = {_plain(key): value for key, value in state.items() if _plain(key) not in skip}
    stored = {key: saved.tensors.get(tree.child(entry, key)) for key in saved.state[entry]}
    _require_fit(entry, live, stored, exact)
    targets = {tree.child(entry, key): live[key] for key in live if stored[key] and not _is_extra(key)}
    values = saved.value(entry, targets, next((one.device for one in module.parameters()), devices.CPU))
    for key in state:
        state[key] = _placed(values.get(_plain(key), state[key]), state[key])
    module.load_state_dict(state)  # for extra state and hooks; the tensors are in place already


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


def _require_fit(entry: str, live: Mapping[str, Any], stored: Mapping[str, Any], exact: bool) -> None:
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


def _placed(saved: Any, live: Any) -> Any:
    """The saved value, with each tensor on the device of the live one that it replaces."""
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.to(live.device)
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: _placed(item, live.get(key)) for key, item in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        return type(saved)(_placed(*pair) for pair in zip(saved, live, strict=True))
    return saved


def _refilled(live: Any, saved: Any) -> Any:
    """The live container with the saved content, so that whoever holds it, or one inside it, sees that."""
    if isinstance(live, dict) and isinstance(saved, dict):
        items = {key: _refilled(live.get(key), item) for key, item in saved.items()}
        live.clear()
        live.update(items)
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = saved
    else:
        return saved
    return live


def _kind(name: str, value: Any) -> str:
    kind = next(kind for kind, of in _KINDS.items() if isinstance(value, of))
    if kind == "object" and not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise InputError(
            f"{name} is a {type(value).__name__}, which cannot be restored in place. "
            "Keep it in a dict and track that, or give it state_dict and load_state_dict."
        )
    return kind


def _unwrapped(value: Any) -> Any:
    while isinstance(value, nn.Module):
        if isinstance(value, nn.DataParallel | nn.parallel.DistributedDataParallel):
            value = value.module
        elif (compiled := dict(value.named_children()).get(torch_private.COMPILED)) is not None:
            value = compiled
        else:
            break
    return value


def _plain(key: str) -> str:
    return key.replace(f"{torch_private.COMPILED}.", "")
