"""This module trains and evaluates briefly outside any run, to learn whether a config fits in the device's memory."""

import itertools

from harness.config.schema import Config
from harness.data.order import Position
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import FOREVER, Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import build, preflight
from harness.training.inputs import samplers
from harness.training.schedules import Plan

STEPS = 2  # the second has the optimizer's state beside the activations
_MOST_SKIPPED_STEPS = 16  # enough for the fp16 scale to fall from its first value to 1
_EVALUATION_BATCHES = 2


def take_steps(config: Config, heartbeat: Heartbeat) -> None:
    """Take a few steps, evaluate, and take one more, all with the objects that a real run would build.

    If the device runs out of memory, its error is raised.
    """
    ranks = Ranks()
    device = preflight.device_for(config, ranks, heartbeat)
    config = preflight.with_precision(config, device)
    threads = preflight.threads(config, device, {}, ranks)
    with heartbeat.extend_deadline(), devices.numerics(config.trainer.deterministic, threads, device):
        parts = build.parts(config, device, ranks, heartbeat)
        with heartbeat.extend_deadline(FOREVER):  # nothing tells a download from a hang
            epochs = samplers.training(config.data, parts.data, config.seed, parts.micro_batching)
            plan = Plan.of(config.trainer.epochs, config.trainer.max_steps, epochs.batching, Position())
            training = parts.for_training(plan, build.Restorer(), next_step=lambda: 1)
        batches = (drawn.batch for epoch in itertools.count() for drawn in epochs.draw(epoch, 0, None))

        # A step that the loss scaler skips may not create the optimizer's state, and so does not count.
        scaler = training.train_step.scaler
        updates = 0
        for batch in itertools.islice(batches, STEPS + _MOST_SKIPPED_STEPS):
            scale = scaler.get_scale() if scaler else 1.0
            training.train_step(batch)
            if not scaler or scaler.get_scale() >= scale:
                updates += 1
            if updates == STEPS:
                break

        for name in parts.data.named:
            if name == "val" or (name == "test" and config.eval.test):
                training.evaluator.on(name, most=_EVALUATION_BATCHES)
        training.train_step(next(batches))  # beside whatever the evaluation has left on the device
        devices.synchronize(device)
