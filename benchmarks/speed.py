"""The harness beside its peers, on the same work with the same threads. Needs the `bench` extra, and Linux."""

import argparse
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import HARNESS, attempt_of, interleaved, last_record, quietly, seconds, show, wait_until

HERE = Path(__file__).absolute().parent


def workload(options, work, peer, *launcher):
    root = options.cifar10 * (work in ("resnet20", "fast"))
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        text = quietly(
            *launcher or [sys.executable], HERE / "workloads.py", work, peer, options.device, root, cwd=folder
        )
    result = json.loads(text.partition("RESULT")[2].splitlines()[0])
    return {**result, "start": result["ended"] - began}


def race(options, work, peers):
    return interleaved(
        {name: functools.partial(workload, options, work, *peer) for name, peer in peers.items()}, options.repeats
    )


def each(results, pick):
    return {name: [pick(one) for one in values] for name, values in results.items()}


def overhead(options):
    peers = {"bare loop": ["plain"], "harness train": ["harness"], "harness.Run": ["own_loop"]}
    times = each(
        race(options, "linear", {**peers, "Lightning": ["lightning"], "Accelerate": ["accelerate"]}),
        lambda one: 1e6 * one["seconds"],
    )
    bare = times.pop("bare loop")
    added = {name: [value - base for value, base in zip(values, bare, strict=True)] for name, values in times.items()}
    show(
        f"Microseconds added to each step of a bare loop, which takes {sorted(bare)[len(bare) // 2]:.0f}",
        added,
        "Lightning",
    )


def loading(options):
    from loading import compare

    compare(options.repeats)


def mlp(options):
    peers = {"harness": ["harness"], "plain script": ["plain"], "plain script, fused Adam": ["plain+fused"]}
    peers.update({"Lightning": ["lightning"], "Lightning, fused Adam": ["lightning+fused"]})
    show("Default MLP, steps/s", each(race(options, "mlp", peers), lambda one: 1 / one["seconds"]), "plain script")


def fast(options):
    contenders = {"cifar10_fast": ("fast", "harness"), "as a plain script": ("fast", "plain")}
    contenders["resnet20_cifar10"] = "resnet20", "harness"
    sizes = {"fast": 500, "resnet20": 128}
    measures = {
        name: lambda one=one: sizes[one[0]] / workload(options, *one)["seconds"] for name, one in contenders.items()
    }
    show("CIFAR-10, images/s", interleaved(measures, options.repeats), "as a plain script")


def virtual(options):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    peers = {"DDP": ["harness+strategy=ddp", *torchrun]}
    peers |= {f"{count} virtual ranks": [f"harness+trainer.virtual_ranks={count}", *torchrun] for count in (2, 4)}
    show(
        "ResNet-20 on two ranks, images/s",
        each(race(options, "resnet20", peers), lambda one: 128 / one["seconds"]),
        "DDP",
    )


def many(options):
    quietly(*HARNESS, "train", "run.dir=one", "trainer.max_steps=1000", "model.hidden=[8]")
    for number in range(1000):  # 200 learning rates with five seeds each
        path = shutil.copytree(Path("one"), Path("many", str(number))) / "config.yaml"
        text = path.read_text().replace("seed: 0", f"seed: {number % 5}")
        path.write_text(text.replace("lr: 0.0003", f"lr: 0.0003{number // 5:03}"))
    commands = {
        name: lambda name=name: seconds(lambda: quietly(*HARNESS, name, "many")) for name in ("status", "report")
    }
    show("Seconds for 1,000 runs of 1,000 steps", interleaved(commands, options.repeats), "status")


def checkpoints(options):
    subprocess.run([sys.executable, HERE / "checkpoints.py", options.device, str(options.repeats)], check=True)


@contextlib.contextmanager
def training(options, run, *overrides):
    command = [*HARNESS, "train", f"device={options.device}", f"run.dir={run}", "resume=auto", *overrides]
    supervisor = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield supervisor
    finally:
        supervisor.kill(), supervisor.wait()


def to_first_step(options, run, *overrides, crash):
    """Seconds from the command's start, or from a kill of its attempt, until a new step is on record."""

    def new_step():
        before = last_record(Path(run, "metrics.jsonl")).get("attempt", 0)
        wait_until(lambda: last_record(Path(run, "metrics.jsonl")).get("attempt", 0) > before)

    with training(options, run, *overrides) as supervisor:
        cold = seconds(new_step)
        if not crash:
            return cold
        time.sleep(0.2)
        os.kill(attempt_of(supervisor), signal.SIGKILL)
        return seconds(new_step)


def restart(options, source, *overrides):
    shutil.rmtree("copy", ignore_errors=True)
    shutil.copytree(source, "copy")
    return to_first_step(options, "copy", *overrides, crash=True)


def starts(options):
    def cold():
        shutil.rmtree("cold", ignore_errors=True)
        return to_first_step(options, "cold", crash=False)

    quietly(*HARNESS, "train", "run.dir=warm", "trainer.stop_at=200")
    contenders = {"plain script, cold": lambda: workload(options, "start", "plain")["start"], "harness, cold": cold}
    contenders["harness, after a crash"] = lambda: restart(options, "warm")
    show("Seconds to the first step of the default MLP", interleaved(contenders, options.repeats), "plain script, cold")

    wide = ("experiment=mlp_noise", "model.hidden=[]", "data.outputs=1", "data.samples=640000")
    for name, step in {"early": 100, "late": 18000}.items():
        quietly(*HARNESS, "train", *wide, f"run.dir={name}", f"trainer.stop_at={step}")
    contenders = {name: functools.partial(restart, options, name, *wide) for name in ("early", "late")}
    show(
        "Seconds from a crash to the next step, in an epoch of 20,000",
        interleaved(contenders, options.repeats),
        "early",
    )


def scaling(options):
    small = ("experiment=mlp_noise", "model.hidden=[]", "data.outputs=1", "trainer.epochs=99999")
    for steps in (100_000, 1_000_000):  # a fork at a made-up step is quicker than training that far
        weights = "{'1.weight': torch.zeros(1, 10), '1.bias': torch.zeros(1)}"
        script = f"import torch; torch.save(dict(model={weights}, step={steps}), 'far.pt')"
        quietly(sys.executable, "-c", script)
        quietly(*HARNESS, "train", *small, "fork=far.pt", f"run.dir={steps}", f"trainer.stop_at={steps}")
        rows = (
            {"step": n, "epoch": n // 32, "attempt": 1, "train/loss": 1 + 1 / n, "train/lr": 0.01}
            for n in range(1, steps + 1)
        )
        Path(str(steps), "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for command in ("status", "check", "report"):
        contenders = {
            f"{n} steps": lambda n=n, c=command: seconds(lambda: quietly(*HARNESS, c, n)) for n in (100_000, 1_000_000)
        }
        show(f"Seconds for `{command}`", interleaved(contenders, 3), "100000 steps")
    contenders = {
        f"{n} steps": functools.partial(restart, options, str(n), *small, "fork=far.pt") for n in (100_000, 1_000_000)
    }
    show("Seconds from a crash to the next step", interleaved(contenders, 3), "100000 steps")
    contenders = {}
    for count in (100_000, 1_000_000):
        quietly(*HARNESS, "train", *small, f"data.samples={count}", f"run.dir=data-{count}", "trainer.stop_at=1")
        contenders[f"{count} samples"] = functools.partial(
            restart, options, f"data-{count}", *small, f"data.samples={count}"
        )
    show("Seconds from a crash to the next step", interleaved(contenders, 3), "100000 samples")


def main():
    parts = {part.__name__: part for part in (overhead, loading, mlp, checkpoints, starts, scaling, many)}
    parts |= (on_images := {part.__name__: part for part in (fast, virtual)})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)} (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cifar10", type=os.path.abspath, default=None, help="a folder with train/<class>/ images")
    options = parser.parse_args()
    options.cifar10 = options.cifar10 or ""
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in options.parts or parts:
            if name in on_images and not options.cifar10:
                print(f"\nThe part {name} is left out: it needs --cifar10.")
            else:
                parts[name](options)


if __name__ == "__main__":
    main()
