"""One trainer on one piece of work, in a process of its own: workloads.py WORK PEER DEVICE [DATA].

Every peer is timed by the same hook on its optimizer, and logs its loss at every step.
"""

import json
import os
import resource
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

STEPS = {"linear": (300, 4000), "mlp": (100, 1000), "resnet": (3, 9), "start": (0, 1)}  # warm-up, and in all
OVERRIDES = {
    "linear": ["experiment=mlp_noise", "model.hidden=[]", "data.outputs=10", "data.samples=32000"],
    "mlp": [],
    "start": [],
    "resnet": ["experiment=resnet50_cifar10_224", "data.batch_size=16"],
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
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            peak = host if device == "cpu" else torch.accelerator.max_memory_allocated()
            result = {"seconds": (time.time() - seen["began"]) / (last - first), "ended": time.time(), "peak": peak}
            print("RESULT", json.dumps(result), flush=True)

    register_optimizer_step_post_hook(hook)
    return hook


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


def plain(model, make_optimizer, batches, criterion, device, steps, ipex_hook=None):
    optimizer, losses = make_optimizer(model.to(device).parameters()), []
    if ipex_hook:
        import intel_extension_for_pytorch

        model, optimizer = intel_extension_for_pytorch.optimize(model, optimizer=optimizer)
    for inputs, targets in forever(batches, steps):
        loss = criterion(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if ipex_hook:  # IPEX's own step runs no hooks
            ipex_hook()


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
    hook = stopwatch(work, device)
    steps = STEPS[work][1]
    if peer == "harness":
        from harness.cli import main as command

        data = [f"data.root={root}"] if root else []
        return command(
            ["train", *OVERRIDES[work], *data, f"device={device}", "trainer.epochs=999", f"trainer.stop_at={steps}"]
        )
    if peer == "ipex":
        return plain(*parts(work, root, False), device, steps, hook)
    name, _, fused = peer.partition("+")
    return globals()[name](*parts(work, root, bool(fused)), device, steps)


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(status or 0)
