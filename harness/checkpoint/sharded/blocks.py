"""Compute format 2's checksum of a tensor, to which each rank contributes the rows that it holds.

A whole tensor's xxh3 cannot be made from those of its shards. So the tensor is cut into blocks of rows, each block is
hashed with its number as the seed, and the hashes are added up. The blocks follow from the shape alone, so the sum is
the same however the tensor is sharded. Of a block that two ranks share, each passes on its bytes instead.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from harness.checkpoint import manifest_shape, tree
from harness.runtime.errors import RunError

LEAST_BLOCK_BYTES = 16 << 10  # this is part of the format
_BYTES_PER_TURN = 2 << 20  # xxhash keeps the GIL for blocks this small, so other threads get a turn this often


class Summary(NamedTuple):
    """A Summary is what one rank contributes to a tensor's checksum."""

    outline: dict[str, Any]  # the dtype and shape of the whole tensor
    start: int  # the first of the rank's rows
    stop: int
    total: int  # of the hashes of the blocks that lie wholly within those rows
    edges: tuple[tuple[int, bytes], ...]  # the number of each other block that they touch, and their bytes in it


def row_bytes(outline: Mapping[str, Any]) -> int:
    """Return the size of one row of a tensor, which is one index of its first dimension."""
    return math.prod(outline["shape"][1:]) * getattr(torch, outline["dtype"]).itemsize


def summarize(rows: torch.Tensor, start: int, shape: Sequence[int]) -> Summary:
    """Hash some rows of a tensor of `shape`, the first of which has the number `start`."""
    outline = {**tree.outline(rows), "shape": list(shape)}
    if list(rows.shape[1:]) != list(shape[1:]):
        raise RunError(f"A shard of shape {list(rows.shape)} is no part of a tensor of shape {list(shape)}.")
    content = tree.content_of(rows).data
    row = row_bytes(outline)
    block = row or LEAST_BLOCK_BYTES
    while block < LEAST_BLOCK_BYTES:  # by doubling, so that the usual shards begin and end with a block
        block *= 2
    size = row * manifest_shape.row_count(shape)
    first = start * row
    end = first + len(content)
    total = 0
    edges = []
    for number in range(first // block, math.ceil(end / block)) if content else ():
        begins = number * block
        part = content[max(begins - first, 0) : begins + block - first]
        if len(part) == min(block, size - begins):
            total += xxhash.xxh3_128(part, number).intdigest()
        else:
            edges.append((number, bytes(part)))
        if begins // _BYTES_PER_TURN != (begins + block) // _BYTES_PER_TURN:
            time.sleep(0)
    return Summary(outline, start, start + manifest_shape.row_count(rows.shape), total, tuple(edges))


def combine(name: str, summaries: Iterable[Summary]) -> dict[str, Any]:
    """Return a tensor's entry in a manifest. Raise RunError unless the summaries cover each of its rows once."""
    ordered = sorted(summaries, key=lambda summary: summary.start)
    outline = ordered[0].outline
    for other in ordered:
        if other.outline != outline:
            found = " and as ".join(f"{each['dtype']}{each['shape']}" for each in (outline, other.outline))
            raise RunError(f"The ranks hold {name} as {found}. Build the same objects on every rank.")
    spans = [(summary.start, summary.stop) for summary in ordered]
    if fault := manifest_shape.fault_in_cover(spans, outline["shape"]):
        raise RunError(f"The shards of {name} {fault}. Build and shard the same objects on every rank.")
    shared_blocks: dict[int, bytes] = defaultdict(bytes)
    for summary in ordered:
        for number, part in summary.edges:
            shared_blocks[number] += part
    total = sum(summary.total for summary in ordered)
    total += sum(xxhash.xxh3_128(content, number).intdigest() for number, content in shared_blocks.items())
    return {**outline, "checksum": f"{total % 2**128:032x}"}


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the entry in a manifest for a tensor that is wholly at hand."""
    return combine("", [summarize(tensor, 0, tensor.shape)])
