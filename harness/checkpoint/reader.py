"""Read the state that is to be restored, from a checkpoint's files or from values in memory."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from harness.checkpoint import frozen, shards, tree
from harness.checkpoint.manifest import SHARDED_FORMAT, Manifest
from harness.checkpoint.sharded.reading import Obtain, ShardFiles
from harness.runtime.hardware import devices

EVAL_WEIGHTS = "_eval_weights"  # the entry with the weights that a schedule-free optimizer evaluates with


class Unread(NamedTuple):
    """Unread stands for a tensor that is still in its checkpoint's files."""

    source: "CheckpointReader"
    name: str

    @property
    def outline(self) -> dict[str, Any]:
        """Return the tensor's dtype and shape."""
        return {key: self.source.tensors[self.name][key] for key in ("dtype", "shape")}


@dataclass(frozen=True)
class CheckpointReader:
    """A CheckpointReader turns the entries of a saved state back into values, reading each tensor when it is needed."""

    state: Mapping[str, Any]  # as `tree.split` left it
    kinds: Mapping[str, str]
    tensors: Mapping[str, Mapping[str, Any]]  # the dtype and shape of each
    read: Callable[[str], torch.Tensor]  # may give a view of a mapped file, which must not be kept
    folder: Path | None = None
    _manifest: Manifest | None = None
    _fill_rows: Callable[[str, int, torch.Tensor], None] | None = None  # for a source that can read some rows alone

    @staticmethod
    def at(
        folder: Path, manifest: Manifest, obtain: Obtain | None = None, verifying: bool = False
    ) -> "CheckpointReader":
        """Return a reader of the checkpoint in `folder`. The other arguments are for format 2's `ShardFiles`."""
        if manifest.format == SHARDED_FORMAT:
            files = ShardFiles(folder, manifest, obtain, verifying)
            entries = manifest.state, manifest.kinds, manifest.tensors
            return CheckpointReader(*entries, files.read, folder, manifest, files.fill)
        names, read_own = open_tensors([folder / Path(name).name for name in manifest.files])
        own = set(names)
        read_frozen = frozen.open_all(folder.parent, manifest)

        def read(name: str) -> torch.Tensor:
            if name in own:
                return read_own(name)
            outline = manifest.tensors[name]
            dtype = getattr(torch, outline["dtype"])
            padded = torch.from_numpy(read_frozen(outline["checksum"]))
            return padded[: math.prod(outline["shape"]) * dtype.itemsize].view(dtype).view(outline["shape"])

        return CheckpointReader(manifest.state, manifest.kinds, manifest.tensors, read, folder, manifest)

    @property
    def manifest(self) -> Manifest:
        """The manifest of the checkpoint that is being read."""
        assert self._manifest, "only a checkpoint in files has one"
        return self._manifest

    @property
    def replaced(self) -> list[str] | None:
        """The paths at which the script had replaced the objects that it tracked, if the checkpoint says."""
        return self._manifest.replaced if self._manifest else None

    @staticmethod
    def of(values: Mapping[str, Any], kinds: Mapping[str, str]) -> "CheckpointReader":
        """Return a reader of values in memory, such as those of another program's checkpoint."""
        tensors: dict[str, torch.Tensor] = {}
        state = {name: tree.split(value, name, tensors) for name, value in values.items()}
        outlines = {name: tree.outline(tensor) for name, tensor in tensors.items()}
        return CheckpointReader(state, kinds, outlines, tensors.__getitem__)

    @staticmethod
    def of_weights(entry: str, weights: Mapping[str, Any]) -> "CheckpointReader":
        """Return a reader of one module's weights, which may be in memory or `Unread`."""
        unread = {key: value for key, value in weights.items() if isinstance(value, Unread)}
        rest = CheckpointReader.of({entry: {key: weights[key] for key in weights if key not in unread}}, {})
        paths = {key: tree.child(entry, key) for key in unread}
        places = {name: Unread(rest, name) for name in rest.tensors} | {paths[key]: unread[key] for key in unread}
        return CheckpointReader(
            {entry: rest.state[entry] | {key: {"$tensor": path} for key, path in paths.items()}},
            {entry: "module"},
            {path: place.outline for path, place in places.items()},
            lambda path: places[path].source.read(places[path].name),
            _fill_rows=lambda path, start, target: places[path].source.fill_rows(places[path].name, start, target),
        )

    def buffers(self, name: str) -> list[str]:
        """Return the keys of a module's entry that are known to have been buffers."""
        return self._manifest.notes.buffers.get(name, []) if self._manifest else []

    def value(
        self, name: str, targets: Mapping[str, torch.Tensor] | None = None, device: torch.device = devices.CPU
    ) -> Any:
        """Return an entry's value. A tensor whose path is in `targets` is copied there; others are new on `device`."""
        filled = dict(targets or {})
        self._fill(filled)
        on_host = set(self._manifest.on_host if self._manifest else ())

        def fetch(key: str) -> torch.Tensor:
            if key in filled:
                return filled[key]
            tensor = self.read(key)
            stays_on_host = key in on_host or tensor.dtype == torch.uint8  # a generator's state is bytes
            return tensor.to(devices.CPU if stays_on_host else device, copy=True)

        return tree.join(self.state[name], fetch)

    def weights(self, name: str) -> dict[str, Any]:
        """Return a module's weights as they are for evaluation. Some optimizers train on other weights than those."""
        weights = self.value(name)
        if name == "model" and EVAL_WEIGHTS in self.state:
            weights |= self.value(EVAL_WEIGHTS)
        return weights

    def unread(self, name: str) -> dict[str, Any]:
        """Return a module's entry, in which each plain tensor is left `Unread`."""
        node = self.state[name]
        if any(key.startswith("$") for key in node):  # it is no plain dict
            return self.value(name)
        return {
            key: Unread(self, item["$tensor"])
            if isinstance(item, dict) and "$tensor" in item
            else tree.join(item, lambda path: self.read(path).clone())
            for key, item in node.items()
        }

    def unread_weights(self, name: str) -> dict[str, Any]:
        """Return what `weights` does, with each plain tensor left `Unread`."""
        has_others = name == "model" and EVAL_WEIGHTS in self.state
        return self.unread(name) | (self.unread(EVAL_WEIGHTS) if has_others else {})

    def fill_rows(self, name: str, start: int, target: torch.Tensor) -> None:
        """Copy as many rows of a saved tensor as `target` has into it, beginning with the row `start`."""
        if self._fill_rows:
            self._fill_rows(name, start, target)
            return
        saved = self.read(name)  # of a mapped file, only the pages of these rows are touched
        target.copy_(saved if saved.shape == target.shape else saved[start : start + len(target)])

    @torch.no_grad()
    def _fill(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Copy saved tensors into live ones. Of a sharded tensor, each rank fills its own part."""
        for name, target in targets.items():
            if shards.is_in_rows(target):
                self.fill_rows(name, shards.first_row(target), shards.local(target))
            else:
                target.copy_(shards.cut(self.read(name), like=target))


def open_tensors(paths: list[Path]) -> tuple[list[str], Callable[[str], torch.Tensor]]:
    """Return the tensor names in safetensors files, and a function that reads a whole tensor from all its shards."""
    places: dict[str, list[tuple[Any, list[int]]]] = defaultdict(list)
    for path in paths:
        file = safetensors.safe_open(path, "pt")
        sharding = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
        for name in file.keys():  # noqa: SIM118
            places[name].append((file, sharding.get(name, {}).get("saved_offsets", [])))

    def read(name: str) -> torch.Tensor:
        return assembled([(file.get_tensor(name), offsets) for file, offsets in places[name]])

    return list(places), read


def assembled(parts: Sequence[tuple[torch.Tensor, Sequence[int]]]) -> torch.Tensor:
    """Return the whole tensor that shards make up, each given with its offsets."""
    if len(parts) == 1:
        return parts[0][0]
    boxes = [[slice(at, at + size) for at, size in zip(offsets, part.shape, strict=True)] for part, offsets in parts]
    whole = parts[0][0].new_empty([max(side.stop for side in sides) for sides in zip(*boxes, strict=True)])
    for box, (part, _) in zip(boxes, parts, strict=True):
        whole[tuple(box)] = part
    return whole
