"""Save what differs between a script's ranks, such as a running total, as entries named `_rank<N>_<name>`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from harness.checkpoint import shards
from harness.checkpoint.live.kinds import UNSAVED
from harness.checkpoint.manifest import Manifest
from harness.runtime import torch_private

_PREFIX = re.compile(r"^_rank\d+_")


def entry_of(rank: int, name: str) -> str:
    """Return the name of the entry that holds another rank's version of the entry `name`."""
    return f"_rank{rank}_{name}"


def shared_name(entry: str) -> str:
    """Return an entry's name without the prefix of its rank, if it has one."""
    return _PREFIX.sub("", entry)


def sendable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that hold no sharded tensor, with their tensors on the CPU, ready to go to another rank."""
    whole = {
        name: value
        for name, value in values.items()
        if not any(map(shards.is_sharded, torch_private.tree_leaves(value)))
    }
    return torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), whole)


def as_seen_by(rank: int, saved: Manifest) -> Manifest:
    """Return a manifest in which a rank's own entries stand in for rank 0's, and those of other ranks are gone."""
    state = {name: entry for name, entry in saved.state.items() if not _PREFIX.match(name)}
    prefix = entry_of(rank, "")
    state |= {name.removeprefix(prefix): entry for name, entry in saved.state.items() if name.startswith(prefix)}
    kinds = {name: saved.kinds.get(name, UNSAVED) for name in state}
    # An empty further entry says that this rank has none, although rank 0 has.
    state = {name: entry for name, entry in state.items() if entry or kinds[name] != UNSAVED}
    return dataclasses.replace(saved, state=state, kinds={name: kinds[name] for name in state})
