"""Save and load the tensors that FSDP has split over the ranks, through torch.distributed.checkpoint."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.runtime.errors import InputError, RunError


def is_sharded(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, without the cost of importing that class."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a sharded tensor. A plain tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Return the whole of a tensor. If it is sharded it is gathered, so all ranks must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def cut(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a whole tensor, which every rank has, sharded in the way that `like` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=None)


def around(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a tensor that is sharded as `like` is, and whose local part is `shard`.

    The public `from_local` would move a shard from the CPU to the device, so this uses the private `_spec`.
    """
    return type(like)(shard, copy.copy(like._spec), requires_grad=False)


def require_support() -> None:
    """Raise InputError if this PyTorch is too old to write shards as safetensors."""
    from torch.distributed.checkpoint import HuggingFaceStorageWriter

    if "save_distributed" not in inspect.signature(HuggingFaceStorageWriter).parameters:
        raise InputError(
            f"torch {torch.__version__} cannot write FSDP's shards as safetensors. Upgrade it, or use strategy=ddp."
        )


def save(folder: Path, tensors: Mapping[str, torch.Tensor], group: Any) -> None:
    """Write each rank's shards into a file of its own in `folder`. All ranks of `group` must call this together."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as problem:
        first_error, _traceback = next(iter(problem.failures.values()))
        raise RunError(str(first_error)) from None


def load(folder: Path, targets: Mapping[str, torch.Tensor]) -> None:
    """Fill this rank's part of each sharded target in place, reading no more than that part."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(dict(targets), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
