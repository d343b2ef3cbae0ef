"""Tell which part of a tensor that FSDP has split over the ranks is this rank's."""

from typing import Any, NamedTuple

import torch


class OwnRows(NamedTuple):
    """OwnRows are the consecutive rows of a split tensor for which this rank answers."""

    rows: torch.Tensor
    start: int  # the number of the first of them in the whole tensor
    is_replica: bool  # whether an earlier rank has the same rows, as under HSDP


def is_sharded(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, without the cost of importing that class."""
    return hasattr(tensor, "placements")


def is_split(tensor: Any) -> bool:
    """Return whether a tensor is a DTensor that is not simply the same on every rank."""
    return is_sharded(tensor) and not all(placement.is_replicate() for placement in tensor.placements)


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a sharded tensor. A plain tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Return the whole of a tensor. If it is sharded it is gathered, so all ranks must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def cut(tensor: torch.Tensor, like: Any, source: int | None = None) -> torch.Tensor:
    """Return a whole tensor sharded in the way that `like` is. Every rank has its values, or only the rank `source`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=source)


def is_in_rows(tensor: Any) -> bool:
    """Return whether this rank's part of a tensor is a run of whole rows, as it is under FSDP and HSDP."""
    if not is_sharded(tensor):
        return True
    from torch.distributed.tensor import Shard

    return all(each.is_replicate() or (type(each) is Shard and each.dim == 0) for each in tensor.placements)


def first_row(tensor: Any) -> int:
    """Return the number of the row with which this rank's part begins, for a tensor that is in rows."""
    if not is_split(tensor):
        return 0
    start, count = 0, len(tensor)
    mesh = tensor.device_mesh
    for placement, place, parts in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if not placement.is_replicate():
            skipped, count = _chunk(count, place, parts)
            start += skipped
    return start


def own_rows(tensor: Any) -> OwnRows:
    """Return this rank's rows of a split tensor. All ranks must call this together.

    A tensor that is split in another way, as by columns, is gathered and cut into rows.
    """
    mesh = tensor.device_mesh
    if is_in_rows(tensor):
        places = zip(tensor.placements, mesh.get_coordinate(), strict=True)
        is_replica = any(place for placement, place in places if placement.is_replicate())
        return OwnRows(local(tensor), first_row(tensor), is_replica)
    place = mesh.mesh.flatten().tolist().index(mesh.get_rank())
    if not tensor.dim():
        return OwnRows(whole(tensor), 0, place > 0)
    start, count = _chunk(len(tensor), place, mesh.size())
    return OwnRows(whole(tensor)[start : start + count], start, False)


def _chunk(rows: int, place: int, parts: int) -> tuple[int, int]:
    """Return the first row and the length of one of so many parts, as `torch.chunk` cuts. The last may be empty."""
    most = -(-rows // parts)
    start = min(place * most, rows)
    return start, min(most, rows - start)
