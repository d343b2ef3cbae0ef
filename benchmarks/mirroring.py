"""What a mirror costs ResNet-50, against a MinIO on loopback. Needs psutil and Linux."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from timing import HARNESS, last_record, wait_until

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers


def next_step(run):
    before = last_record(run / "metrics.jsonl").get("step", 0)
    return wait_until(lambda: (now := last_record(run / "metrics.jsonl").get("step", 0)) > before and now)


def measure(words, run, seconds):
    """Images a second, and the uploader's share of the cores and its peak MiB."""
    with contextlib.ExitStack() as stack:
        command = subprocess.Popen([*words, f"run.dir={run}"], stdout=subprocess.DEVNULL)
        stack.callback(command.wait), stack.callback(command.kill)
        wait_until(lambda: next_step(run) >= 8)
        uploaders = [one for one in psutil.Process(command.pid).children() if "harness.run.uploader" in one.cmdline()]
        first, began, busy = next_step(run), time.monotonic(), sum(sum(one.cpu_times()[:2]) for one in uploaders)
        time.sleep(seconds)
        steps, seconds = next_step(run) - first, time.monotonic() - began
        busy = sum(sum(one.cpu_times()[:2]) for one in uploaders) - busy
        peaks = [re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{one.pid}/status").read_text())[1] for one in uploaders]
    return 32 * steps / seconds, busy / seconds / os.cpu_count(), sum(map(int, peaks)) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, required=True)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    train = [*HARNESS, "train", "experiment=resnet50_cifar10_224", f"data.root={options.cifar10}", "data.size=32"]
    train += ["data.batch_size=32", "checkpoint.every_steps=null"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback((minio := servers.Minio(folder)).stop), minio.start()
        os.environ.update(minio.environment)
        for number in range(options.repeats):  # each window holds one save and its upload, at the default interval
            speed, _, _ = measure(train, Path(folder, f"plain-{number}"), 120)
            print(f"without a mirror: {speed:.1f} images/s", flush=True)
            speed, share, peak = measure([*train, f"run.mirror=s3://runs/{number}"], Path(folder, str(number)), 120)
            print(f"with one: {speed:.1f} images/s; its uploader: {share:.2%} of the cores, {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
