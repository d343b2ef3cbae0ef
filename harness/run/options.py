"""These records hold what a host tells the core before a run is opened."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.config.schema import CheckpointConfig, LogConfig
from harness.config.settings import Settings
from harness.record.folder import RunFolder
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks


@dataclass(frozen=True)
class Numerics:
    """Numerics are the choices, besides the recipe, that decide the bits of a step."""

    deterministic: bool = True
    threads: int | None = None
    device: torch.device | None = None  # by default, that of the tracked parameters
    recorded: dict[str, Any] = field(default_factory=dict)  # those that only the host knows, such as the precision


@dataclass(frozen=True)
class Host:
    """A Host describes the loop that drives the core: the trainer, or a user's own program."""

    how_to_continue: str  # the end of the message that a stop prints
    # A user's program has its own batches and running totals on each rank, may draw its own progress bar, and goes on
    # using its objects after a stop. None of that is true of the trainer.
    is_users: bool = False
    command: dict[str, Any] | None = None  # how to start a user's program again, if that is known
    data_remedy: str | None = None  # what to do if the steps wait for their batches, if anything can be done


@dataclass(frozen=True)
class Monitor:
    """A Monitor names the validation metric that picks the best checkpoint, and whether its min or max is best."""

    metric: str | None = None
    mode: str | None = None


@dataclass(frozen=True)
class RunOptions:
    """RunOptions hold everything that the core needs to open a run whose folder the host has locked."""

    folder: RunFolder
    settings: Settings  # the content of config.yaml
    host: Host
    checkpoint: CheckpointConfig
    log: LogConfig
    monitor: Monitor = field(default_factory=Monitor)
    numerics: Numerics = field(default_factory=Numerics)
    ranks: Ranks = field(default_factory=Ranks)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    stop_at: int | None = None

    @property
    def seed(self) -> int:
        """Return the run's seed."""
        return self.settings["seed"]


def rank_layout(ranks: Ranks, device: torch.device) -> dict[str, int]:
    """Return the numerics that say how the ranks are spread over hosts, where the bits depend on that.

    NCCL and XCCL add up gradients in an order that follows the topology. Gloo's order follows the ranks alone.
    """
    if ranks.size == 1 or device.type == "cpu":
        return {}
    return {"ranks on a host": int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))}
