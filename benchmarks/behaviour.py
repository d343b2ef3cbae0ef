"""What each trainer does when it is killed, stopped, given a damaged checkpoint, or given another rate.

Each trains a small model with dropout on augmented data, for three epochs of ten steps, and resumes as its
own documentation shows. Needs the `bench` extra, and Linux.
"""

import functools
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import accelerate
import ignite.engine
import ignite.handlers
import lightning
import torch
import torch._inductor.config  # once here, instead of in every child
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

from harness import Run, attach

import streams

EPOCHS, BATCH, EVERY = 3, 8, 5


class Noisy(Dataset):
    def __init__(self, augmented=True):
        self.augmented = augmented

    def __len__(self):
        return 10 * BATCH

    def __getitem__(self, index):
        inputs = torch.arange(256).mul(index).sin()
        return inputs + torch.randn(256) / 10 if self.augmented else inputs, index % 4


def update(model, optimizer, batch, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(loss := F.cross_entropy(model(batch[0]), batch[1]))
    optimizer.step()
    return loss


def newest(pattern):
    return max(Path().glob(pattern), key=os.path.getmtime, default=None)


def with_harness(model, optimizer, workers):
    with Run("run", recipe={"lr": optimizer.defaults["lr"]}, every_steps=EVERY) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers)):
                run.log(loss=update(model, optimizer, batch))


def with_torch_save(model, optimizer, workers, generator=False):
    """The tutorial's way, which saves at the end of each epoch."""
    first = 0
    if path := newest("*.pt"):
        saved = torch.load(path)
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        first = saved["epoch"] + 1
        if generator:
            torch.set_rng_state(saved["generator"])
    for epoch in range(first, EPOCHS):
        for batch in DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers):
            update(model, optimizer, batch)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "generator": torch.get_rng_state()}
        torch.save({**state, "epoch": epoch}, f"{epoch}.pt")


def with_lightning(model, optimizer, workers, attached=False):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    lightning.seed_everything(0, workers=True)
    (module := Module()).model = model
    loader = DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers)
    settings = {"accelerator": "cpu", "max_epochs": EPOCHS, "deterministic": True, "logger": False}
    if attached:
        trainer = lightning.Trainer(enable_checkpointing=False, **settings)
        attach(trainer, "run", recipe={"lr": optimizer.defaults["lr"]}, every_steps=EVERY)
        trainer.fit(module, loader)
    else:
        callbacks = [ModelCheckpoint(".", every_n_train_steps=EVERY, save_top_k=-1), OnExceptionCheckpoint(".")]
        lightning.Trainer(callbacks=callbacks, **settings).fit(module, loader, ckpt_path=newest("*.ckpt"))


def with_transformers(model, optimizer, workers, attached=False, augmented=True):
    """Without `attach`, it has enable_jit_checkpoint, which is its own way to save on SIGTERM."""

    class Classifier(nn.Module):
        _keys_to_ignore_on_save = None

        def forward(self, inputs, labels):
            return {"loss": F.cross_entropy(self.model(inputs), labels)}

    def collate(samples):
        return dict(zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True))

    classifier = Classifier()
    classifier.model = model
    own_saves = {"save_steps": EVERY, "enable_jit_checkpoint": True}
    args = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=optimizer.defaults["lr"],
        lr_scheduler_type="constant",
        dataloader_num_workers=workers,
        **({"save_strategy": "no"} if attached else own_saves),
    )
    trainer = Trainer(classifier, args, collate, Noisy(augmented), optimizers=(optimizer, None))
    if attached:
        attach(trainer, "run", every_steps=EVERY)
        trainer.train()
    else:
        trainer.train(resume_from_checkpoint=bool(newest("output/checkpoint-*")))


def with_accelerate(model, optimizer, workers):
    seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=seedable)
    loader = DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = 0
    if path := newest("step_*"):
        accelerator.load_state(str(path))
        step = int(path.name[5:])
    for epoch in range(step // len(loader), EPOCHS):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, step % len(loader)) if step % len(loader) else loader:
            update(model, optimizer, batch, accelerator.backward)
            if (step := step + 1) % EVERY == 0:
                accelerator.save_state(f"step_{step}")


def with_ignite(model, optimizer, workers):
    engine = ignite.engine.DeterministicEngine(lambda _, batch: update(model, optimizer, batch))
    objects = {"model": model, "optimizer": optimizer, "engine": engine}
    saver = ignite.handlers.Checkpoint(objects, ignite.handlers.DiskSaver(".", require_empty=False), n_saved=None)
    engine.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED(every=EVERY), saver)
    if path := newest("*.pt"):
        ignite.handlers.Checkpoint.load_objects(objects, torch.load(path, weights_only=False))
    engine.run(DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers), max_epochs=EPOCHS)


PEERS = {
    "harness": with_harness,
    "Lightning": with_lightning,
    "Lightning with attach": functools.partial(with_lightning, attached=True),
    "transformers": with_transformers,
    "transformers, with no augmentation": functools.partial(with_transformers, augmented=False),
    "transformers with attach": functools.partial(with_transformers, attached=True),
    "Accelerate": with_accelerate,
    "Ignite": with_ignite,
    "torch.save": with_torch_save,
    "torch.save with the generator's state": lambda *parts: with_torch_save(*parts, generator=True),
}


def attempt(peer, folder, workers=0, rate=0.05, signal_at=(0, 0)):
    """Train in a child. Gives its final weights and the rate of each of its updates, or None if it failed."""

    def child():
        os.setsid(), os.chdir(folder)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        torch.set_num_threads(1), torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 4))
        rates = []

        def hook(optimizer, *_):
            rates.append(optimizer.param_groups[0]["lr"])
            if len(rates) == signal_at[0]:
                time.sleep(0.2)  # so that a save in the background is over
                (os.killpg if signal_at[1] == signal.SIGKILL else os.kill)(os.getpid(), signal_at[1])
                time.sleep(3.2)  # transformers acts on a SIGTERM only after three seconds

        register_optimizer_step_pre_hook(hook)
        PEERS[peer](model, torch.optim.SGD(model.parameters(), rate, momentum=0.9), workers)
        Path("result").write_text(json.dumps([[one.tolist() for one in model.parameters()], rates]))

    folder.mkdir(exist_ok=True)
    (folder / "result").unlink(missing_ok=True)  # transformers returns from a SIGTERM as if it had finished
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    return json.loads(result.read_text()) if (result := folder / "result").exists() else None


def cases(peer, root):
    folders = (root / str(number) for number in itertools.count())
    straight = {workers: attempt(peer, next(folders), workers)[0] for workers in (0, 2)}

    def interrupted(step, number=signal.SIGKILL, workers=0):
        attempt(peer, folder := next(folders), workers, signal_at=(step, number))
        return folder

    def verdict(result, workers=0):
        return "fails" if result is None else "exact" if result[0] == straight[workers] else "differs"

    def damaged(damage):
        folder = interrupted(23)
        sound = attempt(peer, shutil.copytree(folder, next(folders)))
        large = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 200_000]
        path = max(large, key=os.path.getmtime)
        path.write_bytes(damage(bytearray(path.read_bytes())))
        result = attempt(peer, folder)
        return "fails" if result is None else "recovers" if result[0] == sound[0] else "unnoticed"

    def flipped(content):
        content[len(content) // 16 * 4 + 2] ^= 0x40
        return content

    yield "SIGKILL mid-epoch", verdict(attempt(peer, interrupted(18)))
    yield "With 2 workers", verdict(attempt(peer, interrupted(18, workers=2), 2), 2)
    yield "Resumed at an epoch's end", verdict(attempt(peer, interrupted(23)))
    result = attempt(peer, interrupted(18, signal.SIGTERM))
    yield "SIGTERM", f"{verdict(result)}, {len(result[1]) - 12} steps lost" if result else "fails"
    yield "Truncated", damaged(lambda content: content[: len(content) // 2])
    yield "Flipped byte", damaged(flipped)
    result = attempt(peer, interrupted(18), rate=0.01)
    yield "Changed rate", "refused" if result is None else "applied" if result[1][0] == 0.01 else "ignored"


def main():
    """Print the table for the peers that are named as arguments, or else for all, followed by that for streams."""
    for index, peer in enumerate(sys.argv[1:] or PEERS):
        with tempfile.TemporaryDirectory() as temporary:
            found = dict(cases(peer, Path(temporary)))
        if not index:
            print("| | " + " | ".join(found) + " |\n|" + " --- |" * (len(found) + 1))
        print(f"| {peer} | " + " | ".join(found.values()) + " |", flush=True)
    if not sys.argv[1:]:
        streams.table()


if __name__ == "__main__":
    main()
