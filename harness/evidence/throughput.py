"""ResNet-50's speed in the trainer, beside a plain loop with the same model, optimizer and kernels."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from harness.config.compose import Composer
from harness.config.settings import override
from harness.launch import process, scratch, single
from harness.runtime.errors import RunError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.heartbeat import Heartbeat
from harness.training.trainer import Trainer

SIZE_ON_CPU, SIZE_ELSEWHERE = 32, 224
BATCH = 32
WARM_UP_STEPS = 2
SECONDS = 5.0


@dataclass(frozen=True)
class Speed:
    harness: float  # images a second
    plain: float
    precision: str
    size: int
    batch: int


class _Stopwatch:
    """Counts steps from the end of the warm-up until the time is over."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._steps, self._began = device, -WARM_UP_STEPS, 0.0
        self.speed = 0.0

    def lap(self) -> bool:
        self._steps += 1
        if self._steps == 0:
            devices.synchronize(self._device)
            self._began = time.perf_counter()
        elif self._steps > 0 and time.perf_counter() - self._began > SECONDS:
            devices.synchronize(self._device)
            self.speed = self._steps * BATCH / (time.perf_counter() - self._began)
        return bool(self.speed)


def measure(root: Path, device_name: str) -> Speed:
    """`root` holds the images, and takes the run."""
    size = SIZE_ON_CPU if device_name == "cpu" else SIZE_ELSEWHERE
    recipe = ["experiment=resnet50_cifar10_224", f"data.size={size}", f"data.batch_size={BATCH}", "precision=auto"]
    recipe += [override("data.root", str(root)), f"device={device_name}", "trainer.epochs=9999", "optimizer.lr=1e-6"]
    config = scratch.quiet(Composer().config(recipe), None)
    watch, speeds = _Stopwatch(devices.resolve(device_name)), []

    def after_step(trainer: Trainer) -> None:
        if watch.lap():
            speeds.append(Speed(watch.speed, _plain(trainer), trainer.config.precision, size, BATCH))
            trainer.run.pause()

    folder = scratch.new_run(root / "timed", config)
    ending = process.reported(lambda: single.attempt(folder, config, Heartbeat(), after_step, quiet=True))
    if not speeds:
        raise RunError(ending.cause)
    return speeds[0]


def _plain(trainer: Trainer) -> float:
    """One batch that is on the device already, so this loop loads and logs nothing."""
    model, optimizer = trainer.task_module.model, trainer.run.state.objects["optimizer"]
    device, precision = trainer.device, trainer.config.precision
    images, labels = trainer.data.train.first(BATCH)
    scaler, watch = torch.amp.GradScaler(device.type, enabled=precision == "fp16"), _Stopwatch(device)
    while True:
        optimizer.zero_grad()
        with capabilities.autocast(device, precision):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if watch.lap():
            return watch.speed
