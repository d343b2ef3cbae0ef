"""This module evaluates a model on a split. It counts each sample once, and leaves no trace on training."""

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
from harness.runtime.hardware import capabilities, devices, refusals
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.seeding import Seeder
from harness.training import dry_run
from harness.training.evaluating.eval_weights import EvalWeights
from harness.training.evaluating.metric_objects import MetricObjects
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.inputs.splits import Splits
from harness.training.schedules import Plan
from harness.training.step import StepOptions
from harness.training.tasks import Padded, TaskModule


@dataclass
class Evaluator:
    """This class decides when to evaluate, and computes the metrics of the model and its EMA over all ranks."""

    models: Mapping[str, TaskModule]  # by the suffix of their metrics: "" for val/loss, "_ema" for val_ema/loss
    data: Splits
    settings: EvalConfig
    micro_batching: MicroBatching
    options: StepOptions
    heartbeat: Heartbeat
    objects: MetricObjects
    plan: Plan | None = None
    eval_weights: EvalWeights | None = None
    most_batches: int | None = None  # how many batches of a split to read, if not all

    def is_due(self, step: int) -> bool:
        """Return whether an evaluation follows this step: at the configured interval, and after the last step."""
        return self.plan is not None and (step == self.plan.total or self.plan.is_tick(step, self.settings.every_steps))

    def evaluate(self, step: int, best: BestTracker) -> tuple[dict[str, float], bool]:
        """Return the metrics after this step, and whether the run ends here, by its length or for lack of patience.

        The test split is evaluated only at that end, unless there is no validation split.
        """
        splits = self.data.named
        patience = self.settings.patience
        metrics = self.validate() if "val" in splits else {}
        is_last = self.plan is None or step == self.plan.total
        if patience and not is_last:
            is_last = best.since_best_after(metrics) >= patience
        if "test" in splits and self.settings.test and (is_last or "val" not in splits):
            metrics |= self.on("test")
        return metrics, is_last

    def batch_count(self) -> int:
        """Return about how many batches an evaluation of all models on all splits would take."""
        samples = sum(split.length or 0 for name, split in self.data.named.items() if name != "train")
        return len(self.models) * -(-samples // self.micro_batching.batch_size)

    def validate(self) -> dict[str, float]:
        return self.on("val")

    def require(self, watched: Mapping[str, str]) -> None:
        """Evaluate one batch, to fail early if a metric object is unusable or a `watched` metric does not exist.

        `watched` maps each setting to the metric that it names.
        """
        name = next((name for name in ("val", "test") if name in self.data.named), None)
        if self.objects and not name:
            raise InputError("eval.metrics needs validation or test data. Add data.val_fraction=0.1.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of classes that one batch lacks
            metrics = self.on(name, most=1) if name and (watched or self.objects) else {}
        for setting, key in watched.items():
            keys.require(setting, key, metrics)

    def on(self, name: str, most: int | None = None) -> dict[str, float]:
        """Return each model's metrics on the named split, or on at `most` that many of its batches."""
        metrics: dict[str, float] = {}
        with self.eval_weights.in_place() if self.eval_weights else contextlib.nullcontext():
            for suffix, model in self.models.items():
                means = self._means(model, self.data.named[name], most or self.most_batches)
                metrics |= {f"{name}{suffix}/{key}": value for key, value in means.items()}
        return metrics

    def _means(self, model: TaskModule, split: Any, most: int | None) -> dict[str, float]:
        """Return one model's metrics: the task's means, what it derives from them, and the metric objects' results."""
        try:
            values = self._collect(model, split, most)
        except RuntimeError as problem:
            refusals.raise_for_trainer(problem, model)
            raise
        means = self._means_by_parts(values) if self.micro_batching.virtual else self._means_by_ranks(values)
        if summarise := getattr(model.task, "summarise", None):
            means |= {key: float(value) for key, value in summarise(means).items()}
        if self.objects:
            means |= self.objects.compute()
        return means

    def _collect(self, model: TaskModule, split: Any, most: int | None) -> dict[str, list[Any]]:
        """Run the model over this rank's share of a split, and return each micro-batch's per-sample values by key."""
        ranks = self.micro_batching.ranks
        device = self.options.device
        seeder = functools.partial(Seeder, self.options.seed, "evaluation", devices=devices.seeders([device]))
        collected: dict[str, list[Any]] = defaultdict(list)
        ranks.broadcast(model.buffers())
        watching = self.objects.watching(model.model) if self.objects else contextlib.nullcontext()
        with self.heartbeat.extend_deadline(), dry_run.traceless(model), watching:
            for number, batch in enumerate(itertools.islice(split.whole(self.micro_batching), most)):
                seeder(ranks.rank).reseed(number)
                for part, (inputs, weight, _) in enumerate(batch, self.micro_batching.first_number):
                    if self.micro_batching.virtual:
                        seeder(part).reseed(number)
                    with capabilities.autocast(device, self.options.precision):
                        values = model(inputs, evaluating=True)
                    if not weight:  # a filler, which only keeps this rank in step with the others
                        continue
                    for key, value in values.items():
                        collected[key].append(value if isinstance(value, Padded) else _per_sample(key, value))
                    if self.objects:
                        self.objects.take(model.task, inputs)
                if self.objects:
                    self.objects.update()
                self.heartbeat.beat()
        return collected

    def _means_by_ranks(self, values: Mapping[str, list[Any]]) -> dict[str, float]:
        """Return each key's mean, from one sum for each rank."""
        of_ranks = self.micro_batching.ranks.gather({key: _sum_and_count(parts) for key, parts in values.items()})
        means = {}
        for key in of_ranks[0]:
            totals, counts = zip(*(sums[key] for sums in of_ranks if key in sums), strict=True)
            means[key] = sum(totals) / max(1, sum(counts))
        return means

    def _means_by_parts(self, values: Mapping[str, list[Any]]) -> dict[str, float]:
        """Return each key's mean from the sorted sums of all micro-batches: the same on any number of ranks."""
        own_sums = {key: [_sum_and_count([part]) for part in parts] for key, parts in values.items()}
        of_ranks = self.micro_batching.ranks.gather(own_sums)
        means = {}
        for key in of_ranks[0]:
            totals, counts = np.array([pair for sums in of_ranks for pair in sums.get(key, ())]).T
            means[key] = float(np.sort(totals).sum() / max(1, counts.sum()))
        return means


def _sum_and_count(parts: list[Any]) -> tuple[float, int]:
    """Return the sum of the micro-batches' values, taken in float64 on the host, and their number."""
    values = _on_host(parts).double()
    return float(values.numpy().sum()), len(values)


def _on_host(parts: list[Any]) -> torch.Tensor:
    """Return the micro-batches' values as one vector on the CPU, without those for padding."""
    if not isinstance(parts[0], Padded):
        return torch.cat(parts).cpu()
    values = torch.cat([part.values.flatten() for part in parts]).cpu()
    counted = torch.cat([part.counted.flatten() for part in parts]).cpu()
    return values[counted]


def _per_sample(key: str, value: torch.Tensor) -> torch.Tensor:
    """Reduce a task's values to one float for each sample, by the mean over any further dimensions."""
    if not isinstance(value, torch.Tensor) or not value.dim():
        raise InputError(f"The task's evaluate method gave one {key} for a batch. Give one for each sample.")
    return value.float() if value.dim() == 1 else value.float().flatten(1).mean(1)
