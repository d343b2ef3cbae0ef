"""Compute format 2's checksums of live tensors, with each rank hashing only what it holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from harness.checkpoint import shards
from harness.checkpoint.sharded import blocks
from harness.checkpoint.sharded.blocks import Summary
from harness.runtime.ranks import Ranks

Entries = dict[str, dict[str, Any]]


def describe_all(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> Entries:
    """Return each tensor's entry in a manifest. All ranks must call this together."""
    entries = {}
    summaries = {}
    for name, tensor in tensors.items():
        if shards.is_split(tensor):
            own = shards.own_rows(tensor)
            summaries[name] = blocks.summarize(own.rows, own.start, tensor.shape)
        else:
            entries[name] = blocks.describe(shards.local(tensor))
    return entries | ranks.combine(summaries, _combine_all)


def _combine_all(of_ranks: Sequence[Mapping[str, Summary]]) -> Entries:
    names = dict.fromkeys(name for summaries in of_ranks for name in summaries)
    return {name: _combine(name, [summaries[name] for summaries in of_ranks if name in summaries]) for name in names}


def _combine(name: str, summaries: Sequence[Summary]) -> dict[str, Any]:
    """Return a tensor's entry. Where several ranks hold the same rows, as under HSDP, all of them must agree."""
    by_span = {(summary.start, summary.stop): summary for summary in summaries}
    entry = blocks.combine(name, by_span.values())
    if any(summary != by_span[summary.start, summary.stop] for summary in summaries):
        entry["checksum"] = "its replicas differ"
    return entry
