"""Read the state out of each kind of tracked object, and put a saved state back into it.

An object's entry in a checkpoint has its name. It may have two further entries: `_<name>_unsaved` for a module's
buffers that no `state_dict` holds, and `_<name>_attributes` for what another object's `state_dict` leaves out.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.checkpoint import modules, optimizers, shards, tree
from harness.checkpoint.live.anchors import Anchors
from harness.checkpoint.live.kinds import OPAQUE, VALUES, kind_of
from harness.checkpoint.live.left_out import LeftOut
from harness.checkpoint.live.opaque import Pickled
from harness.checkpoint.reader import CheckpointReader
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices


def unsaved_entry(name: str) -> str:
    """Return the name of the entry for a module's buffers and metric sums that its `state_dict` lacks."""
    return f"_{name}_unsaved"


def buffers_entry(name: str) -> str:
    """Return the name of the entry for one rank's own buffers in a module that FSDP has sharded."""
    return f"_{name}_buffers"


def attributes_entry(name: str) -> str:
    """Return the name of the entry for the attributes that an object's `state_dict` leaves out."""
    return f"_{name}_attributes"


class Tracked:
    """Tracked holds a run's objects by name, with what must be remembered about each to restore it in place."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.kinds: dict[str, str] = {}
        self._anchors = Anchors()
        self._unsaved: dict[str, modules.Unsaved] = {}
        self._left_out: dict[str, LeftOut] = {}
        self._pickled: dict[str, Pickled] = {}
        self._parameter_names: dict[str, list[str]] = {}

    def add(self, name: str, live: Any, kind: str) -> None:
        """Start to track an object, as it is now."""
        self.objects[name] = live
        self.kinds[name] = kind
        is_the_harness_own = name.startswith("_") or type(live).__module__.startswith("harness.")
        if kind == "module":
            self._unsaved[name] = modules.Unsaved(live)
        elif kind == OPAQUE:
            self._pickled[name] = Pickled(name, live)
        elif kind not in ("tensor", "scaler") and not is_the_harness_own:
            self._left_out[name] = LeftOut(name, live, self._ids)
        if kind == "optimizer":
            self.names_in(name)  # now, because IPEX replaces the parameters later
        for entry, holder in self._holders(name).items():
            self._anchors.add(entry, holder)

    def of_kind(self, kind: str) -> dict[str, Any]:
        """Return the objects of one kind, by name."""
        return {name: live for name, live in self.objects.items() if self.kinds[name] == kind}

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the modules' parameters and the tracked tensors, each with its name."""
        for name, live in self.objects.items():
            if isinstance(live, torch.nn.Module):
                for key, parameter in live.named_parameters():
                    yield f"{name}.{modules.plain(key)}", parameter
            elif isinstance(live, torch.Tensor):
                yield name, live

    def names_in(self, optimizer: str) -> list[str]:
        """Return the names of an optimizer's parameters, in its order. A tied parameter goes by its first name."""
        parameters = optimizers.parameters(self.objects[optimizer])
        if len(self._parameter_names.get(optimizer, ())) != len(parameters):
            names = {id(parameter): name for name, parameter in reversed(list(self.named_parameters()))}
            if any(id(parameter) not in names for parameter in parameters):
                raise InputError(
                    f"{optimizer} trains parameters that are not tracked. "
                    "Track their module or tensor before it, or with it."
                )
            self._parameter_names[optimizer] = [names[id(parameter)] for parameter in parameters]
        return self._parameter_names[optimizer]

    def device(self) -> torch.device:
        """Return the device of the first parameter, or the CPU if there is none."""
        return next((parameter.device for _, parameter in self.named_parameters()), devices.CPU)

    def _ids(self) -> set[int]:
        """Return the ids of the tracked objects, of the modules in them, and of the optimizers that they wrap."""
        ids = set(map(id, self.objects.values()))
        for module in self.of_kind("module").values():
            ids.update(map(id, module.modules()))
        for optimizer in self.of_kind("optimizer").values():
            ids.update(map(id, optimizers.wrapped(optimizer).values()))
        return ids

    def _holders(self, name: str) -> dict[str, Any]:
        """Return, by entry, the values that hold an object's tensors and containers, which a script may hold too."""
        live = self.objects[name]
        kind = self.kinds[name]
        holders = {}
        if kind == "module":
            holders[unsaved_entry(name)] = self._unsaved[name].values()
        elif kind == "optimizer":
            holders[name] = optimizers.tensor_settings(live)
        elif kind in VALUES or (kind == "object" and name in self._left_out):
            holders[name] = live
        if name in self._left_out:
            holders[attributes_entry(name)] = self._left_out[name].attributes()
        return holders

    # Saving

    def value(self, name: str) -> Any:
        """Return an object's state, whose tensors are the live ones."""
        live = self.objects[name]
        kind = self.kinds[name]
        if kind == "module":
            return {modules.plain(key): value for key, value in live.state_dict().items()}
        if kind == "optimizer":
            return optimizers.capture(live, self.names_in(name))
        if kind == "generator":
            return live.get_state()
        return live if kind == "tensor" or kind in VALUES else live.state_dict()

    def compared_values(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the entries that equal runs have equal: the named objects', and every module's unsaved buffers."""
        values = {name: self.value(name) for name in names if self.kinds[name] != OPAQUE}
        for name, unsaved in self._unsaved.items():
            if changed := unsaved.changed():
                values[unsaved_entry(name)] = changed
        return values

    def uncompared_values(self) -> dict[str, Any]:
        """Return the entries that may differ between equal runs: pickles, and left-out attributes."""
        values: dict[str, Any] = {name: pickled.dump(self._ids()) for name, pickled in self._pickled.items()}
        for name, left_out in self._left_out.items():
            if changed := left_out.changed():
                values[attributes_entry(name)] = changed
        return values

    def unshared_buffers(self, name: str) -> dict[str, torch.Tensor]:
        """Return the buffers in a sharded module's state, which FSDP lets drift apart on the ranks."""
        if self.kinds[name] != "module" or not any(map(shards.is_sharded, self.objects[name].parameters())):
            return {}
        keys = {modules.plain(key) for key, _ in self.objects[name].named_buffers(remove_duplicate=False)}
        return {key: value for key, value in self.value(name).items() if key in keys and not shards.is_sharded(value)}

    def note_save(self) -> list[str] | None:
        """Remember which objects hold the state that is being saved, and return the manifest's `replaced`."""
        holders = {entry: holder for name in self.objects for entry, holder in self._holders(name).items()}
        for entry, holder in holders.items():
            self._anchors.note(entry, holder)
        return self._anchors.replaced(holders)

    # Restoring

    def restore(self, name: str, saved: CheckpointReader, exact: bool) -> None:
        """Restore one object in place, with its further entries."""
        live = self.objects[name]
        kind = self.kinds[name]
        if kind == "scaler" and not (live.is_enabled() and saved.state.get(name)):
            return
        if (
            kind == OPAQUE and saved.kinds.get(name, OPAQUE) != OPAQUE
        ):  # it was tracked as it is, until an error's advice
            as_before = Tracked()
            as_before.add(name, live, kind_of(name, live))
            as_before.restore(name, saved, exact)
            return
        if saved.kinds.get(name) != kind:
            held = console.some(f"{entry} ({its_kind})" for entry, its_kind in saved.kinds.items() if entry[0] != "_")
            raise InputError(f"The checkpoint has no {kind} named {name}. It has: {held}. Track the same.")
        if saved.folder and saved.replaced is None and kind in ("dict", "list", "optimizer"):
            self._anchors.warn_of_new_objects(name)

        left_out = self._left_out.get(name)
        attributes = self._further_entry(attributes_entry(name), saved)
        if left_out:
            left_out.put(left_out.rewind(attributes))
        self._load(name, saved, exact)
        if left_out:
            left_out.put(modules.placed(attributes, left_out.attributes()))
            left_out.put(self._anchors.refill(attributes_entry(name), left_out.attributes(), saved.replaced))
        if kind == "object" and left_out:
            self._anchors.refill(name, live, saved.replaced)
        for entry, holder in self._holders(name).items():
            self._anchors.note(entry, holder)

    def _further_entry(self, entry: str, saved: CheckpointReader) -> dict[str, Any]:
        return saved.value(entry, device=self.device()) if entry in saved.state else {}

    def _load(self, name: str, saved: CheckpointReader, exact: bool) -> None:
        """Load an object's own entry, in the way of its kind."""
        live = self.objects[name]
        kind = self.kinds[name]
        if kind == "module":
            modules.restore(live, saved, name, exact=exact)
            if own_buffers := self._further_entry(buffers_entry(name), saved):
                for key, buffer in self.unshared_buffers(name).items():
                    buffer.copy_(own_buffers[key])
            unsaved = self._unsaved[name]
            unsaved.load(self._further_entry(unsaved_entry(name), saved))
            unsaved.put(self._anchors.refill(unsaved_entry(name), unsaved.values(), saved.replaced))
        elif kind == "optimizer":
            optimizers.restore(live, self.names_in(name), saved, name)
            self._keep_tensor_settings(name, saved)
        elif kind == "tensor":
            remedy = f"Create {name} with the shape and dtype that it has there."
            modules.require_fit(name, {name: live}, {name: saved.tensors.get(name)}, exact=True, remedy=remedy)
            saved.value(name, {name: live})
        elif kind == "generator":
            live.set_state(saved.value(name))
        elif kind == OPAQUE:
            self._pickled[name].load(saved.value(name))
        elif kind in VALUES:
            value = modules.placed(saved.value(name, device=self.device()), live)
            if self._anchors.refill(name, value, saved.replaced) is not live and kind != "tuple":
                raise InputError(f"{name} cannot take the state in the checkpoint. Create it as it was, and writable.")
        else:
            live.load_state_dict(modules.placed(saved.value(name, device=self.device()), self.value(name)))
            self._restore_rates(live, saved)

    def _restore_rates(self, scheduler: Any, saved: CheckpointReader) -> None:
        """Put the saved rates back into a scheduler's optimizer: building it overwrote them, and loading it did not."""
        driven: Any = getattr(scheduler, "optimizer", None)
        for name, optimizer in self.of_kind("optimizer").items():
            if name in saved.state and optimizer is driven:
                groups = tree.join(saved.state[name]["param_groups"], lambda path: saved.read(path).clone())
                optimizers.put_settings(optimizer, groups)
                self._keep_tensor_settings(name, saved)

    def _keep_tensor_settings(self, name: str, saved: CheckpointReader) -> None:
        """Give an optimizer back its own tensors, such as a learning rate, filled with the loaded values."""
        optimizer = self.objects[name]
        settings = self._anchors.refill(name, optimizers.tensor_settings(optimizer), saved.replaced)
        optimizers.put_tensor_settings(optimizer, settings)
