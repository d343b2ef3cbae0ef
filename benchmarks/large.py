"""What each rank does when a transformer with 2 GiB of state is built, saved and restored: large.py [--ranks 1 2 4]

It needs Linux, 10 GiB of memory and 16 GiB of disk. The trainer runs with FSDP over gloo, and each rank counts its
own work. A rank's share of a figure is what one rank alone has, divided by the number of ranks.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
import xxhash
from torch import nn

from harness.config.compose import Composer
from harness.config.settings import settings_of
from harness.record.folder import RunFolder
from harness.run.core import RunCore
from harness.runtime import files, torch_private
from harness.runtime import ranks as ranks_module
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.training import preflight
from harness.training.trainer import Trainer

from timing import HARNESS, quietly, show

MIB = 1 << 20
VOCABULARY, WINDOW = 1024, 8
COLUMNS = ("peak memory", "read", "from disk", "hashed", "written")


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        layers = (nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(depth))
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens))[:, -1])


def text():
    tokens = torch.randint(VOCABULARY, (400, WINDOW), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(tokens, tokens[:, 0])


# In each rank


def proc(name, key):
    line = next(line for line in Path("/proc/self", name).read_text().splitlines() if line.startswith(key))
    return int(line.split()[1])


@contextlib.contextmanager
def counted(results, phase, idle_kib):
    """Note in `results` what this process does in the block, in MiB. Its peak memory is that since it started."""
    hashed = 0
    real, real_hexdigest = xxhash.xxh3_128, xxhash.xxh3_128_hexdigest

    class Counting:
        def __init__(self, content=b"", seed=0):
            self._hasher = real(seed=seed)
            self.hexdigest, self.intdigest = self._hasher.hexdigest, self._hasher.intdigest
            self.update(content)

        def update(self, content):
            nonlocal hashed
            hashed += memoryview(content).nbytes
            self._hasher.update(content)

    keys = {"read": "rchar", "from disk": "read_bytes", "written": "write_bytes"}
    xxhash.xxh3_128, xxhash.xxh3_128_hexdigest = Counting, lambda content: Counting(content).hexdigest()
    dist.barrier()
    before, began = {column: proc("io", key) for column, key in keys.items()}, time.perf_counter()
    yield
    amounts = {column: proc("io", key) - before[column] for column, key in keys.items()}
    amounts |= {"hashed": hashed, "peak memory": 1024 * (proc("status", "VmHWM") - idle_kib)}
    results[phase] = {"seconds": time.perf_counter() - began, **{key: value / MIB for key, value in amounts.items()}}
    xxhash.xxh3_128, xxhash.xxh3_128_hexdigest = real, real_hexdigest


def seconds_for_all(work):
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def time_saves(run, results):
    """Time the harness's save of this step until it is committed, and dcp.save of the same tensors in two formats."""
    tensors = run.state.capture().tensors

    def as_safetensors():
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter("dcp", save_distributed=True))
        for path in Path("dcp").glob(f"shard-{dist.get_rank() + 1:05}-*"):
            files.sync(path)

    contenders = {
        "harness": lambda: (run.save(), run.flush()),
        "dcp.save": lambda: dcp.save(tensors, storage_writer=dcp.FileSystemWriter("dcp", sync_files=True)),
        "dcp.save as safetensors": as_safetensors,
    }
    for name, save in contenders.items():
        results.setdefault("times", {}).setdefault(name, []).append(seconds_for_all(save))
        if dist.get_rank() == 0:
            shutil.rmtree("dcp", ignore_errors=True)
            os.sync()


def as_rank(phase, overrides):
    """Start the trainer as one rank, go through a phase, and write this rank's figures into a file."""
    config = Composer().config(overrides)
    ranks = ranks_module.join("cpu", 600)
    folder = RunFolder(Path(config.run.dir))
    if ranks.leads and not folder.is_run():
        folder.path.mkdir()
        folder.log.touch()
        folder.create(settings_of(config))
    torch_private.import_lazy_parts()
    devices.keep_freed_memory(is_sharded=True)
    options = preflight.options(config, "fp32", devices.CPU, folder, Heartbeat(), ranks)
    results, idle_kib = {}, proc("status", "VmRSS")

    def after_step(_):
        if run.step == 1:
            with counted(results, "save", idle_kib):
                run.save(), run.flush()
        elif run.step < config.trainer.max_steps:  # the last step is saved already
            time_saves(run, results)

    with contextlib.ExitStack() as stack:
        with counted(results, phase, idle_kib):
            run = stack.enter_context(RunCore(options))
            trainer = Trainer(config, run, devices.CPU)
            run.prepare()
        assert not run.faults, run.faults
        if phase == "build":
            trainer.fit(after_step)
    Path(f"{phase}-{ranks.rank}.json").write_text(json.dumps({**results, "idle": idle_kib / 1024}))
    dist.destroy_process_group()


# In the command


def launch(count, phase, overrides):
    """Run a phase on so many ranks, with nothing of the files in the page cache, and return each rank's figures."""
    os.sync()
    for path in Path().rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    environment = {**os.environ, **meeting, "WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
    argv = [sys.executable, __file__, "--as-rank", phase, *overrides]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda rank: quietly(*argv, env={**environment, "RANK": str(rank)}), range(count)))
    return [json.loads(Path(f"{phase}-{rank}.json").read_text()) for rank in range(count)]


def peak_mib(*words):
    """Run a command of the harness, and return the most memory that it held."""
    program = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
    program += (
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"  # from a small process, since a child inherits the peak
    )
    return int(subprocess.check_output([sys.executable, "-c", program, *HARNESS, *words])) / 1024


def measure(count, overrides):
    """Return the figures of each rank in every phase, in the working directory."""
    figures = launch(count, "build", [*overrides, "run.dir=run"])
    restored = launch(count, "restore", [*overrides, "run.dir=run"])
    exporting = peak_mib("export", "run", "-o", "weights.safetensors")
    loaded = launch(count, "load", [*overrides, "run.dir=tuned", "init_from=weights.safetensors"])
    size = sum(path.stat().st_size for path in max(Path("run/checkpoints").glob("step-*")).iterdir()) / MIB
    print(f"\n{count} ranks: a checkpoint has {size:.0f} MiB, and an idle rank holds {figures[0]['idle']:.0f} MiB.")
    print(f"Peak memory of export: {exporting:.0f} MiB. Of check: {peak_mib('check', 'run'):.0f} MiB.")
    return [first | second | third for first, second, third in zip(figures, restored, loaded, strict=True)]


def report(figures, alone):
    """Print each rank's figures, and the largest as a multiple of the share if one rank alone has been measured."""
    print(f"  {'MiB':16}{''.join(f'{column:>13}' for column in (*COLUMNS, 'seconds'))}")
    for phase in ("build", "load", "save", "restore"):
        for rank, own in enumerate(figures):
            amounts = "".join(f"{own[phase][column]:13.1f}" for column in (*COLUMNS, "seconds"))
            print(f"  {phase:8}rank {rank:<3}{amounts}")
        if alone and len(figures) > 1:
            shares = {column: alone[phase][column] / len(figures) for column in COLUMNS}
            most = {column: max(own[phase][column] for own in figures) for column in COLUMNS}
            cells = (f"{most[key] / share:12.2f}x" if share > 16 else f"{'':13}" for key, share in shares.items())
            print(f"  {'  of its share':16}{''.join(cells)}")
    times = figures[0]["times"]
    show(
        "Seconds for a whole save",
        times,
        min(times.keys() - {"harness"}, key=lambda key: statistics.median(times[key])),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=14)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", type=Path, help="keep one rank's figures in this file, for a later command's shares")
    arguments = parser.parse_args()
    overrides = [
        *("model=custom", "model._target_=large.Transformer", f"+model.width={arguments.width}"),
        *(f"+model.depth={arguments.depth}", "data=custom", "data.train._target_=large.text", "data.batch_size=4"),
        *("task=classify", "optimizer=adamw", "optimizer.lr=1e-5", "strategy=fsdp", "device=cpu"),
        *("trainer.meta_init=true", f"trainer.max_steps={arguments.repeats + 2}", "trainer.threads=1"),
        *("checkpoint.every_seconds=null", "checkpoint.keep_last=99", "log.tensorboard=false", "log.progress=false"),
    ]
    home, kept = Path.cwd(), arguments.alone
    alone = json.loads(kept.read_text()) if kept and kept.exists() else None
    for count in arguments.ranks:
        with tempfile.TemporaryDirectory(dir=home) as folder:
            os.chdir(folder)
            figures = measure(count, overrides)
            os.chdir(home)
        alone = figures[0] if count == 1 else alone
        if kept and alone:
            kept.write_text(json.dumps(alone))
        report(figures, alone)


if __name__ == "__main__":
    as_rank(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["--as-rank"] else main()
