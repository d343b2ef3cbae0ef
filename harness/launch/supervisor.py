"""Attempt after attempt, until the run is over or there is no point in another."""

import dataclasses
import functools
import re
import signal
import sys
from collections.abc import Callable

from harness.checkpoint import store
from harness.config.schema import Config
from harness.launch import process, remedies, restarts, warm_start
from harness.record import code_record, history
from harness.record.ending import Ending, stopped_by
from harness.record.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime.heartbeat import Heartbeat
from harness.training import trial

LOSSES_BEFORE_FALLBACK = 2


class Supervisor:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        work: Callable[[Config, Heartbeat], object],
        also_stop: Callable[[], int] = lambda: 0,
        fresh: bool = False,
    ) -> None:
        """`also_stop` gives a signal that arrived elsewhere. With `fresh`, no attempt is forked."""
        self._config, self._folder, self._work, self._also_stop, self._fresh = (config, folder, work, also_stop, fresh)
        self.heartbeat = process.shared_heartbeat()
        self.signals = signals.StopSignals(self._quit)
        self._child: process.Child | None = None
        self._impatient = False
        self._fruitless = 0  # attempts in a row that made no new checkpoint
        self._losses = 0  # of the device, among those
        self._shortages = 0  # of its resources, among those

    def _quit(self) -> None:
        self._impatient = True
        if self._child:
            self._child.kill()

    def _stop(self) -> int:
        return self.signals.received or self._also_stop()

    def run(self) -> Ending:
        process.preload()
        with self.signals:
            while not self._stop():
                self._folder.require_ours()
                before = set(store.steps(self._folder.checkpoints))
                work = functools.partial(self._work, self._config)
                self._child = process.Child(work, self.heartbeat, self._folder.log, self._fresh)
                ending = self._child.wait(self._config.recovery.hang_seconds, self._stop)
                if ending.state != "failed":
                    self._folder.require_ours()
                elif not self._folder.is_ours():
                    return ending
                with console.copied_to(self._folder.log):
                    if self._impatient or (ending.state == "stopped" and not self.heartbeat.begun):
                        self._record(dataclasses.replace(ending, state="stopped", cause=history.UNSAVED))
                        break
                    self._record(ending)
                    if ending.state != "crashed":
                        return ending
                    if self.heartbeat.begun and code_record.is_whole(self._folder):  # whatever has been edited since
                        self._config = dataclasses.replace(self._config, code="recorded")
                    self._tell(ending, self._child.stacks)
                    if restarts.newest_step(self._folder) not in (-1, *before):
                        self._fruitless = self._losses = self._shortages = 0
                    else:
                        self._fruitless += 1
                    if self._stop() or not self._prepare_restart(ending):
                        return ending
                    if self.heartbeat.begun and not self._fresh:
                        warm_start.load(self._config, self.heartbeat)
            kept = store.steps(self._folder.checkpoints)
            how = self._folder.resume_command()
            console.say(f"Stopped. To continue from step {kept[-1]}: {how}" if kept else "Stopped before step 1.")
            return stopped_by(self._stop() or ending.status - 128 or signal.SIGINT)

    def _record(self, ending: Ending) -> None:
        restarts.record(self._folder, ending, self.heartbeat)

    def _tell(self, ending: Ending, stacks: str) -> None:
        if sys.stdout.isatty():
            print(flush=True)  # past the bar that the attempt left
        when = f"after step {self.heartbeat.step}" if self.heartbeat.begun else "while starting"
        stacks = stacks.partition("\n\nExtension modules")[0]
        stacks = re.sub(r"\n  File .*harness.launch.*(\n  .*)*", "", stacks)  # how the attempt was started
        console.warn(f"The attempt crashed {when} ({ending.cause})." + (f"\n{stacks}" if stacks else ""))

    def _prepare_restart(self, ending: Ending) -> bool:
        recovery = self._config.recovery
        self._shortages += ending.fault == "out of resources"  # the first may pass
        if ending.fault == "out of memory" or self._shortages > (recovery.max_restarts > 0):
            return self._split_further() or self._fall_back() or self._give_up_on_memory()
        if ending.fault == "no kernel":
            if not (moved := self._fall_back()):
                console.error(remedies.FOR_FAULT[ending.fault])
            return moved
        # A lost device often takes the process with it, before any exception.
        self._losses += ending.fault is not None or self.heartbeat.device not in (b"", b"cpu")
        spent = self._fruitless > recovery.max_restarts or not recovery.max_restarts
        if self._losses >= (1 if spent else LOSSES_BEFORE_FALLBACK) and self._fall_back():
            return True
        if spent:
            how = self._folder.resume_command()
            console.error(
                f"Giving up after {console.count(recovery.max_restarts, 'restart')} without a new checkpoint "
                f"(recovery.max_restarts). Once the cause is cured: {how}"
                + ("\nTo go on elsewhere by itself, add recovery.fallback_device=cpu." if self._losses else "")
            )
            return False
        restarts.wait(self._fruitless, self._stop)
        return True

    def _give_up_on_memory(self) -> bool:
        last, remedy = next(reversed(self._folder.history()), None), remedies.FOR_FAULT["out of memory"]
        device = self.heartbeat.device.decode()
        if not (self.heartbeat.begun and last) or self.heartbeat.step < last.start_step + trial.STEPS:
            remedy = remedies.command_that_fits(self._config, self._folder, self.heartbeat, self._stop)
        console.error(f"{device} is out of memory. {remedy}")
        return False

    def _split_further(self) -> bool:
        config, before = self._config, self._config.trainer.micro_batches
        count = min(2 * before, config.recovery.max_micro_batches or 1, config.data["batch_size"])
        count = min(count, config.data["batch_size"] // (config.trainer.virtual_ranks or 1))
        if count <= before:
            return False
        console.warn(
            f"Going on with trainer.micro_batches={count}. The global batch is the same, "
            "but BatchNorm takes its statistics from each micro-batch."
        )
        self._change(trainer=dataclasses.replace(config.trainer, micro_batches=count))
        return True

    def _fall_back(self) -> bool:
        fallback, current = self._config.recovery.fallback_device, self.heartbeat.device.decode()
        if not fallback or fallback in (self._config.device, current):
            return False
        console.warn(f"Going on with device={fallback}, in place of {current}.")
        self.heartbeat.device = b""
        self._change(device=fallback)
        return True

    def _change(self, **settings: object) -> None:
        self._config = dataclasses.replace(self._config, **settings)  # type: ignore[arg-type]
        self._fruitless = self._losses = self._shortages = 0
