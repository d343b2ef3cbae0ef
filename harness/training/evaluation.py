"""Evaluating a model on a split, with each sample counted once and no trace left on training."""

import contextlib
import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.config.schema import EvalConfig
from harness.metrics import keys
from harness.metrics.best import BestTracker
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.seeding import Seeder
from harness.training import dry_run
from harness.training.eval_weights import EvalWeights
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.inputs.splits import Splits
from harness.training.metric_objects import MetricObjects
from harness.training.schedules import Plan
from harness.training.step import StepOptions
from harness.training.tasks import Padded, TaskModule


@dataclass
class Evaluator:
    models: Mapping[str, TaskModule]  # by what follows the split's name in a key
    data: Splits
    settings: EvalConfig
    sharing: MicroBatching
    options: StepOptions
    heartbeat: Heartbeat
    objects: MetricObjects
    plan: Plan | None = None
    eval_weights: EvalWeights | None = None

    def is_due(self, step: int) -> bool:
        return self.plan is not None and (step == self.plan.total or self.plan.is_tick(step, self.settings.every_steps))

    def evaluate(self, step: int, best: BestTracker) -> tuple[dict[str, float], bool]:
        """The metrics, and whether this is the last step. The test comes then, or throughout if there is no other."""
        named, patience = self.data.named, self.settings.patience
        metrics = self.validate() if "val" in named else {}
        last = (
            self.plan is None
            or step == self.plan.total
            or bool(patience and best.since_best_after(metrics) >= patience)
        )
        if "test" in named and self.settings.test and (last or "val" not in named):
            metrics |= self.on("test")
        return metrics, last

    def batch_count(self) -> int:
        samples = sum(split.length or 0 for name, split in self.data.named.items() if name != "train")
        return len(self.models) * -(-samples // self.sharing.batch_size)

    def validate(self) -> dict[str, float]:
        return self.on("val")

    def require(self, watched: Mapping[str, str]) -> None:
        """Find out on one batch whether validation gives the metrics that settings name."""
        name = next((name for name in ("val", "test") if name in self.data.named), None)
        if self.objects and not name:
            raise InputError("eval.metrics needs validation or test data. Add data.val_fraction=0.1.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of classes that one batch lacks
            metrics = self.on(name, most=1) if name and (watched or self.objects) else {}
        for setting, key in watched.items():
            keys.require(setting, key, metrics)

    def on(self, name: str, most: int | None = None) -> dict[str, float]:
        with self.eval_weights.in_place() if self.eval_weights else contextlib.nullcontext():
            found = {suffix: self._means(model, self.data.named[name], most) for suffix, model in self.models.items()}
        return {f"{name}{suffix}/{key}": value for suffix, means in found.items() for key, value in means.items()}

    def _means(self, model: TaskModule, split: Any, most: int | None) -> dict[str, float]:
        ranks, device = self.sharing.ranks, self.options.device
        seeder = functools.partial(Seeder, self.options.seed, "evaluation", devices=devices.seeders([device]))
        found: dict[str, list[Any]] = defaultdict(list)
        ranks.broadcast(model.buffers())
        watching = self.objects.watching(model.model) if self.objects else contextlib.nullcontext()
        with self.heartbeat.patient(), dry_run.traceless(model), watching:
            for number, batch in enumerate(itertools.islice(split.whole(self.sharing), most)):
                seeder(ranks.rank).reseed(number)
                for part, (inputs, weight, _) in enumerate(batch, self.sharing.first_number):
                    if self.sharing.virtual:
                        seeder(part).reseed(number)
                    with capabilities.autocast(device, self.options.precision):
                        values = model(inputs, evaluating=True)
                    for key, value in values.items() if weight else ():
                        found[key].append(value if isinstance(value, Padded) else _per_sample(key, value))
                    if self.objects and weight:
                        self.objects.take(model.task, inputs)
                if self.objects:
                    self.objects.update()
                self.heartbeat.beat()
        means = self._means_by_parts(found) if self.sharing.virtual else self._means_by_ranks(found)
        if summarise := getattr(model.task, "summarise", None):
            means |= {key: float(value) for key, value in summarise(means).items()}
        return means | (self.objects.compute() if self.objects else {})

    def _means_by_ranks(self, found: Mapping[str, list[Any]]) -> dict[str, float]:
        sums = self.sharing.ranks.gather({key: _sum_and_count(parts) for key, parts in found.items()})
        return {
            key: sum(one[key][0] for one in sums if key in one) / max(1, sum(one[key][1] for one in sums if key in one))
            for key in sums[0]
        }

    def _means_by_parts(self, found: Mapping[str, list[Any]]) -> dict[str, float]:
        """Sorted, so that it does not matter which rank had which part."""
        sums = self.sharing.ranks.gather({key: [_sum_and_count([one]) for one in found[key]] for key in found})
        parts = {key: np.array([part for one in sums for part in one.get(key, ())]) for key in sums[0]}
        return {key: float(np.sort(one[:, 0]).sum() / max(1, one[:, 1].sum())) for key, one in parts.items()}


def _sum_and_count(parts: list[Any]) -> tuple[float, int]:
    values = _on_host(parts).double()
    return float(values.numpy().sum()), len(values)


def _on_host(parts: list[Any]) -> torch.Tensor:
    if not isinstance(parts[0], Padded):
        return torch.cat(parts).cpu()
    values, counted = (torch.cat([one.flatten() for one in half]).cpu() for half in zip(*parts, strict=True))
    return values[counted]


def _per_sample(key: str, value: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.dim():
        raise InputError(f"The task's evaluate method gave one {key} for a batch. Give one for each sample.")
    return value.float() if value.dim() == 1 else value.float().flatten(1).mean(1)
