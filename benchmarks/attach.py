"""Measure `harness.attach` inside Lightning's or transformers' Trainer. Linux only.

`kills` kills the host's example at random moments, and compares the run with one that was left alone.
`overhead` times ResNet-20 on CIFAR-10 with and without `attach`.
Each process is forked from this one, which has imported the libraries already.
"""

import argparse
import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import random
import runpy
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import harness
from harness.checkpoint import manifest
from harness.models.resnet import resnet20
from harness.runtime.hardware import devices

from timing import HARNESS, interleaved, quietly, show, take_turn, wait_until

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BATCH_SIZE = 128
WARM_UP_STEPS = 3


def import_host(host):
    os.environ["HF_HUB_OFFLINE"] = "1"
    importlib.import_module(host).Trainer  # noqa: B018 (transformers imports it on demand)
    importlib.import_module(f"harness.integrations.{host}_trainer")
    importlib.import_module("harness.integrations.dispatch")


def fork(work, folder):
    """Start `work` in a process group of its own. It works in `folder`, and its output goes to a file there."""

    def child():
        os.setsid()
        os.chdir(folder)
        log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        work()

    folder.mkdir(exist_ok=True)
    sys.stdout.flush()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def require_success(process, folder):
    process.join()
    if process.exitcode:
        sys.exit(f"The training ended with {process.exitcode}:\n{(folder / 'output.log').read_text()[-3000:]}")


# Kills


def run_example(host):
    sys.argv = [str(EXAMPLES / f"{host}_attached.py")]
    runpy.run_path(sys.argv[0], run_name="__main__")


def newest_step(run):
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)


def attempts_begun(run):
    path = run / "attempts.jsonl"
    return path.read_text().count('"event": "start"') if path.exists() else 0


def outcome(run):
    """Return a run's curve, and a digest of each value in its last checkpoint."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    curve = [{key: value for key, value in row.items() if not key.startswith(("attempt", "work/"))} for row in rows]
    return curve, manifest.read(max(run.glob("checkpoints/step-*"))).leaves()


def kill_attempt(process, run, wait_for_start, seconds, last_step):
    """Kill an attempt after some seconds, or sooner if it saves `last_step`. Return what it was doing."""
    before = attempts_begun(run)
    if wait_for_start:
        wait_until(lambda: attempts_begun(run) > before or not process.is_alive())
    deadline = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > deadline or newest_step(run) >= last_step or not process.is_alive())
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with its data workers, if it has its own group by now
    process.kill()
    process.join()
    if attempts_begun(run) == before:
        return "starting or restoring"
    return "saving" if any(run.glob("checkpoints/.step-*")) else "training"


def kills(arguments, temporary):
    example = functools.partial(run_example, arguments.host)
    straight, killed = (temporary / name / "runs" / arguments.host for name in ("straight", "killed"))
    began = time.monotonic()
    process = fork(example, temporary / "straight")
    wait_until(lambda: attempts_begun(straight) or not process.is_alive())
    start_seconds = time.monotonic() - began
    require_success(process, temporary / "straight")
    steps = newest_step(straight)
    step_seconds = (time.monotonic() - began - start_seconds) / steps

    draw = random.Random(arguments.seed)
    moments = Counter()
    for kills_left in range(arguments.kills, 0, -1):
        saved = newest_step(killed)
        share = (steps - saved) / (kills_left + 1)  # so that the kills are spread over the whole run
        is_early = draw.random() < 0.15
        seconds = draw.uniform(0, start_seconds if is_early else 3 * share * step_seconds)
        process = fork(example, temporary / "killed")
        moment = kill_attempt(process, killed, not is_early, seconds, last_step=saved + 1.5 * share)
        if process.exitcode != -signal.SIGKILL:
            require_success(process, temporary / "killed")
            break
        moments[moment] += 1
    require_success(fork(example, temporary / "killed"), temporary / "killed")

    seams = Counter(seam["verdict"] for seam in json.loads(quietly(*HARNESS, "check", killed, "--json"))["seams"])
    is_same = outcome(killed) == outcome(straight)
    print(f"{arguments.host}: {moments.total()} kills in {steps} steps: {dict(moments)}")
    print(f"seams: {dict(seams)}, damaged checkpoints: {len(list(killed.glob('set-aside/step-*')))}")
    print(f"bit-identical: {'yes' if is_same else 'NO'}")
    return int(not is_same or moments.total() < arguments.kills)


# Overhead


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)


def lightning_trainer(images, steps):
    """Return a Lightning trainer of ResNet-20, and the function that trains it."""
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = resnet20(3, 10)

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    trainer = L.Trainer(devices=1, max_steps=steps, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    return trainer, functools.partial(trainer.fit, Classifier(), DataLoader(images, BATCH_SIZE, shuffle=True))


def transformers_trainer(images, steps):
    """Return a transformers trainer of ResNet-20, and the function that trains it."""
    import transformers

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = resnet20(3, 10)

        def forward(self, pixel_values, labels):
            return {"loss": F.cross_entropy(self.net(pixel_values), labels)}

    def collate(samples):
        pixel_values, labels = torch.utils.data.default_collate(samples)
        return {"pixel_values": pixel_values, "labels": labels}

    settings = transformers.TrainingArguments(
        "output",
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    model = Classifier()
    trainer = transformers.Trainer(model, settings, collate, images, optimizers=(sgd(model), None))
    return trainer, trainer.train


def train_in_turns(host, images, steps, attached):
    """Train, and freeze the whole process after each step, until it is given its next turn."""

    def end_turn(*_):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        os.kill(os.getpid(), signal.SIGSTOP)

    devices.keep_freed_memory()  # page faults would differ more between two processes than all that is measured here
    register_optimizer_step_post_hook(end_turn)
    trainer, train = (lightning_trainer if host == "lightning" else transformers_trainer)(images, steps)
    if attached:
        harness.attach(trainer, "run")
    train()


def overhead(arguments, temporary):
    """Let a plain and an attached trainer take turns step by step, so that the machine's drift hits both alike."""
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(arguments.data.resolve() / "train", transforms.Compose(augment))
    names = {False: arguments.host, True: f"{arguments.host} with attach"}
    milliseconds = {name: [] for name in names.values()}
    for _ in range(arguments.repeats):
        started = {}
        for attached, name in names.items():
            folder = Path(tempfile.mkdtemp(dir=temporary))
            work = functools.partial(train_in_turns, arguments.host, images, WARM_UP_STEPS + arguments.steps, attached)
            started[name] = fork(work, folder), folder
            os.waitid(os.P_PID, started[name][0].pid, os.WSTOPPED)
        turns = {name: functools.partial(take_turn, process) for name, (process, _) in started.items()}
        interleaved(turns, WARM_UP_STEPS - 1)
        for name, seconds in interleaved(turns, arguments.steps).items():
            milliseconds[name].append(1000 * statistics.fmean(seconds))
        for process, folder in started.values():
            os.kill(process.pid, signal.SIGCONT)
            require_success(process, folder)
    show(f"ResNet-20, batches of {BATCH_SIZE}: ms a step", milliseconds, arguments.host)
    ratios = (attached / plain for plain, attached in zip(*milliseconds.values(), strict=True))
    print("  The ratio in each round:", *(f"{ratio:.3f}" for ratio in ratios))
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    for mode in (kills, overhead):
        options = modes.add_parser(mode.__name__)
        options.set_defaults(mode=mode)
        options.add_argument("--host", choices=("lightning", "transformers"), required=True)
        if mode is kills:
            options.add_argument("--kills", type=int, default=50)
            options.add_argument("--seed", type=int, default=0)
        else:
            options.add_argument("--data", type=Path, required=True, help="CIFAR-10 as train/CLASS/*.png")
            options.add_argument("--steps", type=int, default=40, help="timed steps in each round")
            options.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    import_host(arguments.host)
    with tempfile.TemporaryDirectory() as temporary:
        return arguments.mode(arguments, Path(temporary))


if __name__ == "__main__":
    sys.exit(main())
