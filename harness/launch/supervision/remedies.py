"""This module words the advice for a run that its device has ended, when no restart would help."""

import dataclasses
import functools
import logging

from harness.config.schema import Config
from harness.launch.supervision.child import PendingStop
from harness.launch.supervision.forked_child import ForkedChild
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.hardware.faults import Fault
from harness.runtime.heartbeat import Heartbeat
from harness.training import trial

_FOR_MEMORY = (
    "Lower data.batch_size in a new run, or resume with a remedy: recovery.max_micro_batches=8 splits each "
    "batch as far as needed, and recovery.fallback_device=cpu moves the run."
)
FOR_FAULT: dict[Fault | None, str] = {
    "out of memory": _FOR_MEMORY,
    "out of resources": _FOR_MEMORY,
    "no kernel": f"This build of PyTorch has no code for the GPU. For one that has, see: {console.command('doctor')}",
}


def most_micro_batches(config: Config) -> int:
    """Return the number of micro-batches at which each has a single sample."""
    return config.data["batch_size"] // (config.trainer.virtual_ranks or 1)


def command_that_fits(config: Config, folder: RunFolder, heartbeat: Heartbeat, pending_stop: PendingStop) -> str:
    """Return advice that names a number of micro-batches which fits in memory, or else general advice.

    The number is doubled, and a few steps are tried with it in a new process, until the device takes them.
    """
    count = config.trainer.micro_batches
    most = most_micro_batches(config)
    while count < most and not pending_stop():
        count = min(2 * count, most)
        console.say(f"Trying whether trainer.micro_batches={count} would fit.")
        candidate = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, micro_batches=count))
        child = ForkedChild(functools.partial(_try_quietly, candidate), heartbeat, folder.log)
        ending = child.wait(config.recovery.hang_seconds, pending_stop)
        if ending.state == "finished":
            return (
                "This fits, with the same global batch, though BatchNorm takes its statistics from each micro-batch: "
                f"{folder.resume_command()} trainer.micro_batches={count}\n"
                "To split batches as far as needed without being asked, add recovery.max_micro_batches=8."
            )
        if ending.fault not in ("out of memory", "out of resources"):
            return _FOR_MEMORY
    if pending_stop():
        return _FOR_MEMORY
    return "Not even one sample at a time fits. Choose a smaller model or input, or add recovery.fallback_device=cpu."


def _try_quietly(config: Config, heartbeat: Heartbeat) -> None:
    with console.showing(logging.ERROR):
        trial.take_steps(config, heartbeat)
