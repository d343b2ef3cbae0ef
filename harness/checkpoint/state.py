"""Hold the live objects of a run under their names: capture them as one tree, and restore them in place."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.checkpoint import manifest, modules, shards, store, tree
from harness.checkpoint.live import per_rank
from harness.checkpoint.live.kinds import OPAQUE, RESTORE_ORDER, UNSAVED, kind_of
from harness.checkpoint.live.opaque import Opaque
from harness.checkpoint.live.tracked import Tracked, attributes_entry, buffers_entry
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.checkpoint.sharded import live as sharded_live
from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.ranks import Ranks

# The keys of each module's state when it was first tracked. A notebook tracks a half-trained module again.
_FIRST_KEYS: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


class Captured(NamedTuple):
    """Captured holds the tracked objects' state as JSON and tensors. Copy the tensors before training goes on."""

    kinds: dict[str, str]
    state: dict[str, Any]  # as JSON
    tensors: dict[str, torch.Tensor]  # which are still the live ones
    on_host: list[str]  # the paths of those that a restore leaves on the CPU


class State:
    """A State is the set of objects that a run tracks. It captures, restores and verifies them."""

    def __init__(
        self,
        checkpoints: Path | None = None,
        resumed: Manifest | None = None,
        ranks: Ranks | None = None,
        obtain: Callable[[Manifest, str], Path] | None = None,
    ) -> None:
        """Start with nothing tracked. `resumed` is the checkpoint to go on from, in the folder `checkpoints`.

        `obtain` gives the path of a sharded checkpoint's file, which need not be in that folder.
        """
        self._obtain = obtain
        self._checkpoints = checkpoints
        self._ranks = ranks or Ranks()
        self._resumed = per_rank.as_seen_by(self._ranks.rank, resumed) if resumed else None
        self._tracked = Tracked()
        self.objects = self._tracked.objects
        self.kinds = self._tracked.kinds
        self.replaced: list[str] | None = None  # for the manifest of the last capture

    # Tracking

    def add(self, objects: Mapping[str, Any]) -> list[str]:
        """Track the objects, and return their names in the order in which to restore them."""
        kinds = {name: OPAQUE if isinstance(value, Opaque) else kind_of(name, value) for name, value in objects.items()}
        names = sorted(objects, key=lambda name: RESTORE_ORDER.index(kinds[name]))
        for name in names:
            if name in self.objects:
                raise InputError(f"{name} is tracked already. Give each object a name of its own.")
            live = objects[name].thing if kinds[name] == OPAQUE else modules.unwrapped(objects[name])
            self._tracked.add(name, live, kinds[name])
            if kinds[name] == "module" and live not in _FIRST_KEYS:
                _FIRST_KEYS[live] = set(self._tracked.value(name))
        return names

    def not_yet_tracked(self) -> list[str]:
        """Return the names that the resumed checkpoint holds, and that are not tracked yet."""
        kinds = self._resumed.kinds if self._resumed else {}
        return [name for name in kinds if name not in self.kinds and kinds[name] not in ("scaler", UNSAVED)]

    def of_kind(self, kind: str) -> dict[str, Any]:
        """Return the tracked objects of one kind, such as "module", by name."""
        return self._tracked.of_kind(kind)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the parameters of the tracked modules, and the tracked tensors, with names such as model.fc.weight."""
        return self._tracked.named_parameters()

    def names_in(self, optimizer: str) -> list[str]:
        """Return the names of the parameters that a tracked optimizer trains, in its own order."""
        return self._tracked.names_in(optimizer)

    def device(self) -> torch.device:
        """Return the device of the first tracked parameter, or the CPU if there is none."""
        return self._tracked.device()

    def is_sharded(self) -> bool:
        """Return whether any tracked parameter is sharded, so that checkpoints are in format 2."""
        return any(shards.is_sharded(parameter) for _, parameter in self.named_parameters())

    def buffers(self) -> dict[str, list[str]]:
        """Return the keys of each module's buffers."""
        return {
            name: [modules.plain(key) for key, _ in module.named_buffers(remove_duplicate=False)]
            for name, module in self.of_kind("module").items()
        }

    def late_buffers(self, captured: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the keys of the buffers that each module has gained since it was tracked."""
        first_keys = {name: _FIRST_KEYS[module] for name, module in self.of_kind("module").items()}
        if all(captured[name].keys() <= keys for name, keys in first_keys.items()):
            return {}
        late = {name: [key for key in keys if key not in first_keys[name]] for name, keys in self.buffers().items()}
        return {name: keys for name, keys in late.items() if keys}

    def frozen(self) -> set[str]:
        """Return the paths of the modules' parameters that need no gradient."""
        return {
            tree.child(name, modules.plain(key))
            for name, module in self.of_kind("module").items()
            for key, parameter in module.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }

    def unbounded(self) -> set[str]:
        """Return the paths of the tensors that may rightly be infinite, as masks are: all buffers but BatchNorm's."""
        return {
            tree.child(name, modules.plain(key))
            for name, module in self.of_kind("module").items()
            for prefix, owner in module.named_modules(remove_duplicate=False)
            if not isinstance(owner, torch_private.BatchNorm)
            for key, _ in owner.named_buffers(prefix, recurse=False, remove_duplicate=False)
        }

    # Saving

    def of_this_rank(self) -> dict[str, Any]:
        """Return the state that DDP and FSDP do not keep alike on all ranks, ready to be gathered for `capture`."""
        self.replaced = self._tracked.note_save()
        names = [name for name, kind in self.kinds.items() if kind not in ("module", "optimizer")]
        values = self._tracked.compared_values(names) | self._tracked.uncompared_values()
        for name in self.objects:
            if buffers := self._tracked.unshared_buffers(name):
                values[buffers_entry(name)] = buffers
        return per_rank.sendable(values)

    def capture(self, of_ranks: Sequence[Mapping[str, Any]] = ()) -> Captured:
        """Return the state for a save, and remember which objects hold it, so that `roll_back_to` can go back to it.

        `of_ranks` has each rank's `of_this_rank()`. What another rank has differently gets an entry of its own.
        """
        self.replaced = self._tracked.note_save()
        values = self._tracked.compared_values(self.objects) | self._tracked.uncompared_values()
        if of_ranks and self.is_sharded():
            values |= of_ranks[0]  # under FSDP every rank writes, and all must write the same
            for name in self.of_kind("module"):
                values[name] |= values.pop(buffers_entry(name), {})
        for rank, rank_values in enumerate(of_ranks[1:], 1):
            for name in {**of_ranks[0], **rank_values}:
                value = rank_values.get(name, {})
                if digest_of(value) != digest_of(of_ranks[0].get(name, {})):
                    values[per_rank.entry_of(rank, name)] = value
        tensors: dict[str, torch.Tensor] = {}
        state = {entry: self._split(entry, value, tensors) for entry, value in values.items()}
        kinds = {entry: self.kinds.get(entry, UNSAVED) for entry in state}
        return Captured(kinds, state, tensors, self._on_host(tensors, kinds))

    def _split(self, entry: str, value: Any, tensors: dict[str, torch.Tensor], pack: bool = True) -> Any:
        """Return one entry as JSON, and put its tensors into `tensors`."""
        name = per_rank.shared_name(entry)
        is_torchs = self.kinds.get(name) in ("module", "optimizer")  # whose restore looks each tensor up by its path
        is_buffers = name in map(buffers_entry, self.objects)  # which are compared one by one with a module's
        try:
            node = tree.split(value, entry, tensors, pack and not (is_torchs or is_buffers))
        except tree.Unstorable as problem:
            if is_torchs or name not in self.kinds or name.startswith("_"):
                raise
            raise InputError(f"{problem} Or track the whole as {name}=harness.Opaque(...), which pickles it.") from None
        is_uncompared = self.kinds.get(name) == OPAQUE or name in map(attributes_entry, self.objects)
        return {manifest.UNCOMPARED: node} if is_uncompared else node

    def _on_host(self, tensors: Mapping[str, torch.Tensor], kinds: Mapping[str, str]) -> list[str]:
        """Return the paths of the tensors on the CPU beside an accelerator's model, which a restore leaves there."""
        if self.device() == devices.CPU:
            return []
        return [
            path
            for path, tensor in tensors.items()
            if tensor.is_cpu and not ("/state/" in path and kinds[path.split("/")[0]] == "optimizer")
        ]

    # Comparing

    def leaves(self, like: Manifest | None = None, in_format: int | None = None) -> manifest.LeafDigests:
        """Return a digest of each value in the live state, by path. Opaque objects and left-out attributes have none.

        With `like`, an entry is packed only if it is packed there: earlier releases packed none. The tensors' checksums
        are those of `in_format`, by default the format of `like` or else of a save. All ranks must call this together.
        """
        tensors: dict[str, torch.Tensor] = {}
        state = {}
        for entry, value in self._tracked.compared_values(self.objects).items():
            pack = like is None or (self.kinds.get(entry) != "module" and tree.is_packed(like.state.get(entry)))
            state[entry] = self._split(entry, value, tensors, pack)
        in_format = in_format or (like.format if like else None)
        if in_format == manifest.SHARDED_FORMAT or (in_format is None and self.is_sharded()):
            return manifest.leaves(state, sharded_live.describe_all(tensors, self._ranks))
        return manifest.leaves(state, {path: tree.describe(shards.whole(tensor)) for path, tensor in tensors.items()})

    def verify(self) -> list[str]:
        """Return the paths at which the objects differ from the resumed checkpoint. Refuse what cannot be saved."""
        missing = self.not_yet_tracked()
        if missing:
            raise InputError(f"The checkpoint holds {console.some(missing)} too. Track the same as before.")
        if self._resumed:
            return self.differences(self._resumed)
        self.capture()  # what cannot be saved is better found now
        return []

    def differences(self, saved: Manifest) -> list[str]:
        """Return the paths at which the live objects are not what a checkpoint holds."""
        live = self.leaves(like=saved)
        expected = saved.leaves()
        for name in self.of_kind("module"):  # this rank's own buffers stand in for rank 0's
            for key in saved.state.get(buffers_entry(name), ()):
                expected[f"{name}/{key}"] = expected.pop(f"{buffers_entry(name)}/{key}")
        differing = []
        for path in manifest.differing_leaves(expected, live):
            name = path.partition("/")[0]
            kind = self.kinds.get(name) or saved.kinds.get(name)
            # Another PyTorch has further hyperparameters, and the scaler comes and goes with the precision.
            is_setting = kind == "scheduler" or f"{name}/param_groups/" in path or "/wrapped/" in path
            is_new_setting = is_setting and path not in expected
            is_other_precision = kind == "scaler" and (path in live) != (path in expected)
            if not (is_new_setting or is_other_precision or kind == OPAQUE):
                differing.append(path)
        return differing

    # Restoring

    def restore_all(self, names: Iterable[str]) -> None:
        """Restore the named objects from the resumed checkpoint, if there is one."""
        source = self._resumed
        if self._checkpoints and source:  # opened anew each time, since Windows cannot prune a file that is mapped
            obtain = functools.partial(self._obtain, source) if self._obtain else None
            reader = CheckpointReader.at(store.path_of(self._checkpoints, source.step), source, obtain)
            for name in sorted(names, key=lambda name: RESTORE_ORDER.index(self.kinds[name])):
                self.restore(name, reader)

    def roll_back_to(self, saved: Manifest) -> None:
        """Put every object back as it was at the last save, whose manifest is `saved`, and go on from that."""
        self._resumed = per_rank.as_seen_by(self._ranks.rank, saved)
        for name, optimizer in self.of_kind("optimizer").items():  # a script may have unfrozen layers since
            count = len(saved.state[name]["param_groups"])
            for group in optimizer.param_groups[count:]:
                for parameter in group["params"]:
                    optimizer.state.pop(parameter, None)
            del optimizer.param_groups[count:]
        self.restore_all(self.objects)

    def restore(self, name: str, saved: CheckpointReader, exact: bool = True) -> None:
        """Restore one tracked object in place. Unless `exact`, a module's saved weights may be of another dtype."""
        self._tracked.restore(name, saved, exact)


def digest_of(value: Any) -> str:
    """Return a digest of any value that a checkpoint can hold. Equal values have equal digests."""
    tensors: dict[str, torch.Tensor] = {}
    state = {"": tree.split(value, "", tensors, pack=True)}
    return manifest.digest(manifest.leaves(state, {path: tree.describe(tensor) for path, tensor in tensors.items()}))
