"""Tensors that FSDP has split over the ranks, saved and loaded by torch.distributed.checkpoint."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.runtime.errors import InputError, RunError


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")  # DTensor, without the cost of importing it


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """All ranks must ask together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def cut(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=None)


def around(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """A sharded tensor whose local part is `shard`. That may be on the CPU, unlike with `from_local`.

    Only the private `_spec` can make one.
    """
    return type(like)(shard, copy.copy(like._spec), requires_grad=False)


def require_support() -> None:
    from torch.distributed.checkpoint import HuggingFaceStorageWriter

    if "save_distributed" not in inspect.signature(HuggingFaceStorageWriter).parameters:
        raise InputError(
            f"torch {torch.__version__} cannot write FSDP's shards as safetensors. Upgrade it, or use strategy=ddp."
        )


def save(folder: Path, tensors: Mapping[str, torch.Tensor], group: Any) -> None:
    import torch.distributed.checkpoint as dcp

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as problem:
        raise RunError(str(next(iter(problem.failures.values()))[0])) from None


def load(folder: Path, targets: Mapping[str, torch.Tensor]) -> None:
    """Fill each rank's part in place. It reads no more than that part."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(dict(targets), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
