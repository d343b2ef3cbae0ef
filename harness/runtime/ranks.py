"""The processes that train one run together. A single process is a group of one."""

import datetime
import os
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.runtime import torch_private
from harness.runtime.errors import HarnessError, RunError
from harness.runtime.hardware import devices

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int = 1
    host_group: Any = None  # gloo, so that agreeing on something never waits for the device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def on_rank0(self, decision: Callable[[], T]) -> T:
        """Let rank 0 decide for all. Its error is everyone's error."""
        if self.size == 1:
            return decision()
        box: list[Any] = [None]
        if self.leads:
            try:
                box = [decision()]
            except HarnessError as problem:
                box = [problem]
            except OSError as problem:
                box = [RunError(str(problem))]
        dist.broadcast_object_list(box, 0, self.host_group)
        if isinstance(box[0], HarnessError):
            raise box[0]
        return box[0]

    def all_reduce_max(self, *values: int) -> Sequence[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def all_reduce(self, values: dict[str, torch.Tensor], how: Any = dist.ReduceOp.SUM) -> dict[str, torch.Tensor]:
        """Combine scalars over the ranks, on the device."""
        if self.size == 1:
            return values
        stacked = torch.stack([value.float() for value in values.values()])
        dist.all_reduce(stacked, how)
        return dict(zip(values, stacked, strict=True))

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""
        if self.size > 1 and (listed := list(tensors)):
            torch_private.broadcast_together(listed)

    def new_host_group(self) -> "Ranks":
        """The same ranks with a group of their own, which collectives in another thread need."""
        return Ranks(self.rank, self.size, self.local_rank, self.local_size, dist.new_group(backend="gloo"))


def join(device_name: str, patience: float) -> Ranks:
    """Meet the other processes that torchrun started. A collective fails after `patience` seconds."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = devices.resolve(device_name, local_rank)
    devices.select(device)
    timeout = datetime.timedelta(seconds=patience)
    store, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(_agree_on_name(store, rank, size), store)
    dist.init_process_group(devices.backend(device), store=fresh, rank=rank, world_size=size, timeout=timeout)
    host_group = dist.new_group(backend="gloo", timeout=timeout)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Ranks(rank, size, local_rank, local_size, host_group)


def _agree_on_name(store: dist.Store, rank: int, size: int) -> str:
    """A name that these ranks share, and no earlier ones did.

    torchrun's store outlives a restart, with the addresses of the dead in it. Its restart count is no
    help, since each agent has its own.
    """
    mine = secrets.token_hex(8)
    if rank:
        store.set(f"harness/hello/{rank}", mine)
        name = store.get(f"harness/answer/{mine}").decode()
        store.add(f"harness/heard/{name}", 1)
        return name
    while store.add(f"harness/heard/{mine}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"harness/answer/{store.get(f'harness/hello/{other}').decode()}", mine)
        time.sleep(0.02)
    return mine
