"""How often the `close` rule calls a healthy seam broken, and a faulty one close.

Each seam comes with a change of numerics. Each fault is planted after the restored state was verified,
so that only the repeated steps can show it.
"""

import argparse
import functools
import itertools
import logging
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from harness.checkpoint import store
from harness.config.compose import Composer
from harness.data.order import Batching
from harness.launch import process, single
from harness.metrics import rows
from harness.record.folder import RunFolder
from harness.run import run as run_module
from harness.runtime import console
from harness.runtime.seeding import Seeder
from harness.training.trainer import Trainer

NOISY = ("model.dropout=0.2", "model.batch_norm=true")
GENERATED = {
    "MLP, Adam": ("model.hidden=[128,128]", "optimizer.lr=0.003", "scheduler=cosine"),
    "MLP, SGD, dropout, BatchNorm": (
        *("model.hidden=[128,128]", *NOISY, "optimizer=sgd", "optimizer.lr=0.3", "optimizer.momentum=0.9"),
        "scheduler=cosine",
    ),
}
ON_CIFAR10 = {
    "CIFAR MLP, dropout, BatchNorm": ("experiment=mlp_cifar10", "model.hidden=[128]", *NOISY),
    "ResNet-20": ("experiment=resnet20_cifar10", "data.batch_size=32", "data.size=16", "optimizer.lr=0.05"),
}
CHANGES = {
    "threads": "trainer.threads=2",
    "bf16": "precision=bf16",
    "micro-batches": "trainer.micro_batches=2",
    "other random numbers": "trainer.deterministic=false",  # as on another device, or with more ranks
}
FAULTS = ("weights reset", "momentum dropped", "rate reset", "data order shifted", "hidden state")
REPEATED = {50: 20, 100: 3, 150: 20, 200: 8, 250: 20}  # for each seam's step


def plant(trainer, fault):
    model, optimizer = trainer.task_module.model, trainer.run.state.objects["optimizer"]
    if fault == "weights reset":
        [module.reset_parameters() for module in model.modules() if hasattr(module, "reset_parameters")]
    elif fault == "momentum dropped":
        [value.zero_() for state in optimizer.state.values() for value in state.values()]
    elif fault == "rate reset":
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["initial_lr"]
    elif fault == "data order shifted":
        order = Batching.order
        Batching.order = lambda batching, *rest: np.roll(order(batching, *rest), batching.size)
    elif fault == "hidden state":  # a gain that warms up over 50 steps, by a counter that is not saved
        began = trainer.run.step
        model.register_forward_hook(lambda _, __, out: out * min(1, 0.5 + (trainer.run.step - began) / 100))


def train(folder, config, change=None, fault=None):
    def work():
        fit = Trainer.fit

        def planted(trainer, after_step):
            if change == "other random numbers":
                run_module.Seeder = lambda seed, *labels, **options: Seeder(seed + 1, *labels, **options)
            trainer.run.begin(trainer.plan.total)  # verifies the restored state, before it is spoilt
            plant(trainer, fault)
            fit(trainer, after_step)

        Trainer.fit = planted
        with console.showing(logging.ERROR):
            single.train(config, folder)

    process.call(work)


def verdicts(recipe, root):
    common = ("trainer.max_steps=400", "checkpoint.every_steps=50", "checkpoint.keep_last=99", "trainer.threads=1")
    common += ("eval.every_steps=999", "checkpoint.keep_best=0", "log.tensorboard=false", "recovery.enabled=false")
    config = functools.cache(lambda *more: Composer().config([*recipe, *common, *more]))
    for name, fault in {"sound": None, "hidden state": "hidden state"}.items():
        train(RunFolder(root / name), config("trainer.stop_at=270"), fault=fault)
    turns = itertools.cycle(CHANGES)
    for step, repeated in REPEATED.items():
        for change, fault in [*((change, None) for change in CHANGES), *((next(turns), fault) for fault in FAULTS)]:
            copy = RunFolder(shutil.copytree(root / (fault if fault == "hidden state" else "sound"), root / "copy"))
            for later in (one for one in store.steps(copy.checkpoints) if one > step):
                store.remove(copy.checkpoints, later)
            rows.roll_back(copy.metrics, step + repeated, root / "unused", 0)
            train(copy, config(CHANGES[change], f"trainer.stop_at={step + repeated}"), change, fault)
            yield step, change, fault, copy.history()[-1].seam
            shutil.rmtree(copy.path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", help="a folder with CIFAR-10, for two more recipes")
    parser.add_argument("--seed", type=int, default=1, help="the rule was tuned on seed 0")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    real = {name: (*recipe, f"data.root={arguments.cifar10}") for name, recipe in ON_CIFAR10.items()}
    process.preload()
    broken = defaultdict(list)
    for name, recipe in {**GENERATED, **(real if arguments.cifar10 else {})}.items():
        with tempfile.TemporaryDirectory() as temporary:
            for step, change, fault, seam in verdicts((*recipe, f"seed={arguments.seed}"), Path(temporary)):
                broken[fault or f"healthy, {change}"].append(seam.verdict == "broken")
                if arguments.verbose:
                    print(name, step, change, fault, seam, sep=" | ", flush=True)
    for case, calls in broken.items():
        print(f"{case:32}{sum(calls):3} of {len(calls)} called broken")


if __name__ == "__main__":
    main()
