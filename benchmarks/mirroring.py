"""Measure what a mirror costs ResNet-50, against a MinIO on loopback. Needs psutil and Linux.

A run with a mirror and one without take turns of a second, so that a machine whose speed drifts wrongs neither.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from timing import HARNESS, last_record, wait_until

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

TURNS = 120  # seconds for each run: the default interval between saves, so that one upload falls into them


def step(run):
    return last_record(run / "metrics.jsonl").get("step", 0)


@contextlib.contextmanager
def frozen(argv, run):
    """Start a command, suspend it once it is training, and yield its processes."""
    command = subprocess.Popen([*argv, f"run.dir={run}"], stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        wait_until(lambda: step(run) >= 15)
        processes = processes_of(command)
        send(processes, signal.SIGSTOP)
        yield processes
    finally:
        send(processes_of(command), signal.SIGKILL)
        command.wait()


def processes_of(command):
    parent = psutil.Process(command.pid)
    return [parent, *parent.children(recursive=True)]


def send(processes, number):
    for process in processes:
        process.send_signal(number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, required=True)
    options = parser.parse_args()
    train = [*HARNESS, "train", "experiment=resnet50_cifar10_224", f"data.root={options.cifar10}", "data.size=32"]
    train += ["data.batch_size=32", "checkpoint.every_steps=null", f"checkpoint.every_seconds={1.5 * TURNS}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        minio = servers.Minio(folder)
        stack.callback(minio.stop)
        minio.start()
        os.environ.update(minio.environment)
        plain, mirrored = Path(folder, "plain"), Path(folder, "mirrored")
        commands = {plain: train, mirrored: [*train, "run.mirror=s3://runs/a"]}
        runs = {run: stack.enter_context(frozen(argv, run)) for run, argv in commands.items()}
        (uploader,) = (process for process in runs[mirrored] if "harness.remote.worker" in process.cmdline())
        first = {run: step(run) for run in runs}
        busy = sum(uploader.cpu_times()[:2])
        spent = dict.fromkeys(runs, 0)
        for run in [plain, mirrored, mirrored, plain] * (TURNS // 2):
            began = time.perf_counter()
            send(runs[run], signal.SIGCONT)
            time.sleep(1)
            send(runs[run], signal.SIGSTOP)
            spent[run] += time.perf_counter() - began
        speed = {run: 32 * (step(run) - first[run]) / spent[run] for run in runs}
        share = (sum(uploader.cpu_times()[:2]) - busy) / spent[mirrored] / os.cpu_count()
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{uploader.pid}/status").read_text())[1]) / 1024
        assert json.loads((mirrored / ".mirror.json").read_text())["step"] > first[mirrored], "nothing was uploaded"
    print(f"{speed[plain]:.1f} images/s without a mirror, and {speed[mirrored]:.1f} with one")
    print(f"Its uploader takes {share:.2%} of the cores, and {peak:.0f} MiB")


if __name__ == "__main__":
    main()
