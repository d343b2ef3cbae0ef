"""Saving and restoring ResNet-50 with its momentum: checkpoints.py DEVICE REPEATS. speed.py runs it."""

import functools
import logging
import os
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from harness.config.schema import CheckpointConfig, LogConfig
from harness.launch import process
from harness.models.resnet import resnet50
from harness.record.folder import RunFolder
from harness.run.core import RunCore
from harness.run.options import Host, Numerics, RunOptions
from harness.runtime import console, files
from harness.runtime.hardware import capabilities, devices

from timing import interleaved, seconds, show

STEPS_AFTER = 2


def trained(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        devices.synchronize(inputs.device)

    step()
    return optimizer, step


def run_in(path, **objects):
    (folder := RunFolder(Path(path))).path.mkdir(exist_ok=True)
    rules, log = CheckpointConfig(1, None, 2, None, 0), LogConfig(False, False)
    run = RunCore(RunOptions(folder, {"seed": 0}, Host(""), rules, log, numerics=Numerics(False))).__enter__()
    run.track(**objects)
    return run


def save(run):
    run.end_step({})
    return run.flush


def saving(device, repeats):
    devices.keep_freed_memory()  # as in training, and for every contender
    model = resnet50(3, 10, "imagenet").to(device, memory_format=torch.channels_last)
    optimizer, step = trained(model, torch.randn(32, 3, 32, 32, device=device))
    (run := run_in("resnet", model=model, optimizer=optimizer)).begin()
    cached = dcp.FileSystemWriter("cached", cache_staged_state_dict=True)

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    savers = {  # each starts a save, and returns a function that waits for it
        "harness": lambda: save(run),
        "torch.save": lambda: torch.save(state(), "state.pt") or (lambda: None),
        "torch.save and fsync": lambda: (
            torch.save(state(), "synced.pt") or files.sync(Path("synced.pt")) or (lambda: None)
        ),
        "dcp.async_save": lambda: dcp.async_save(state(), checkpoint_id="dcp").result,
    }
    if capabilities.pins_memory(device):  # without pinned memory, DCP cannot reuse its buffers
        savers["dcp.async_save, cached buffers"] = lambda: dcp.async_save(state(), storage_writer=cached).result

    def measure(start):
        usual = seconds(lambda: [step() for _ in range(STEPS_AFTER)])
        began = time.perf_counter()
        wait = start()
        stall = time.perf_counter() - began
        for _ in range(STEPS_AFTER):
            step()
        wait()
        whole = time.perf_counter() - began - usual
        os.sync()  # or the next contender would pay for what this one left unwritten
        return 1e3 * stall, 1e3 * whole, whole / (usual / STEPS_AFTER)

    results = interleaved({name: lambda start=start: measure(start) for name, start in savers.items()}, 6 * repeats + 1)
    titles = ("Loop stall for a ResNet-50 checkpoint, ms", "Its whole cost, ms", "In lost steps of 32 images at 32 px")
    for index, title in enumerate(titles):
        show(
            title,
            {name: [one[index] for one in values[1:]] for name, values in results.items()},
            "torch.save and fsync",
        )

    run.__exit__(None, None, None)


def load(model, optimizer):
    content = torch.load("state.pt")
    model.load_state_dict(content["model"]), optimizer.load_state_dict(content["optimizer"])


def restore(model, optimizer):
    run = run_in("resnet", model=model, optimizer=optimizer)
    assert run.resumed and not run.state.verify()


def restoring(device, how):
    """Milliseconds in a new process, as in a real resume, and then in one whose memory is already mapped."""
    devices.keep_freed_memory()
    model = resnet50(3, 10, "imagenet").to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
    times = [1e3 * seconds(lambda: how(model, optimizer)) for _ in range(5)]
    return times[0], min(times[1:])


def growing(device, repeats):
    times, memory = {}, {}
    for layers in (6, 60):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers))).to(device)
        optimizer, _ = trained(model, torch.randn(2, 1024, device=device))
        name, before = f"{8 * layers} MiB", psutil.Process().memory_info().rss
        (run := run_in(name, model=model, optimizer=optimizer)).begin()
        times[name] = [1e3 * seconds(lambda a=run: save(a)()) for _ in range(repeats + 1)][1:]
        memory[name] = [(psutil.Process().memory_info().rss - before) / 2**20]
        run.__exit__(None, None, None)
        content = os.urandom(1 << 20) * 8 * layers
        times[f"{name}, only write and fsync"] = [
            1e3 * seconds(functools.partial(files.write_whole, Path(f"{name} {n}"), content)) for n in range(repeats)
        ]
    show("A whole save of ten times the state, ms", times, "48 MiB")
    show("The memory that saving adds, MiB", memory, "48 MiB")


def many_tensors(device, repeats):
    times = {}
    for count in (2_000, 20_000):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count // 2))).to(device)
        (run := run_in(f"{count} tensors", model=model)).begin()
        times[f"{count} tensors"] = [1e3 * seconds(lambda one=run: save(one)()) for _ in range(repeats + 1)][1:]
        run.__exit__(None, None, None)
    show("A whole save of ten times the tensors, ms", times, "2000 tensors")


def main(device, repeats):
    process.preload()
    process.call(lambda: many_tensors(device, repeats))
    process.call(lambda: growing(device, repeats))
    process.call(lambda: saving(device, repeats))
    ways = {"harness, with every check": restore, "torch.load": load}
    calls = {name: functools.partial(process.call, functools.partial(restoring, device, ways[name])) for name in ways}
    results = interleaved(calls, 2 * repeats)
    for index, title in enumerate(("Restoring it in a new process, ms", "Restoring it again in that process, ms")):
        show(title, {name: [one[index] for one in values] for name, values in results.items()}, "torch.load")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with console.showing(logging.ERROR):
        main(torch.device(sys.argv[1]), int(sys.argv[2]))
