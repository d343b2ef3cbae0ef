"""One trainer on one piece of work, in a process of its own: workloads.py WORK PEER DEVICE [DATA].

Every peer is timed by the same hook on its optimizer, and logs its loss at every step.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

STEPS = {"linear": (300, 4000), "mlp": (100, 1000), "start": (0, 1)}  # warm-up, and in all
STEPS |= {"resnet20": (5, 35), "fast": (2, 14)}
OVERRIDES = {
    "linear": ["experiment=mlp_noise", "model.hidden=[]", "data.outputs=10", "data.samples=32000"],
    "mlp": [],
    "start": [],
    "resnet": ["experiment=resnet50_cifar10_224", "data.batch_size=16"],
    "resnet20": ["experiment=resnet20_cifar10"],
    "fast": ["experiment=cifar10_fast"],
}


def stopwatch(work, device):
    first, last = STEPS[work]
    seen = {"steps": 0, "began": time.time()}

    def hook(*_):
        seen["steps"] += 1
        if seen["steps"] in (first, last) and device != "cpu":
            torch.accelerator.synchronize()
        if seen["steps"] == first:
            seen["began"] = time.time()
        if seen["steps"] == last:
            result = {"seconds": (time.time() - seen["began"]) / (last - first), "ended": time.time()}
            os.write(1, f"RESULT {json.dumps(result)}\n".encode())  # in one piece, beside another rank's

    register_optimizer_step_post_hook(hook)


def parts(work, root, fused):
    """The model, a function for its optimizer, the batches and the loss, as a plain script has them."""
    if work == "resnet":
        from torchvision import datasets, models, transforms

        steps = [transforms.Resize(224), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
        loader = DataLoader(datasets.ImageFolder(f"{root}/train", transforms.Compose(steps)), 16, shuffle=True)
        return models.resnet50(), lambda p: torch.optim.SGD(p, 0.001, momentum=0.9), loader, F.cross_entropy
    if work == "linear":  # the batches are made beforehand, so that no peer pays for a DataLoader
        batches = [(torch.randn(32, 10), torch.randn(32, 10)) for _ in range(1000)]
        return nn.Linear(10, 10), lambda p: torch.optim.SGD(p, 0.01, fused=True), batches, F.mse_loss
    inputs = torch.randn(1000, 10)
    loader = DataLoader(
        TensorDataset(inputs, (inputs @ torch.randn(10, 32)).relu() @ torch.randn(32, 100) / 12), 32, True
    )
    hidden = [nn.Linear(10, 500), nn.ReLU(), nn.Linear(500, 1000), nn.ReLU(), nn.Linear(1000, 500), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(500, 100))
    return model, lambda p: torch.optim.Adam(p, 3e-4, fused=fused or None), loader, F.mse_loss


def forever(batches, steps):
    while True:
        for batch in batches:
            yield batch
            if not (steps := steps - 1):
                return


def plain(model, make_optimizer, batches, criterion, device, steps):
    optimizer, losses = make_optimizer(model.to(device).parameters()), []
    for inputs, targets in forever(batches, steps):
        loss = criterion(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())


def tuned(root, device, steps, precision, ipex_hook=None):
    """ResNet-50 with channels_last, fused SGD, and images that wait in memory and are resized as a batch."""
    from torchvision import models

    pixels, labels = (one.to(device) for one in images(root))
    model = models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, fused=None if ipex_hook else True)
    if ipex_hook:
        import intel_extension_for_pytorch as ipex

        model, optimizer = ipex.optimize(model, torch.bfloat16 if precision == "bf16" else None, optimizer)
    for chosen in torch.randperm(len(labels)).split(16)[:steps]:
        inputs = F.interpolate(pixels[chosen].permute(0, 3, 1, 2) / 127.5 - 1, 224, mode="bilinear")
        with torch.autocast(device, torch.bfloat16, precision == "bf16"):
            loss = F.cross_entropy(model(inputs), labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if ipex_hook:  # IPEX's own step runs no hooks
            ipex_hook()


def images(root):
    from harness.data.builtin import cifar10

    train = cifar10.load(Path(root), "").train
    return torch.from_numpy(train.pixels), torch.from_numpy(train.labels)


def plain_fast(root, device, steps):
    """cifar10_fast's network and optimizer in a bare loop, with one shift for each batch."""
    from harness.config.compose import Composer
    from harness.models.airbench import Airbench
    from harness.runtime.hardware import capabilities
    from harness.training import fine_tuning
    from harness.training.muon import Muon

    config, (pixels, labels) = Composer().config(OVERRIDES["fast"]), (one.to(device) for one in images(root))
    padded = F.pad(pixels.permute(0, 3, 1, 2) / 64 - 2, (2, 2, 2, 2), "reflect")
    (model := Airbench(3, 10, config.model["widths"], 1)).fit_whitening(padded[:1000])
    model.to(device, memory_format=torch.channels_last)
    options = {key: value for key, value in config.optimizer.items() if key not in ("_kind_", "groups")}
    optimizer = Muon(fine_tuning.groups(model, config.optimizer["groups"], options), **options)
    precision = capabilities.choose_precision(torch.device(device), "auto")
    for chosen in torch.randperm(len(labels)).split(config.data["batch_size"])[:steps]:
        top, left = torch.randint(5, (2,))
        inputs = padded[chosen, :, top : top + 32, left : left + 32].contiguous(memory_format=torch.channels_last)
        with capabilities.autocast(torch.device(device), precision):
            loss = F.cross_entropy(model(inputs), labels[chosen], label_smoothing=0.2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()


def lightning(model, make_optimizer, batches, criterion, device, steps):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.loggers import TensorBoardLogger

    class Module(LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := criterion(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    (module := Module()).model = model
    lean = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = Trainer(
        accelerator=device, devices=1, max_steps=steps, logger=TensorBoardLogger("."), log_every_n_steps=1, **lean
    )
    trainer.fit(module, forever(batches, steps) if isinstance(batches, list) else batches)  # a list means many loaders


def accelerate(model, make_optimizer, batches, criterion, device, steps):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu", log_with="tensorboard", project_dir=".")
    accelerator.init_trackers("run")
    model, optimizer = accelerator.prepare(model, make_optimizer(model.parameters()))
    for step, (inputs, targets) in enumerate(forever(batches, steps)):
        loss = criterion(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.log({"loss": loss.item()}, step=step)


def own_loop(model, make_optimizer, batches, criterion, device, steps):
    from harness import Run

    data = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    optimizer = make_optimizer(model.to(device).parameters())
    with Run("run") as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(steps // len(batches)):
            for inputs, targets in run.batches(data, 32):
                loss = criterion(model(inputs.to(device)), targets.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)


def main(work, peer, device, root=""):
    stopwatch(work, device)
    steps = STEPS[work][1]
    name, *more = peer.split("+")
    if name == "harness":
        from harness.cli import main as command

        words = [*OVERRIDES[work], *([f"data.root={root}"] if root else []), f"device={device}", *more]
        return command(["train", *words, "trainer.epochs=999", f"trainer.stop_at={steps}"])
    if work == "fast":
        return plain_fast(root, device, steps)
    return globals()[name](*parts(work, root, bool(more)), device, steps)


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(status or 0)
