"""What to tell the user when the device has ended a run, and no restart would help."""

import dataclasses
import functools
import logging
from collections.abc import Callable

from harness.config.schema import Config
from harness.launch import process
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.hardware.faults import Fault
from harness.runtime.heartbeat import Heartbeat
from harness.training import trial

_MEMORY = (
    "Lower data.batch_size in a new run, or resume with a remedy: recovery.max_micro_batches=8 splits each "
    "batch as far as needed, and recovery.fallback_device=cpu moves the run."
)
FOR_FAULT: dict[Fault | None, str] = {
    "out of memory": _MEMORY,
    "out of resources": _MEMORY,
    "no kernel": f"This build of PyTorch has no code for the GPU. For one that has, see: {console.command('doctor')}",
}


def command_that_fits(config: Config, folder: RunFolder, heartbeat: Heartbeat, stop: Callable[[], int]) -> str:
    """Split the batch further and further, each time in a new process, until the device takes it."""
    count, whole = config.trainer.micro_batches, config.data["batch_size"]
    while count < whole and not stop():
        count = min(2 * count, whole)
        console.say(f"Trying whether trainer.micro_batches={count} would fit.")
        smaller = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, micro_batches=count))
        child = process.Child(functools.partial(_try_quietly, smaller), heartbeat, folder.log)
        ending = child.wait(config.recovery.hang_seconds, stop)
        if ending.state == "finished":
            return (
                "This fits, with the same global batch, though BatchNorm takes its statistics from each micro-batch: "
                f"{folder.resume_command()} trainer.micro_batches={count}\n"
                "To split batches as far as needed without being asked, add recovery.max_micro_batches=8."
            )
        if ending.fault not in ("out of memory", "out of resources"):
            return _MEMORY
    if stop():
        return _MEMORY
    return "Not even one sample at a time fits. Choose a smaller model or input, or add recovery.fallback_device=cpu."


def _try_quietly(config: Config, heartbeat: Heartbeat) -> None:
    with console.showing(logging.ERROR):
        trial.take_steps(config, heartbeat)
