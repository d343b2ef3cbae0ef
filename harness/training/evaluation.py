"""Scoring a model on a split, with each sample counted once and no trace left on training."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.config.schema import Config
from harness.data.order import Batching
from harness.runtime import capabilities, devices
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.runtime.seeding import Seeder
from harness.training import dry_run, step
from harness.training.splits import Split
from harness.training.tasks import Padded


def score(
    task_module: nn.Module, split: Split, config: Config, device: torch.device, ranks: Ranks, heartbeat: Heartbeat
) -> dict[str, float]:
    stream = Seeder(config.seed, "evaluation", ranks.rank, devices=devices.seeders([device]))
    spans = Batching(len(split), config.data["batch_size"]).spans()
    found: dict[str, list[Any]] = defaultdict(list)
    ranks.broadcast(task_module.buffers())
    with heartbeat.patient(), dry_run.traceless(task_module):
        for number, batch in enumerate(step.micro_batches(split, config, ranks, np.arange(len(split)), spans, None)):
            stream.reseed(number)
            for inputs, weight in batch:
                with capabilities.autocast(device, config.precision):
                    values = task_module(inputs, scoring=True)
                for key, value in values.items() if weight else ():
                    found[key].append(value if isinstance(value, Padded) else _per_sample(key, value))
            heartbeat.beat()
    mine = {key: _on_host(parts).double() for key, parts in found.items()}
    sums = ranks.gather({key: (float(values.numpy().sum()), len(values)) for key, values in mine.items()})
    return {
        key: sum(one[key][0] for one in sums if key in one) / max(1, sum(one[key][1] for one in sums if key in one))
        for key in sums[0]
    }


def _on_host(parts: list[Any]) -> torch.Tensor:
    if not isinstance(parts[0], Padded):
        return torch.cat(parts).cpu()
    values, counted = (torch.cat([one.flatten() for one in half]).cpu() for half in zip(*parts, strict=True))
    return values[counted]


def _per_sample(key: str, value: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.dim():
        raise InputError(f"The task's evaluate method gave one {key} for a batch. Give one for each sample.")
    return value.float() if value.dim() == 1 else value.float().flatten(1).mean(1)
