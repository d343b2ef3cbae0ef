"""Training steps outside any run, to learn whether a config fits in the device's memory."""

import itertools

import torch

from harness.config.schema import Config
from harness.data.order import Batching
from harness.runtime import devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, preflight, splits, step, tasks

STEPS = 2  # the second has the optimizer's state beside the activations


def take_steps(config: Config, heartbeat: Heartbeat) -> None:
    ranks = Ranks()
    device = preflight.device_for(config, ranks, heartbeat)
    config = preflight.with_precision(config, device)
    with heartbeat.patient(), devices.numerics(config.trainer.deterministic, torch.get_num_threads()):
        data = splits.load(config, device)
        task = build.task(config, data, device)
        copies = [
            tasks.TaskModule(build.model(config, data, device), task) for _ in range(1 + bool(config.trainer.ema))
        ]
        for copy in copies:
            build.place(copy, config, data, device)
        trained = copies[0]
        objectives = [
            step.Objective(name, build.optimizer(config, module, device)) for name, module in trained.objectives.items()
        ]
        train_step = step.TrainStep(trained, [trained], objectives, None, config, device, ranks)
        batching = Batching(len(data.train), config.data["batch_size"])
        spans = itertools.repeat(next(iter(batching.spans())), STEPS)
        for batch in step.micro_batches(data.train, config, ranks, batching.order(config.seed, 0), spans, 0):
            train_step(batch)
        devices.synchronize(device)
