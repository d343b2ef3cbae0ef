"""Time and profile a step of ResNet-50 at 224 px on the CPU, in the harness and in its peers. Linux only.

Each contender is a process of its own. They take turns step by step, and those that wait are frozen, so that the
machine's drift hits all of them alike.
"""

import argparse
import functools
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from operator import truediv
from pathlib import Path

from timing import interleaved, quietly, show, take_turn

HERE = Path(__file__).absolute().parent
BATCH_SIZE = 16
WARM_UP_STEPS = 3
PROFILED_STEPS = 3
# These are glibc's switches for what the harness does by itself: keeping freed memory.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# An operator belongs to the first group that has a part of its name.
OPERATOR_GROUPS = {
    "convolutions, backward": ("convolution_backward",),
    "convolutions, forward": ("convolution",),
    "BatchNorm": ("batch_norm",),
    "ReLU and sums": ("clamp_min", "threshold_backward", "aten::add"),
    "casts and copies": ("copy",),
    "compiled kernels": ("Compiled",),
    "the rest": ("",),
}


class Turns:
    """This optimizer hook freezes its process after each step. It profiles the steps that follow the timed ones."""

    def __init__(self, timed_steps):
        self.last_timed_step = WARM_UP_STEPS + timed_steps
        self.step = 0
        self.profiler = None
        self.peak_memory = 0

    def __call__(self, *_):
        import torch

        self.step += 1
        if self.step == self.last_timed_step:
            self.peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            self.profiler = torch.profiler.profile()
        if self.step == self.last_timed_step + PROFILED_STEPS:
            self.write_result()
        os.kill(os.getpid(), signal.SIGSTOP)
        if self.step == self.last_timed_step:
            self.profiler.start()

    def write_result(self):
        """Write the peak memory, and the milliseconds of each operator in a mean step."""
        self.profiler.stop()
        milliseconds = {}
        for operator in self.profiler.key_averages():
            if not operator.key.startswith("Optimizer.step"):  # its own time is that for which the process was frozen
                milliseconds[operator.key] = operator.self_cpu_time_total / 1000 / PROFILED_STEPS
        Path("result.json").write_text(json.dumps({"peak": self.peak_memory, "operators": milliseconds}))


def contend(options):
    """Train as one contender, until the process that gives the turns ends this one."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import workloads

    turns = Turns(options.steps)
    register_optimizer_step_post_hook(turns)
    steps = turns.last_timed_step + PROFILED_STEPS + 1
    if options.contender == "plain":
        workloads.plain(*workloads.parts("resnet", options.cifar10, fused=False), "cpu", steps)
    elif options.contender in ("tuned", "ipex"):
        ipex_hook = turns if options.contender == "ipex" else None
        workloads.tuned(options.cifar10, "cpu", steps, options.precision, ipex_hook)
    else:
        from harness.cli import main as command

        overrides = [*workloads.OVERRIDES["resnet"], f"data.root={options.cifar10}", "device=cpu"]
        overrides += [f"precision={options.precision}", f"trainer.compile={options.contender == 'compiled'}"]
        # The process that is frozen must be the one that trains. Its clock runs on, which would bring on saves.
        overrides += ["recovery.enabled=false", "checkpoint.every_seconds=null", "checkpoint.every_steps=1000"]
        command(["train", *overrides])


def contenders(options):
    """Return each contender's name with its Python, its word for `--contender` and its environment variables."""
    chosen = {
        "harness": (sys.executable, "harness", {}),
        "harness, compiled": (sys.executable, "compiled", {}),
        "tuned script": (sys.executable, "tuned", KEEP_FREED_MEMORY),
    }
    if options.precision == "fp32":
        chosen["plain script"] = (sys.executable, "plain", {})
    if options.ipex_python:
        chosen["tuned, IPEX's torch"] = (options.ipex_python, "tuned", KEEP_FREED_MEMORY)
        chosen["ipex.optimize"] = (options.ipex_python, "ipex", KEEP_FREED_MEMORY)
    return chosen


def start(options, python, contender, variables, folder):
    """Start a contender in a new folder, and return its process when that has frozen after its first step."""
    folder.mkdir()
    command = [python, HERE / "resnet.py", f"--contender={contender}"]
    command += [f"--{name}={getattr(options, name)}" for name in ("cifar10", "precision", "steps")]
    environment = {**os.environ, **variables, "PYTHONPATH": str(HERE.parent)}
    with open(folder / "output.log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    if os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code != os.CLD_STOPPED:
        sys.exit(f"The contender {contender} ended before its first step:\n{(folder / 'output.log').read_text()}")
    return process


def show_profiles(results):
    """Print the milliseconds that each contender's step spends in each group of operators."""
    print("\nMilliseconds a step, by torch.profiler")
    print(" " * 26 + "".join(f"{name:>21}" for name in results))
    totals = {name: Counter() for name in results}
    for name, result in results.items():
        for operator, milliseconds in result["operators"].items():
            group = next(group for group, parts in OPERATOR_GROUPS.items() if any(part in operator for part in parts))
            totals[name][group] += milliseconds
    for group in OPERATOR_GROUPS:
        print(f"  {group:24}" + "".join(f"{total[group]:21.0f}" for total in totals.values()))


def race(options, temporary):
    processes = {}
    try:
        for name, contender in contenders(options).items():
            processes[name] = start(options, *contender, temporary / name)
        turns = {name: functools.partial(take_turn, process) for name, process in processes.items()}
        interleaved(turns, WARM_UP_STEPS - 1)
        seconds = interleaved(turns, options.steps)
        interleaved(turns, PROFILED_STEPS)
    except ChildProcessError:
        for name in processes:
            print(f"{name}:\n{(temporary / name / 'output.log').read_text()[-2000:]}")
        raise
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    results = {name: json.loads((temporary / name / "result.json").read_text()) for name in processes}

    title = f"ResNet-50 at 224 px, batches of {BATCH_SIZE}, {options.precision}"
    show(f"{title}: seconds a step", seconds, "tuned script")
    shares = {name: list(map(truediv, times, seconds["tuned script"])) for name, times in seconds.items()}
    show("As a share of the tuned script's step in the same round", shares, "tuned script")
    needed, rate = map(float, quietly(sys.executable, HERE / "flops.py", "cpu", options.precision).split())
    used = needed * BATCH_SIZE / statistics.median(seconds["harness"])
    print(
        f"  harness: {used / 1e9:.0f} GFLOP/s, which is {used / rate:.0%} of a large matrix product's {rate / 1e9:.0f}"
    )
    show("Peak memory, MiB", {name: [result["peak"] / 2**20] for name, result in results.items()}, "tuned script")
    show_profiles(results)
    if options.operators:
        options.operators.write_text(json.dumps(results, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, required=True, help="a folder with train/CLASS/ images")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each contender")
    parser.add_argument("--ipex-python", type=os.path.abspath, help="the python of an environment with IPEX")
    parser.add_argument("--operators", type=Path, help="write each operator's milliseconds to this JSON file")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        contend(options)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            race(options, Path(temporary))


if __name__ == "__main__":
    main()
