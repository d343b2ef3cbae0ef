"""Let the processes that train one run agree and exchange values. A single process is a group of one."""

import contextlib
import dataclasses
import datetime
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.runtime import network, torch_private
from harness.runtime.errors import HarnessError, RunError
from harness.runtime.hardware import devices

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Ranks:
    """Ranks is this process's place among those of a run. All of them must call its collectives in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int = 1
    host_group: Any = None  # gloo, so that agreeing on something never waits for the device
    timeout: datetime.timedelta | None = None  # of a collective; None means that of the script's own process group
    shard_mirror: str | None = None  # the URL through which shards travel, if the ranks share no file system
    is_guest: bool = False  # whether this rank cannot see rank 0's folder

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the run's files."""
        return self.rank == 0

    def on_rank0(self, decision: Callable[[], T]) -> T:
        """Call `decision` on rank 0 alone, and return its result on every rank. Its error is raised on every rank."""
        if self.size == 1:
            return decision()
        outcome: list[Any] = [None]
        own_error = None
        if self.leads:
            try:
                outcome = [decision()]
            except Exception as problem:
                outcome = [_for_other_ranks(problem)]
                own_error = None if isinstance(problem, HarnessError | OSError) else problem
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], HarnessError):
            raise own_error or outcome[0]
        return outcome[0]

    def combine(self, value: T, decision: Callable[[list[T]], U]) -> U:
        """Call `decision` with every rank's value, as `on_rank0` would. Only rank 0 receives the values."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.leads else None, 0, self.host_group)
        return self.on_rank0(lambda: decision(values))

    def on_each(self, work: Callable[[], T], decision: Callable[[list[T]], U]) -> U:
        """Do `work` on every rank, and `combine` the results. If it fails on any, that error is raised on all."""
        if self.size == 1:
            return decision([work()])
        try:
            outcome: Any = work()
        except Exception as problem:
            outcome = _for_other_ranks(problem, f"On rank {self.rank}: ")

        def decide(outcomes: list[Any]) -> U:
            for failure in outcomes:
                if isinstance(failure, HarnessError):
                    raise failure
            return decision(outcomes)

        return self.combine(outcome, decide)

    def all_reduce_max(self, *values: int) -> Sequence[int]:
        """Return the largest of each value over all ranks. For flags, that says whether any rank has set it."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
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
        if self.size == 1:
            return
        listed = list(tensors)
        if listed:
            torch_private.broadcast_together(listed)

    def new_host_group(self) -> "Ranks":
        """Return the same ranks with a gloo group of their own, which collectives in another thread need."""
        with _connecting_gloo():
            group = dist.new_group(backend="gloo", timeout=self.timeout or torch_private.default_group_timeout())
        return dataclasses.replace(self, host_group=group)


def _for_other_ranks(problem: Exception, prefix: str = "") -> HarnessError:
    """Return an error that can be sent to the ranks that are waiting for this one, whatever has gone wrong here."""
    if isinstance(problem, HarnessError):
        return problem
    kind = "" if isinstance(problem, OSError) else f"{type(problem).__name__}: "
    return RunError(f"{prefix}{kind}{problem}")


def join(device_name: str, patience: float) -> Ranks:
    """Meet the other processes that torchrun started. A collective fails after `patience` seconds."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = devices.resolve(device_name, local_rank)
    devices.select(device)
    backend = devices.backend(device)
    timeout = datetime.timedelta(seconds=patience)
    store, rank, size = next(dist.rendezvous("env://"))
    fresh_store = dist.PrefixStore(_agree_on_name(store, rank, size), store)
    with _connecting_gloo() if backend == "gloo" else contextlib.nullcontext():
        dist.init_process_group(backend, store=fresh_store, rank=rank, world_size=size, timeout=timeout)
    return Ranks(rank, size, local_rank, local_size, timeout=timeout).new_host_group()


@contextlib.contextmanager
def _connecting_gloo() -> Iterator[None]:
    """Surround the creation of a gloo group: choose its interface first, and explain a failure to connect."""
    network.choose_interface()
    try:
        yield
    except RuntimeError as problem:
        cause = str(problem).partition("\n")[0].strip().removesuffix(".")
        raise RunError(f"The ranks could not connect to each other: {cause}.\n{network.remedy()}") from None


def _agree_on_name(store: dist.Store, rank: int, size: int) -> str:
    """Return a random name that these ranks share, and that the ranks of no earlier restart had.

    torchrun's store outlives a restart, and still holds the addresses of the dead ranks. Its restart count is no
    help, since each agent has its own. So each rank posts a new token, and rank 0 answers that token with its own.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"harness/hello/{rank}", token)
        name = store.get(f"harness/answer/{token}").decode()
        store.add(f"harness/heard/{name}", 1)
        return name
    while store.add(f"harness/heard/{token}", 0) < size - 1:
        for other_rank in range(1, size):
            other_token = store.get(f"harness/hello/{other_rank}").decode()
            store.set(f"harness/answer/{other_token}", token)
        time.sleep(0.02)
    return token
