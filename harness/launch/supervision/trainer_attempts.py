"""This module makes the trainer's attempts: each in a child process, or else all in the command's own."""

import contextlib
import dataclasses
import functools
import gc
import logging
import re
import signal
import sys
from collections.abc import Callable

from harness.checkpoint import store
from harness.config.schema import Config
from harness.launch import process
from harness.launch.supervision import remedies, warm_start
from harness.launch.supervision.child import PendingStop
from harness.launch.supervision.forked_child import ForkedChild
from harness.launch.supervision.supervisor import Attempts, Recovery, restarts_are_spent
from harness.record import code_record, history
from harness.record.ending import Ending, stopped_by
from harness.record.folder import RunFolder
from harness.remote import uploads
from harness.runtime import console
from harness.runtime.errors import NonFinite
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import trainer, trial

DEVICE_LOSSES_BEFORE_FALLBACK = 2


def attempt(
    folder: RunFolder,
    config: Config,
    heartbeat: Heartbeat,
    after_step: Callable[[trainer.Trainer], object] | None = None,
    quiet: bool = False,
    ranks: Ranks | None = None,
) -> None:
    """Train the run in this process, as its only rank. With `quiet`, only errors reach the terminal."""
    with console.showing(logging.ERROR) if quiet else contextlib.nullcontext():
        trainer.train(config, folder, heartbeat, ranks or Ranks(), after_step)


class TrainerAttempts(Attempts):
    """Each of these attempts is a child process. After a crash, the next may get smaller batches or another device."""

    folder: RunFolder
    child: ForkedChild | None

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        work: Callable[[Config, Heartbeat], object] | None = None,
        fresh: bool = False,
    ) -> None:
        """`work` is what the child does in place of a plain `attempt`. With `fresh`, no child is forked."""
        self.folder = folder
        self.log = folder.log
        self.heartbeat = process.shared_heartbeat()
        self._config = config
        self._work = work or functools.partial(attempt, folder)
        self._fresh = fresh
        # These two count crashes since the last new checkpoint or change of settings.
        self._device_losses = 0
        self._resource_shortages = 0

    def open(self, stack: contextlib.ExitStack) -> None:
        process.preload()

    def make(self, pending_stop: PendingStop) -> Ending:
        folder = self.folder
        folder.require_ours()
        if self.child:
            self._prepare_restart()
        self.child = ForkedChild(functools.partial(self._work, self._config), self.heartbeat, folder.log, self._fresh)
        ending = self.child.wait(self._config.recovery.hang_seconds, pending_stop)
        if ending.state == "failed" and not folder.is_ours():
            return dataclasses.replace(ending, replay=False)  # the attempt has said what became of the folder
        folder.require_ours()
        if self.killed or (ending.state == "stopped" and not self.heartbeat.begun):
            self.record_end(folder, dataclasses.replace(ending, state="stopped", cause=history.UNSAVED))
            return self.report_stop(pending_stop() or ending.status - 128 or signal.SIGINT)
        self.record_end(folder, ending)
        return ending

    def prepare_replay(self) -> None:
        self._pin_code()

    def report_stop(self, number: int) -> Ending:
        if steps := store.steps(self.folder.checkpoints):
            console.say(f"Stopped. To continue from step {steps[-1]}: {self.folder.resume_command()}")
        else:
            console.say("Stopped before step 1.")
        return stopped_by(number)

    def report_crash(self, ending: Ending) -> None:
        assert self.child
        if sys.stdout.isatty():
            print(flush=True)  # past the bar that the attempt left
        stacks = self.child.stacks.partition("\n\nExtension modules")[0]
        stacks = re.sub(r"\n  File .*harness.launch.*(\n  .*)*", "", stacks)  # how the attempt was started
        console.warn(f"The attempt crashed {self.describe_crash(ending)}." + (f"\n{stacks}" if stacks else ""))

    def recover(self, ending: Ending, fruitless: int, pending_stop: PendingStop) -> Recovery:
        self._pin_code()
        if not fruitless:
            self._forget_crashes()
        if self._lacks_memory(ending):
            if self._split_batches_further() or self._fall_back():
                return Recovery.CHANGED
            self._report_out_of_memory(pending_stop)
            return Recovery.GIVE_UP
        if ending.fault == "no kernel":
            if self._fall_back():
                return Recovery.CHANGED
            console.error(remedies.FOR_FAULT[ending.fault])
            return Recovery.GIVE_UP
        return self._restart_or_fall_back(ending, fruitless)

    def _prepare_restart(self) -> None:
        """Mend a damaged newest checkpoint from the mirror, and load what makes the next fork quick."""
        with console.copied_to(self.folder.log):
            uploads.before_restart(self.folder, self._config.run.mirror)
            if self.heartbeat.begun and not self._fresh:
                warm_start.load(self._config, self.heartbeat)

    def _pin_code(self) -> None:
        """Make later attempts run the code that the run recorded, whatever has been edited since."""
        if self.heartbeat.begun and code_record.is_whole(self.folder):
            self._config = dataclasses.replace(self._config, code="recorded")

    def _lacks_memory(self, ending: Ending) -> bool:
        """Return whether the crash is for lack of memory. A shortage of resources may pass, so it gets one restart."""
        if ending.fault == "out of resources":
            self._resource_shortages += 1
        tolerated = 1 if self._config.recovery.max_restarts else 0
        return ending.fault == "out of memory" or self._resource_shortages > tolerated

    def _restart_or_fall_back(self, ending: Ending, fruitless: int) -> Recovery:
        """Restart on the same device, unless it has been lost too often or the restarts are spent."""
        max_restarts = self._config.recovery.max_restarts
        # A lost device often takes the process with it, before any exception. So any crash on one counts.
        if ending.fault is not None or self.heartbeat.handover.device not in (b"", b"cpu"):
            self._device_losses += 1
        spent = restarts_are_spent(fruitless, max_restarts)
        if self._device_losses >= (1 if spent else DEVICE_LOSSES_BEFORE_FALLBACK) and self._fall_back():
            return Recovery.CHANGED
        if not spent:
            return Recovery.RESTART
        message = (
            f"Giving up after {console.count(max_restarts, 'restart')} without a new checkpoint "
            f"(recovery.max_restarts). Once the cause is cured: {self.folder.resume_command()}"
        )
        if self._device_losses:
            message += "\nTo go on elsewhere by itself, add recovery.fallback_device=cpu."
        console.error(message)
        return Recovery.GIVE_UP

    def _report_out_of_memory(self, pending_stop: PendingStop) -> None:
        """Name the remedies. If memory ran out in the first steps, a short trial can find a command that fits."""
        heartbeat = self.heartbeat
        device = heartbeat.handover.device.decode()
        attempts = self.folder.history()
        if heartbeat.begun and attempts and heartbeat.step >= attempts[-1].start_step + trial.STEPS:
            remedy = remedies.FOR_FAULT["out of memory"]
        else:
            remedy = remedies.command_that_fits(self._config, self.folder, heartbeat, pending_stop)
        console.error(f"{device} is out of memory. {remedy}")

    def _split_batches_further(self) -> bool:
        """Double `trainer.micro_batches` if `recovery.max_micro_batches` allows it, and return whether it grew."""
        config = self._config
        allowed = min(config.recovery.max_micro_batches or 1, remedies.most_micro_batches(config))
        count = min(2 * config.trainer.micro_batches, allowed)
        if count <= config.trainer.micro_batches:
            return False
        console.warn(
            f"Going on with trainer.micro_batches={count}. The global batch is the same, "
            "but BatchNorm takes its statistics from each micro-batch."
        )
        self._config = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, micro_batches=count))
        self._forget_crashes()
        return True

    def _fall_back(self) -> bool:
        """Move the run to `recovery.fallback_device` if that is another device, and return whether it moved."""
        fallback = self._config.recovery.fallback_device
        current = self.heartbeat.handover.device.decode()
        if not fallback or fallback in (self._config.device, current):
            return False
        console.warn(f"Going on with device={fallback}, in place of {current}.")
        self.heartbeat.handover.device = b""
        self._config = dataclasses.replace(self._config, device=fallback)
        if self._config.trainer.cuda_graph and not fallback.startswith("cuda"):
            console.warn(f"{fallback} has no CUDA graphs, so the run goes on with trainer.cuda_graph=false.")
            self._config.trainer = dataclasses.replace(self._config.trainer, cuda_graph=False)
        self._forget_crashes()
        return True

    def _forget_crashes(self) -> None:
        self._device_losses = 0
        self._resource_shortages = 0


class InProcessAttempts(Attempts):
    """These attempts run in the command's own process, as under torchrun. A NaN is replayed, but a crash is final."""

    folder: RunFolder
    in_this_process = True

    def __init__(self, config: Config, folder: RunFolder, heartbeat: Heartbeat, ranks: Ranks) -> None:
        self.folder = folder
        self.heartbeat = heartbeat
        self._config = config
        self._ranks = ranks

    def make(self, pending_stop: PendingStop) -> Ending:
        return process.reported(self._train, self.folder.log if self._ranks.leads else None)

    def _train(self) -> None:
        try:
            trainer.train(self._config, self.folder, self.heartbeat, self._ranks)
        except NonFinite as problem:
            # Only rank 0 knows whether there is a checkpoint to replay from, and all ranks must do alike.
            problem.replay = self._ranks.gather(problem.replay)[0]
            raise

    def prepare_replay(self) -> None:
        gc.collect()  # the model's memory is needed again

    def report_crash(self, ending: Ending) -> None:
        remedy = remedies.FOR_FAULT.get(ending.fault, f"To continue: {self.folder.resume_command()}")
        console.error(f"The attempt crashed ({ending.cause}). {remedy}")

    def recover(self, ending: Ending, fruitless: int, pending_stop: PendingStop) -> Recovery:
        return Recovery.GIVE_UP  # a process that has lost its device cannot be trusted with another attempt


def warn_of_unused_remedies(config: Config) -> None:
    """Warn of each `recovery` setting that attempts in the command's own process cannot follow."""
    for key in ("max_micro_batches", "fallback_device"):
        if getattr(config.recovery, key) is not None:
            console.warn(f"recovery.{key} has no effect here: it needs the supervisor, and a single process.")
