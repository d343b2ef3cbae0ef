"""How much of ResNet-20's speed is left when its training process is killed every 20 s. Linux only."""

import argparse
import contextlib
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import HARNESS, attempt_of, last_record, wait_until

PERIOD = 20.0


def lightning(root, every_seconds):
    """The same network on the same decoded images, which is all that a restart has to load."""
    import torch
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from harness.models.resnet import resnet20

    from workloads import images

    class Module(LightningModule):
        def training_step(self, batch):
            with open("run/metrics.jsonl", "a") as file:
                print(f'{{"step": {self.global_step}}}', file=file)
            return torch.nn.functional.cross_entropy(self.model(batch[0].permute(0, 3, 1, 2) / 64 - 2), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, fused=True)

    (module := Module()).model = resnet20(3, 10).to(memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*images(root)), 128, shuffle=True)
    saving = ModelCheckpoint("run", train_time_interval=datetime.timedelta(seconds=every_seconds))
    newest = max(Path("run").glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer = Trainer(accelerator="cpu", max_epochs=99, logger=False, enable_progress_bar=False, callbacks=[saving])
    trainer.fit(module, loader, ckpt_path=newest)


def step():
    return last_record(Path("run/metrics.jsonl")).get("step", 0)


def measure(words, supervised, kills):
    """Steps a second: left alone, and then from just before the second kill to just before the last."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chdir(folder), os.mkdir("run")

        def start():
            process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait), stack.callback(process.kill)
            return process

        process = start()
        first = wait_until(lambda: step() >= 3 and step())
        time.sleep(PERIOD)
        alone, reached = (step() - first) / PERIOD, []
        for number in range(kills):
            reached.append(step())
            os.kill(attempt_of(process) if supervised else process.pid, signal.SIGKILL)
            process = process if supervised else start()
            time.sleep(PERIOD * (number < kills - 1))
    return alone, (reached[-1] - reached[1]) / (PERIOD * (kills - 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, required=True)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--lightning-seconds", type=float, default=1, help="between its checkpoints")
    parser.add_argument("--be-lightning", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_lightning:
        return lightning(options.cifar10, options.lightning_seconds)
    own = [
        *HARNESS,
        "train",
        "experiment=resnet20_cifar10",
        "device=cpu",
        f"data.root={options.cifar10}",
        "run.dir=run",
    ]
    peer = [sys.executable, os.path.abspath(__file__), "--be-lightning", f"--cifar10={options.cifar10}"]
    peer.append(f"--lightning-seconds={options.lightning_seconds}")
    for name, words in {"harness": own, "Lightning": peer}.items():
        alone, killed = measure(words, words is own, options.kills)
        print(
            f"{name}: {128 * alone:.0f} images/s alone, {128 * killed:.0f} with kills: {killed / alone:.0%}", flush=True
        )


if __name__ == "__main__":
    main()
