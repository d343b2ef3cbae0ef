"""This module implements `eval`, which computes the metrics of saved weights outside any run."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from harness.checkpoint.foreign import layouts
from harness.checkpoint.reader import CheckpointReader
from harness.config.schema import Config
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, preflight
from harness.training.inputs.description import Inherited
from harness.training.saved.weights import load_for_evaluation, load_weights


def evaluate_checkpoint(
    config: Config, source: Path | CheckpointReader, inspect: Callable[[build.Parts], None] | None = None
) -> dict[str, float]:
    """Return the validation and test metrics of a checkpoint's model and EMA, or of another program's file.

    `inspect` is called once, while the model has the weights that were trained and not their average.
    """
    config = dataclasses.replace(config, strategy="single", ipex=False)
    device = preflight.device_for(config, Ranks(), Heartbeat())
    config = preflight.with_precision(config, device)
    checkpoint = source if isinstance(source, CheckpointReader) else None
    entries = {"": "model"}  # by the suffix of their metrics
    if checkpoint and checkpoint.kinds.get("ema") == "module":
        entries["_ema"] = "ema"
    metrics: dict[str, float] = {}
    with devices.numerics(config.trainer.deterministic, preflight.threads(config, device, {}, Ranks()), device):
        parts = parts_for(config, device, source)
        task = parts.task
        if not hasattr(task, "evaluate"):
            raise InputError("The task has no evaluate method, so there is nothing to evaluate. Give it one.")
        task_module = parts.task_module
        if checkpoint and "task" in checkpoint.kinds and hasattr(task, "load_state_dict"):
            task.load_state_dict(checkpoint.value("task"))
        split_names = [name for name in parts.data.named if name != "train"]
        if not split_names:
            console.say("There is no validation or test data, so these metrics are of the training data.")
            split_names = ["train"]
        for suffix, entry in entries.items():
            _load(task_module.model, source, entry)
            evaluator = parts.evaluator({suffix: task_module})
            for name in split_names:
                metrics |= evaluator.on(name)
            if inspect and entry == "model":
                inspect(parts)
    return metrics


def parts_for(config: Config, device: torch.device, source: Path | CheckpointReader) -> build.Parts:
    """Return the config's objects, with data that is read by the checkpoint's columns, classes and preprocessing."""
    inherited = None if isinstance(source, Path) else Inherited.of(source.manifest.notes, config)
    return build.parts(config, device, inherited=inherited)


def _load(model: nn.Module, source: Path | CheckpointReader, entry: str) -> None:
    """Load the "model" or "ema" weights, from another program's file or from a trainer's or a script's checkpoint."""
    if isinstance(source, Path):
        load_weights(model, layouts.read(source).weights, [])
    elif source.manifest.notes.optimizer:  # only the trainer notes these settings
        load_for_evaluation(model, source, entry)
    elif entry == "ema":
        load_weights(model, source.value(entry), [])
    else:  # a script's model may be tracked under another name, and have other prefixes
        load_weights(model, layouts.of_checkpoint(source, weights_only=True).weights, [])
