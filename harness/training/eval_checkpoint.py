"""`eval`: the scores of saved weights, outside any run."""

import dataclasses
from pathlib import Path

import torch

from harness.checkpoint import foreign
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.reader import CheckpointReader
from harness.config.schema import Config
from harness.runtime import console, devices
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, evaluation, preflight, splits, tasks
from harness.training.weights import load_weights


def score_checkpoint(config: Config, source: Path | tuple[Path, Manifest]) -> dict[str, float]:
    config = dataclasses.replace(config, strategy="single", ipex=False)
    device = preflight.device_for(config, Ranks(), Heartbeat())
    config = preflight.with_precision(config, device)
    if isinstance(source, Path):
        weights, found = {"": foreign.read(source).weights}, None
    else:
        weights, found = {"": foreign.of_checkpoint(*source, weights_only=True).weights}, CheckpointReader.at(*source)
        if found.kinds.get("ema") == "module":
            weights["_ema"] = found.value("ema")
    scores = {}
    with devices.numerics(config.trainer.deterministic, config.trainer.threads or torch.get_num_threads()):
        data = splits.load(config, device)
        task, model = build.task(config, data, device), build.model(config, data, device)
        if not hasattr(task, "evaluate"):
            raise InputError("The task has no evaluate method, so there is nothing to score. Give it one.")
        build.place(task_module := tasks.TaskModule(model, task), config, data, device)
        if found and "task" in found.kinds and hasattr(task, "load_state_dict"):
            task.load_state_dict(found.value("task"))
        if not (names := [name for name in data.named if name != "train"]):
            console.say("There is no validation or test data, so these scores are of the training data.")
        for suffix, state in weights.items():
            load_weights(model, state, [])
            for name in names or ["train"]:
                values = evaluation.score(task_module, data.named[name], config, device, Ranks(), Heartbeat())
                scores.update({f"{name}{suffix}/{key}": value for key, value in values.items()})
    return scores
