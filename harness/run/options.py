"""What a `Run` is told before it starts."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.config.schema import CheckpointConfig, LogConfig
from harness.config.settings import Settings
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks


@dataclass(frozen=True)
class RunOptions:
    folder: RunFolder
    settings: Settings  # for config.yaml
    seed: int
    checkpoint: CheckpointConfig
    log: LogConfig
    monitor: str | None
    mode: str | None
    how_to_continue: str
    deterministic: bool = True
    threads: int | None = None
    script: bool = False  # a user's loop, not the trainer's
    device: torch.device | None = None  # unless it is that of the tracked parameters
    mirror: str | None = None  # a script's; the trainer's launcher looks after its own
    stop_at: int | None = None
    data_version: int = 2  # of a new run
    numerics: dict[str, Any] = field(default_factory=dict)  # those that only the caller knows
    ranks: Ranks = field(default_factory=Ranks)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    clock: Callable[[], float] = time.monotonic

    # For a script that `harness run`, `drill` or `check --replay` has started.
    on_end: Callable[[Ending], object] = lambda ending: None
    witness: Callable[..., object] | None = None
    scratch: bool = False
