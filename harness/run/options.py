"""What an attempt is told before it starts."""

from dataclasses import dataclass, field
from typing import Any

from harness.config.schema import CheckpointConfig, LogConfig
from harness.config.settings import Settings
from harness.run.folder import RunFolder
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks


@dataclass(frozen=True)
class RunOptions:
    folder: RunFolder  # locked by the caller
    settings: Settings  # for config.yaml
    seed: int
    checkpoint: CheckpointConfig
    log: LogConfig
    monitor: str | None
    mode: str | None
    how_to_continue: str
    numerics: dict[str, Any] = field(default_factory=dict)  # those that only the caller knows
    sharded: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
