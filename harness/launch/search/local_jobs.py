"""This module trains a rung's trials on this machine, several at once, each under a supervisor of its own."""

import contextlib
import dataclasses
import functools
import multiprocessing.sharedctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from harness.launch import process
from harness.launch.search.trial import TrialJob
from harness.launch.supervision.child import EXIT_SECONDS, POLL_SECONDS
from harness.record.ending import Ending, cause_of_exit, ending_of
from harness.runtime import console, signals, user_code
from harness.runtime.errors import HarnessError
from harness.runtime.hardware import devices


class LocalJobs:
    """This runner has a slot for each of `search.jobs`. Where there are several GPUs, each slot has its own."""

    def __init__(self, count: int, device: str, threads: int) -> None:
        self._stop = multiprocessing.sharedctypes.RawValue("i", 0)
        available = process.call(functools.partial(_devices_meant_by, device))
        self._devices = [available[slot % len(available)] for slot in range(count)]
        _advise_on_load(count, threads, available)

    def stop(self, number: int) -> None:
        """Tell the running trials to save and stop for signal `number`, and start no more."""
        self._stop.value = number

    def train(self, jobs: Sequence[TrialJob], tick: Callable[[], object]) -> Iterator[tuple[TrialJob, Ending]]:
        """Train the jobs, and yield each with its ending as soon as it is over. `tick` is called while waiting."""
        queue = deque(jobs)
        running: dict[int, tuple[TrialJob, process.ChildCall]] = {}
        try:
            while running or (queue and not self._stop.value):
                for slot, device in enumerate(self._devices):
                    if slot not in running and queue and not self._stop.value:
                        job = queue.popleft()
                        running[slot] = job, self._start(job, device)
                for slot, (job, child) in list(running.items()):
                    if child.is_over(POLL_SECONDS / len(self._devices)):
                        del running[slot]
                        yield job, _ending_of(child)
                tick()
        finally:
            for _, child in running.values():
                child.close(EXIT_SECONDS)

    def _start(self, job: TrialJob, device: str) -> process.ChildCall:
        if len(set(self._devices)) > 1:  # otherwise the run's config keeps `auto`, for a resume on another machine
            job = dataclasses.replace(job, config=dataclasses.replace(job.config, device=device))
        with signals.deferred():
            return process.ChildCall(functools.partial(_train, job, self._stop, user_code.CONFIGS))


def _train(job: TrialJob, stop: Any, config_files: Any) -> Ending:
    """Train a job, in a child of the search. `stop` is the shared number of the signal that stops the search."""
    user_code.CONFIGS.update(config_files)  # a spawned process has composed nothing
    try:
        signals.stop_at_once()
        ending, _ = job.train(lambda: stop.value)
    except (HarnessError, OSError, signals.Stopped) as problem:
        if not isinstance(problem, signals.Stopped):
            console.error(f"{job.trial.name}: {problem}")
        ending = ending_of(problem)
    signals.handle_all(lambda *_: None)  # a late signal must not lose the ending
    return ending


def _ending_of(child: process.ChildCall) -> Ending:
    """Return the ending that a child has sent, or that of a crash if it died first. The child is gone afterwards."""
    with contextlib.closing(child):
        try:
            return child.result(seconds=0)
        except process.NoResult:
            child.process.join(EXIT_SECONDS)
            return Ending("crashed", f"its supervisor died ({cause_of_exit(child.process.exitcode or 0)})", 1)


def _devices_meant_by(name: str) -> list[str]:
    """Return the devices that `device=name` leaves to choose from. Call it in a child, since it touches the driver."""
    device = devices.resolve(name)
    if device.type == "cpu" or ":" in name:
        return [str(device)]
    return [f"{device.type}:{index}" for index in range(torch.get_device_module(device).device_count())]


def _advise_on_load(jobs: int, threads: int, available: Sequence[str]) -> None:
    """Tell the user if the jobs ask for more than the machine has, or leave most of it idle."""
    if available == ["cpu"]:
        fitting = max(1, devices.cores() // threads)
        machine = f"{console.count(devices.cores(), 'core')}, and each trial has {console.count(threads, 'thread')}"
    else:
        fitting = len(available)
        machine = console.some(available)
    if jobs > fitting:
        console.warn(f"The search may use {machine}. With search.jobs={jobs} the trials share, and each is slower.")
    elif 2 * jobs <= fitting:
        console.say(f"The search may use {machine}. search.jobs={fitting} is faster, and gives the same result.")
