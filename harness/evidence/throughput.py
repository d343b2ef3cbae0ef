"""This module measures ResNet-50's speed in the trainer, and in a plain loop with the same model and optimizer."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from harness.config.compose import Composer
from harness.config.settings import override
from harness.launch import process
from harness.launch.rerun import Rerun
from harness.runtime.errors import RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.training.trainer import Trainer

SIZE_ON_CPU = 32
SIZE_ELSEWHERE = 224
BATCH = 32
WARM_UP_STEPS = 2
SECONDS = 5.0


@dataclass(frozen=True)
class Speed:
    """A Speed holds the images a second of the trainer and of a plain loop, and the conditions of the measurement."""

    harness: float
    plain: float
    precision: str
    size: int
    batch: int


class _Stopwatch:
    """A _Stopwatch counts steps from the end of the warm-up until the time is over."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps = -WARM_UP_STEPS
        self._began = 0.0
        self.speed = 0.0

    def lap(self) -> bool:
        """Count a step, and return whether the measurement is complete."""
        self._steps += 1
        if self._steps == 0:
            devices.synchronize(self._device)
            self._began = time.perf_counter()
        elif self._steps > 0 and time.perf_counter() - self._began > SECONDS:
            devices.synchronize(self._device)
            self.speed = self._steps * BATCH / (time.perf_counter() - self._began)
        return bool(self.speed)


def measure(root: Path, device_name: str) -> Speed:
    """Time both loops on a device. The images are read from `root`, and the scratch run is written there."""
    size = SIZE_ON_CPU if device_name == "cpu" else SIZE_ELSEWHERE
    recipe = ["experiment=resnet50_cifar10_224", f"data.size={size}", f"data.batch_size={BATCH}", "precision=auto"]
    recipe += [override("data.root", str(root)), f"device={device_name}", "trainer.epochs=9999", "optimizer.lr=1e-6"]
    rerun = Rerun(root / "timed", Composer().config(recipe))
    watch = _Stopwatch(devices.resolve(device_name))
    speeds = []

    def after_step(trainer: Trainer) -> None:
        if watch.lap():
            speeds.append(Speed(watch.speed, _plain(trainer), trainer.config.precision, size, BATCH))
            trainer.run.pause()

    ending = process.reported(lambda: rerun.attempt_here(Heartbeat(), None, None, after_step))
    if not speeds:
        raise RunError(ending.cause)
    return speeds[0]


def _plain(trainer: Trainer) -> float:
    """Return the images a second of a loop that loads and logs nothing: it repeats one batch that is on the device."""
    model = trainer.task_module.model
    optimizer = trainer.run.state.objects["optimizer"]
    device = trainer.device
    precision = trainer.config.precision
    images, labels = trainer.data.train.first(BATCH)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    watch = _Stopwatch(device)
    while True:
        optimizer.zero_grad()
        with capabilities.autocast(device, precision):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if watch.lap():
            return watch.speed
