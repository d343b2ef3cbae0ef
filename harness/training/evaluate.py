"""Scoring a model on a split, with each sample counted once and no trace left on training."""

from collections import defaultdict

import numpy as np
import torch
from torch import nn

from harness import devices
from harness.config.schema import Config
from harness.data.order import Batching
from harness.errors import InputError
from harness.pulse import Pulse
from harness.randomness import Stream
from harness.ranks import Ranks
from harness.training import rehearsal, step
from harness.training.splits import Split


def score(
    applied: nn.Module, split: Split, config: Config, device: torch.device, ranks: Ranks, pulse: Pulse
) -> dict[str, float]:
    stream = Stream(config.seed, "evaluation", ranks.rank, devices=devices.seeders([device]))
    spans = Batching(len(split), config.data["batch_size"]).spans()
    found: dict[str, list[torch.Tensor]] = defaultdict(list)
    with pulse.patient(), rehearsal.traceless(applied):
        for number, batch in enumerate(step.pieces(split, config, ranks, np.arange(len(split)), spans, None)):
            stream.seek(number)
            for inputs, weight in batch:
                with devices.autocast(device, config.precision):
                    values = applied(inputs, scoring=True)
                for key, value in values.items() if weight else ():
                    found[key].append(_per_sample(key, value))
            pulse.beat()
    mine = {key: torch.cat(parts).cpu().double() for key, parts in found.items()}
    sums = ranks.gather({key: (float(values.numpy().sum()), len(values)) for key, values in mine.items()})
    return {
        key: sum(one[key][0] for one in sums if key in one) / max(1, sum(one[key][1] for one in sums if key in one))
        for key in sums[0]
    }


def _per_sample(key: str, value: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.dim():
        raise InputError(f"The task's evaluate method gave one {key} for a batch. Give one for each sample.")
    return value.float() if value.dim() == 1 else value.float().flatten(1).mean(1)
