"""How much of ResNet-20's speed is left when its training process is killed every 20 s. Linux only.

A whole run of 400 steps is timed from its command's start to its end, once left alone and once with the kills.
"""

import argparse
import contextlib
import datetime
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import HARNESS, attempt_of

PERIOD = 20.0
STEPS = 400


def lightning(root, every_seconds):
    """The same network on the same decoded images, which is all that a restart has to load."""
    import torch
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from harness.models.resnet import resnet20

    from workloads import images

    class Module(LightningModule):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0].permute(0, 3, 1, 2) / 64 - 2), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, fused=True)

    (module := Module()).model = resnet20(3, 10).to(memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*images(root)), 128, shuffle=True)
    saving = ModelCheckpoint("run", train_time_interval=datetime.timedelta(seconds=every_seconds))
    newest = max(Path("run").glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer = Trainer(accelerator="cpu", max_steps=STEPS, logger=False, enable_progress_bar=False, callbacks=[saving])
    trainer.fit(module, loader, ckpt_path=newest)


def measure(argv, supervised, period):
    """Return the seconds that the whole run takes if it is killed after each `period` seconds, and the kills."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chdir(folder)

        def start():
            process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        began = time.monotonic()
        process = start()
        for kills in itertools.count():
            try:
                assert process.wait(period) == 0
                return time.monotonic() - began, kills
            except subprocess.TimeoutExpired:
                os.kill(attempt_of(process) if supervised else process.pid, signal.SIGKILL)
                process = process if supervised else start()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, required=True)
    parser.add_argument("--only", choices=["harness", "Lightning"], help="leave the other out")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--lightning-seconds", type=float, default=1, help="between its checkpoints")
    parser.add_argument("--be-lightning", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_lightning:
        return lightning(options.cifar10, options.lightning_seconds)
    own = [*HARNESS, "train", "experiment=resnet20_cifar10", "device=cpu", f"data.root={options.cifar10}"]
    own += ["run.dir=run", f"trainer.max_steps={STEPS}", "eval.test=false"]
    with tempfile.TemporaryDirectory() as folder:  # this fills the cache of decoded images
        subprocess.run([*own, "trainer.stop_at=0"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    peer = [sys.executable, os.path.abspath(__file__), "--be-lightning", f"--cifar10={options.cifar10}"]
    peer.append(f"--lightning-seconds={options.lightning_seconds}")
    for _ in range(options.repeats):
        for name, argv in {"harness": own, "Lightning": peer}.items():
            if options.only not in (None, name):
                continue
            alone, _ = measure(argv, argv is own, None)
            killed, kills = measure(argv, argv is own, PERIOD)
            print(f"{name}: {alone:.1f} s alone, {killed:.1f} s with {kills} kills: {alone / killed:.1%}", flush=True)


if __name__ == "__main__":
    main()
