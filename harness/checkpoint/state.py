"""The live objects of a run as one named tree: capturing it, and restoring it in place."""

import dataclasses
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint import manifest, modules, optimizers, shards, store, tree
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices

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
UNSAVED = "unsaved"  # the kind of a module's further entry, which is there only while it has something to hold

# In a notebook, a module that is half trained is tracked again. What it was at first must not change with that.
_FIRST_SEEN: "weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, Any], set[str]]]" = weakref.WeakKeyDictionary()


def _unsaved(name: str) -> str:
    return f"_{name}_unsaved"


class Captured(NamedTuple):
    kinds: dict[str, str]
    state: dict[str, Any]  # as JSON
    tensors: dict[str, torch.Tensor]  # which are still the live ones
    on_host: list[str]


class State:
    def __init__(
        self, checkpoints: Path | None = None, resumed: manifest.Manifest | None = None, rank: int = 0
    ) -> None:
        """`resumed` is the checkpoint to go on from."""
        self._checkpoints, self._resumed = checkpoints, resumed and _as_for(rank, resumed)
        self.objects: dict[str, Any] = {}
        self.kinds: dict[str, str] = {}
        self._unsaved: dict[str, modules.Unsaved] = {}
        self._first_keys: dict[str, set[str]] = {}
        self._parameter_names: dict[str, list[str]] = {}

    def add(self, objects: Mapping[str, Any]) -> list[str]:
        """Take objects in, and return their names in the order in which to restore them."""
        kinds = {name: _kind(name, value) for name, value in objects.items()}
        names = sorted(objects, key=lambda name: list(_KINDS).index(kinds[name]))
        for name in names:
            if name in self.objects:
                raise InputError(f"{name} is tracked already. Give each object a name of its own.")
            self.objects[name], self.kinds[name] = modules.unwrapped(objects[name]), kinds[name]
            if kinds[name] == "module":
                if (module := self.objects[name]) not in _FIRST_SEEN:
                    _FIRST_SEEN[module] = modules.Unsaved.first_values(module), set(self._value(name))
                self._unsaved[name] = modules.Unsaved(module, _FIRST_SEEN[module][0])
                self._first_keys[name] = _FIRST_SEEN[module][1]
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
        return [name for name in kinds if name not in self.kinds and kinds[name] not in ("scaler", UNSAVED)]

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
                yield from ((f"{name}.{modules.plain(key)}", one) for key, one in value.named_parameters())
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

    def buffers(self) -> dict[str, list[str]]:
        """For each module, the keys of its buffers."""
        named = {name: one.named_buffers(remove_duplicate=False) for name, one in self.of_kind("module").items()}
        return {name: [modules.plain(key) for key, _ in buffers] for name, buffers in named.items()}

    def late_buffers(self, captured: Mapping[str, Any]) -> dict[str, list[str]]:
        """Those that a module did not have when it was tracked."""
        if all(captured[name].keys() <= keys for name, keys in self._first_keys.items()):
            return {}
        late = {
            name: [key for key in keys if key not in self._first_keys[name]] for name, keys in self.buffers().items()
        }
        return {name: keys for name, keys in late.items() if keys}

    def frozen(self) -> set[str]:
        named = ((name, one.named_parameters(remove_duplicate=False)) for name, one in self.of_kind("module").items())
        return {
            tree.child(name, modules.plain(key)) for name, pairs in named for key, one in pairs if not one.requires_grad
        }

    def unbounded(self) -> set[str]:
        """The tensors that may rightly be infinite, as masks and minima are: all buffers but BatchNorm's."""
        return {
            tree.child(name, modules.plain(key))
            for name, module in self.of_kind("module").items()
            for prefix, owner in module.named_modules(remove_duplicate=False)
            if not isinstance(owner, torch_private.BatchNorm)
            for key, _ in owner.named_buffers(prefix, recurse=False, remove_duplicate=False)
        }

    def _values(self, names: Iterable[str]) -> dict[str, Any]:
        values = {name: self._value(name) for name in names}
        return values | {_unsaved(name): changed for name, one in self._unsaved.items() if (changed := one.changed())}

    def of_this_rank(self) -> dict[str, Any]:
        """The state that DDP and FSDP do not keep alike on all ranks, such as running totals, as it can be sent."""
        values = self._values(name for name, kind in self.kinds.items() if kind not in ("module", "optimizer"))
        whole = {
            name: one for name, one in values.items() if not any(map(shards.is_sharded, torch_private.tree_leaves(one)))
        }
        return torch_private.tree_map_only(torch.Tensor, lambda one: one.detach().cpu(), whole)

    def capture(self, of_ranks: Sequence[Mapping[str, Any]] = ()) -> Captured:
        """What another rank has differently from the first gets an entry of its own."""
        values = self._values(self.objects)
        sharded = bool(of_ranks) and any(shards.is_sharded(one) for _, one in self.named_parameters())
        for rank, theirs in enumerate(of_ranks):
            for name in {**of_ranks[0], **theirs}:
                if not rank:  # under FSDP every rank writes, and all must write the same
                    values[name] = theirs[name] if sharded else values[name]
                elif digest_of(theirs.get(name, {})) != digest_of(of_ranks[0].get(name, {})):
                    values[f"_rank{rank}_{name}"] = theirs.get(name, {})
        tensors: dict[str, torch.Tensor] = {}
        state = {name: tree.split(value, name, tensors) for name, value in values.items()}
        kinds = {name: self.kinds.get(name, UNSAVED) for name in state}
        # These are not to follow the model, when there is no live tensor to show where they belong.
        on_host = [] if self.device() == devices.CPU else [name for name, one in tensors.items() if one.is_cpu]
        on_host = [name for name in on_host if "/state/" not in name or kinds[name.split("/")[0]] != "optimizer"]
        return Captured(kinds, state, tensors, on_host)

    def _value(self, name: str) -> Any:
        live, kind = self.objects[name], self.kinds[name]
        if kind == "module":
            return {modules.plain(key): value for key, value in live.state_dict().items()}
        if kind == "optimizer":
            return optimizers.capture(live, self.names_in(name))
        if kind == "generator":
            return live.get_state()
        return live if kind in ("tensor", "dict", "list") else live.state_dict()

    def leaves(self) -> manifest.LeafDigests:
        _, state, tensors, _ = self.capture()
        return manifest.leaves(state, {name: tree.describe(shards.whole(t)) for name, t in tensors.items()})

    def differences(self, saved: manifest.Manifest) -> list[str]:
        """The paths at which the live objects are not what a checkpoint holds."""
        live, expected = self.leaves(), saved.leaves()
        differing = []
        for path in manifest.differing_leaves(expected, live):
            name = path.partition("/")[0]
            kind = self.kinds.get(name) or saved.kinds.get(name)
            # Another PyTorch has further hyperparameters, and the scaler comes and goes with the precision.
            added = path not in expected and (
                kind == "scheduler" or f"{name}/param_groups/" in path or "/wrapped/" in path
            )
            if not added and not (kind == "scaler" and (path in live) != (path in expected)):
                differing.append(path)
        return differing

    def restore(self, name: str, saved: CheckpointReader, exact: bool = True) -> None:
        live, kind = self.objects[name], self.kinds[name]
        if kind == "scaler" and not (live.is_enabled() and saved.state.get(name)):
            return
        if saved.kinds.get(name) != kind:
            there = console.some(f"{one} ({what})" for one, what in saved.kinds.items())
            raise InputError(f"The checkpoint has no {kind} named {name}. It has: {there}. Track the same.")
        if kind == "module":
            modules.restore(live, saved, name, exact=exact)
            unsaved = _unsaved(name)
            self._unsaved[name].load(saved.value(unsaved, device=self.device()) if unsaved in saved.state else {})
        elif kind == "optimizer":
            optimizers.restore(live, self.names_in(name), saved, name)
        elif kind == "tensor":
            modules.require_fit(name, {name: live}, {name: saved.tensors.get(name)}, exact=True)
            saved.value(name, {name: live})
        elif kind == "generator":
            live.set_state(saved.value(name))
        else:
            self._load(name, modules.placed(saved.value(name, device=self.device()), self._value(name)))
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


def digest_of(value: Any) -> str:
    tensors: dict[str, torch.Tensor] = {}
    state = {"": tree.split(value, "", tensors)}
    return manifest.digest(manifest.leaves(state, {name: tree.describe(one) for name, one in tensors.items()}))


def _as_for(rank: int, saved: manifest.Manifest) -> manifest.Manifest:
    """The checkpoint as one rank sees it."""
    state = {name: entry for name, entry in saved.state.items() if not re.match(r"_rank\d+_", name)}
    mine = f"_rank{rank}_"
    state |= {name.removeprefix(mine): entry for name, entry in saved.state.items() if name.startswith(mine)}
    kinds = {name: saved.kinds.get(name, UNSAVED) for name in state}
    state = {name: entry for name, entry in state.items() if entry or kinds[name] != UNSAVED}
    return dataclasses.replace(saved, state=state, kinds={name: kinds[name] for name in state})
