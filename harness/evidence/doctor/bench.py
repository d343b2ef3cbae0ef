"""A `Bench` is what each check works with: the device, a scratch folder, and recipes of a size to suit it."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.evidence.doctor import selftest, throughput, workloads
from harness.evidence.doctor.selftest import Job, Machine
from harness.launch.rerun import Rerun
from harness.launch.scratch import AfterStep
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import TrainerAttempts, attempt
from harness.metrics import rows
from harness.record.ending import Ending, Paused
from harness.runtime import ranks
from harness.runtime.errors import RunError
from harness.runtime.heartbeat import Heartbeat

SMALL_MLP = ("model.hidden=[64,64]", "model.dropout=0.1", "data.samples=64", "data.val_samples=0")


@dataclass(frozen=True)
class Sizes:
    """Sizes say how large the workloads are."""

    images_in_file: int  # of CIFAR-10's five for training
    image_size: int
    image_batch: int
    width: int  # of the language models
    tokens: int
    sequence_batch: int
    saved_width: int  # of the layers of the model whose save is timed


SMALL = Sizes(images_in_file=64, image_size=32, image_batch=8, width=32, tokens=8, sequence_batch=8, saved_width=1024)
# Attention needs long sequences before its gradient is split over blocks, which is where its order of sums can vary.
LARGE = Sizes(2560, image_size=224, image_batch=32, width=256, tokens=512, sequence_batch=16, saved_width=4096)
LARGEST = dataclasses.replace(LARGE, image_batch=128)


@dataclass(frozen=True)
class Bench:
    """A Bench makes the scratch runs of one check."""

    machine: Machine
    sizes: Sizes
    images: Path  # the folder of the generated CIFAR-10, which all checks share
    folder: Path  # this check's own
    precision: str = "fp32"

    @property
    def kind(self) -> str:
        """Return the kind of the device, such as cuda."""
        return torch.device(self.machine.device).type

    def rerun(self, name: str, *overrides: str) -> Rerun:
        """Return a short run on the device. Those with one name share a folder, and so continue each other."""
        config = selftest.short_run(self.images, self.machine.device, *overrides, f"precision={self.precision}")
        return Rerun(self.folder / name, config)

    def train(self, *jobs: Job, as_rank: bool = False) -> None:
        """Do the jobs in one new process, and raise if one fails. `as_rank` makes it a process group's only rank."""
        ending = selftest.in_child(
            functools.partial(_train, jobs, self.machine.device if as_rank else None), self.folder
        )
        was_to_die = jobs[-1].after_step is selftest.kill and _has_reached_kill(jobs[-1].rerun)
        if ending.status and not (was_to_die and ending.state == "crashed"):
            raise RunError(ending.cause)

    def supervise(self, rerun: Rerun, after_step: AfterStep, **recovery: int) -> Ending:
        """Train under the supervisor, with these `recovery` settings, and return how the command would end."""
        config = rerun.prepare(None, selftest.SAVE_EVERY)
        config = dataclasses.replace(config, recovery=dataclasses.replace(config.recovery, **recovery))  # type: ignore[arg-type]
        work = functools.partial(attempt, rerun.folder, after_step=after_step)
        return Supervisor(TrainerAttempts(config, rerun.folder, work)).run()


def _train(jobs: Sequence[Job], device_of_rank: str | None, heartbeat: Heartbeat) -> None:
    group = ranks.join(torch.device(device_of_rank).type, selftest.HANG_SECONDS) if device_of_rank else None
    for job in jobs:
        with contextlib.suppress(Paused):
            job.attempt(heartbeat, group)


def _has_reached_kill(rerun: Rerun) -> bool:
    return [row["step"] for row in rows.last_rows(rerun.folder.metrics, 1)] == [selftest.KILL_AFTER]


def resnet50(sizes: Sizes) -> list[str]:
    """Return the overrides for ResNet-50."""
    return [*throughput.resnet50(sizes.image_size, sizes.image_batch), "data.drop_last=true"]


def language_model(name: str, sizes: Sizes) -> list[str]:
    """Return the overrides for the language model of that name in `workloads.py`."""
    model = ["model=custom", f"model._target_={workloads.__name__}.{name}", f"+model.width={sizes.width}"]
    data = ["data=custom", f"data.train._target_={workloads.__name__}.tokens", f"+data.train.length={sizes.tokens}"]
    data += [f"+data.train.count={200 * sizes.sequence_batch}", f"data.batch_size={sizes.sequence_batch}"]
    return [*model, *data, "task=causal_lm", "optimizer=adamw", "eval.samples=false"]


def segmentation(sizes: Sizes) -> list[str]:
    """Return the overrides for the segmentation model. Its epoch ends between the checkpoint and the kill."""
    model = ["model=custom", f"model._target_={workloads.__name__}.Segmenter"]
    data = ["data=custom", f"data.train._target_={workloads.__name__}.Masks", f"+data.train.size={sizes.image_size}"]
    return [*model, *data, "+data.train.count=32", "task=classify", "task.label_smoothing=0.1"]
