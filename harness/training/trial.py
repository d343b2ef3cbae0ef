"""Training steps outside any run, to learn whether a config fits in the device's memory."""

from harness.config.schema import Config
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, preflight
from harness.training.inputs import datasets
from harness.training.inputs.micro_batches import MicroBatching
from harness.training.step import Objective, StepOptions, TrainStep

STEPS = 2  # the second has the optimizer's state beside the activations


def take_steps(config: Config, heartbeat: Heartbeat) -> None:
    ranks = Ranks()
    device = preflight.device_for(config, ranks, heartbeat)
    config = preflight.with_precision(config, device)
    options = StepOptions.of(config, device)
    with heartbeat.patient(), devices.numerics(config.trainer.deterministic, config.trainer.threads):
        data = datasets.load(config, device, config.run.data_version)
        task = build.task(config.task, config.model, data, config.seed)
        trained = build.task_module(config, task, data)
        ema = build.task_module(config, task, data) if config.trainer.ema else None
        objectives = [
            Objective(name, build.optimizer(config.optimizer, module, data, options))
            for name, module in trained.objectives.items()
        ]
        train_step = TrainStep(trained, trained, objectives, options, ranks, heartbeat, ema=ema)
        batches = data.train.whole(MicroBatching.of(config, ranks))
        for batch in [next(batches)] * STEPS:
            train_step(batch)
        devices.synchronize(device)
