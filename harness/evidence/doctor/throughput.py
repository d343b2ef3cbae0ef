"""This module times steps in the trainer, and in a plain loop with the same model and optimizer."""

import functools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from harness.config.compose import Composer
from harness.config.settings import override
from harness.launch import process
from harness.launch.rerun import Rerun
from harness.record.ending import Paused
from harness.runtime.errors import RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.training.trainer import Trainer

SIZE_ON_CPU = 32
SIZE_ELSEWHERE = 224
BATCH = 32
WARM_UP_STEPS = 2
SECONDS = 5.0

T = TypeVar("T")
Steps = Generator[None, None, T]  # a measurement: each `yield` lets the loop take one step


@dataclass(frozen=True)
class Speed:
    """A Speed holds the images a second of the trainer and of a plain loop, and the conditions of the measurement."""

    harness: float
    plain: float
    precision: str
    size: int
    batch: int


def measure(root: Path, device_name: str) -> Speed:
    """Time both loops on a device. The images are read from `root`, and the scratch run is written there."""
    size = SIZE_ON_CPU if device_name == "cpu" else SIZE_ELSEWHERE
    recipe = [*resnet50(size, BATCH), override("data.root", str(root)), f"device={device_name}", "trainer.epochs=9999"]

    def both_loops(trainer: Trainer) -> Steps[Speed]:
        in_trainer = yield from seconds_per_step(trainer.device, SECONDS)
        plain = PlainLoop(trainer).seconds_per_step(SECONDS)
        return Speed(BATCH / in_trainer, BATCH / plain, trainer.config.precision, size, BATCH)

    return beside_trainer(Rerun(root / "timed", Composer().config(recipe)), both_loops)


def resnet50(size: int, batch: int) -> list[str]:
    """Return the overrides of the ResNet-50 that is timed, for images of `size` px."""
    images = [f"data.size={size}", f"data.batch_size={batch}"]
    return ["experiment=resnet50_cifar10_224", *images, "precision=auto", "optimizer.lr=1e-6"]


def beside_trainer(rerun: Rerun, measurement: Callable[[Trainer], Steps[T]]) -> T:
    """Train in this process, one step for each `yield` of the measurement, and return what that returns."""
    started = functools.cache(measurement)
    results = []

    def after_step(trainer: Trainer) -> None:
        try:
            next(started(trainer))
        except StopIteration as end:
            results.append(end.value)
            raise Paused("the measurement is complete") from None

    ending = process.reported(lambda: rerun.attempt_here(Heartbeat(), None, None, after_step))
    if not results:
        raise RunError(ending.cause)
    return results[0]


def seconds_per_step(device: torch.device, seconds: float) -> Steps[float]:
    """Let steps pass for a warm-up and then for about `seconds`, and return the mean time of the latter."""
    for _ in range(WARM_UP_STEPS):
        yield
    devices.synchronize(device)
    began = time.perf_counter()
    steps = 0
    while not steps or time.perf_counter() - began < seconds:
        yield
        steps += 1
    devices.synchronize(device)
    return (time.perf_counter() - began) / steps


class PlainLoop:
    """A PlainLoop trains a trainer's model, but loads and logs nothing: it repeats one batch that is on the device."""

    def __init__(self, trainer: Trainer) -> None:
        self._task_module = trainer.task_module
        self._optimizer = trainer.run.state.objects["optimizer"]
        self._device = trainer.device
        self._autocast = capabilities.autocast(trainer.device, trainer.config.precision)
        self._batch = trainer.data.train.first(trainer.config.data["batch_size"])
        self._scaler = torch.amp.GradScaler(trainer.device.type, enabled=trainer.config.precision == "fp16")

    def seconds_per_step(self, seconds: float) -> float:
        """Train for a warm-up and then for about `seconds`, and return the mean time of the latter's steps."""
        steps = seconds_per_step(self._device, seconds)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value
            self._step()

    def _step(self) -> None:
        self._optimizer.zero_grad()
        with self._autocast:
            loss = self._task_module.task.loss(self._task_module.model, self._batch, None)["loss"]
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
