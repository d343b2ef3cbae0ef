"""`eval`: the metrics of saved weights, outside any run."""

import dataclasses
from pathlib import Path

from harness.checkpoint.foreign import layouts
from harness.checkpoint.reader import CheckpointReader
from harness.config.schema import Config
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, preflight
from harness.training.evaluation import Evaluator
from harness.training.inputs import datasets
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.metric_objects import MetricObjects
from harness.training.saved.weights import load_for_evaluation, load_weights
from harness.training.step import StepOptions


def evaluate_checkpoint(config: Config, source: Path | CheckpointReader) -> dict[str, float]:
    config = dataclasses.replace(config, strategy="single", ipex=False)
    device = preflight.device_for(config, Ranks(), Heartbeat())
    config = preflight.with_precision(config, device)
    found = source if isinstance(source, CheckpointReader) else None
    entries = {"": "model", **({"_ema": "ema"} if found and found.kinds.get("ema") == "module" else {})}
    metrics: dict[str, float] = {}
    with devices.numerics(config.trainer.deterministic, preflight.threads(config, device, {}, Ranks())):
        data = datasets.load(config, device, config.run.data_version)
        task = build.task(config.task, config.model, data, config.seed)
        if not hasattr(task, "evaluate"):
            raise InputError("The task has no evaluate method, so there is nothing to evaluate. Give it one.")
        task_module, options = build.task_module(config, task, data), StepOptions.of(config, device)
        sharing = MicroBatching.of(config, Ranks())
        objects = MetricObjects(config.eval.metrics or {}, data.root, device, Ranks())
        if found and "task" in found.kinds and hasattr(task, "load_state_dict"):
            task.load_state_dict(found.value("task"))
        if not (names := [name for name in data.named if name != "train"]):
            console.say("There is no validation or test data, so these metrics are of the training data.")
        for suffix, entry in entries.items():
            if isinstance(source, Path):
                load_weights(task_module.model, layouts.read(source).weights, [])
            elif source.manifest.notes.optimizer:
                load_for_evaluation(task_module.model, source, entry)
            else:  # a script's, whose model may have another name and other prefixes
                given = source.value(entry) if suffix else layouts.of_checkpoint(source, weights_only=True).weights
                load_weights(task_module.model, given, [])
            evaluator = Evaluator({suffix: task_module}, data, config.eval, sharing, options, Heartbeat(), objects)
            for name in names or ["train"]:
                metrics |= evaluator.on(name)
    return metrics
