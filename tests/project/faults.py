"""Faults that are planted in a command's process before it starts."""

import errno
import importlib
import itertools
import os
import resource
import stat
import sys
import threading
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

import mine


def _before_update(action):
    """Call `action(count, optimizer)` before each update, counted from the start of the attempt."""
    counter = itertools.count(1)

    def hook(optimizer, *_):
        action(next(counter), optimizer)

    register_optimizer_step_pre_hook(hook)


def segfault_every(steps):
    _before_update(lambda count, _: count == int(steps) and mine.FAULTS["segfault"]())


def tamper(what):
    """Spoil the state after it was restored and verified, where only the repeated steps can show it."""

    def spoil(count, optimizer):
        for group in optimizer.param_groups if count == 1 else ():
            if what == "rate":
                group["lr"] = group["initial_lr"]
            for parameter in group["params"]:
                if what == "weights":
                    parameter.data.normal_(0, 0.5)
                if what == "momentum":
                    optimizer.state[parameter]["momentum_buffer"].zero_()

    _before_update(spoil)


def shift_data_order():
    import numpy as np

    from harness.data.order import Batching

    order = Batching.order
    Batching.order = lambda *arguments: np.roll(order(*arguments), 1)


def skip_loading(kind):
    from harness.checkpoint.state import State

    restore = State.restore
    State.restore = lambda self, name, saved: self.kinds[name] == kind or restore(self, name, saved)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))


def _refuse(name):
    number = getattr(errno, name)
    raise OSError(number, os.strerror(number))


def plain_mount(rename_error="EMFILE"):
    """Refuse chmod, a folder's fsync and a folder's rename, as gcsfuse does."""
    fsync, rename = os.fsync, os.replace
    os.chmod = os.fchmod = lambda *_, **__: _refuse("EPERM")
    os.fsync = lambda fd: _refuse("EINVAL") if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd)
    os.rename = os.replace = lambda old, new: _refuse(rename_error) if os.path.isdir(old) else rename(old, new)


def full_disk_for(*steps):
    failing_disk_for("ENOSPC", *steps)


def failing_disk_for(error, *steps):
    from harness.checkpoint import state_file

    original = state_file.write

    def write(path, *content):
        is_faulty = os.environ.get("FAULTY_RANK") in (None, os.environ.get("RANK"))
        if is_faulty and Path(path).parent.name in [f".step-{int(step):08}.partial" for step in steps]:
            Path(path).write_bytes(b"half")
            _refuse(error)
        return original(path, *content)

    state_file.write = write


def interrupt_file_operation(number, how):
    """Die, or fail, at the Nth file operation that belongs to the save of step 10 and its pruning."""
    from harness.checkpoint import state_file

    counter, saving = itertools.count(1), []

    def wrap(owner, name):
        original = getattr(owner, name)

        def operation(*arguments, **options):
            text = " ".join(str(one) for one in arguments if isinstance(one, str | Path))
            if ".step-00000010.partial" in text:
                saving.append(True)
            if ".step-00000015.partial" in text:
                saving.clear()
            # The loop's own operations would shift the count, by how the two threads happen to interleave.
            if saving and threading.current_thread().name.startswith("checkpoint") and next(counter) == int(number):
                Path("interrupted").write_text(name)
                if name in ("write", "write_bytes"):
                    original(*arguments, **options)
                    os.truncate(text, 40)
                if how == "kill":
                    mine.FAULTS["kill"]()
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return original(*arguments, **options)

        setattr(owner, name, operation)

    for name in ("mkdir", "fsync", "replace", "unlink", "rmdir", "chmod"):
        wrap(os, name)
    wrap(Path, "write_bytes")
    wrap(state_file, "write")


def rearm_in_job(fault, number):
    """Let a fault that is marked as seen strike in a sweep's Nth job."""
    _before_update(
        lambda count, _: (
            count == 1 and len(list(Path().glob("runs/tiny/*"))) == number and Path(f"seen-{fault}").unlink()
        )
    )


def die_while_taking_over():
    from harness.metrics.log import MetricsLog

    MetricsLog.__init__ = lambda *_, **__: mine.FAULTS["kill"]()


def set_constant(name, value):
    module, _, constant = name.rpartition(".")
    setattr(importlib.import_module(module), constant, value)


def unseeded_steps():
    """Noise that no resumed run can repeat."""
    _before_update(lambda _, optimizer: optimizer.param_groups[0]["params"][0].data.add_(os.getpid() * 1e-9))


def kill_once_at(step):
    _before_update(lambda count, _: count == step and mine.first_time("kill") and mine.FAULTS["kill"]())


def wait_at(step):
    _before_update(lambda count, _: count == step and mine.FAULTS["wait"]())


def add_to_path(folder):
    sys.path.append(folder)


def count_calls(name):
    module, _, function = name.partition(".")
    original = getattr(owner := importlib.import_module(f"harness.data.builtin.{module}"), function)

    def counted(*arguments):
        with open("calls", "a") as file:
            file.write("x")
        return original(*arguments)

    setattr(owner, function, counted)


def spoil_rows_of_rank(rank):
    """Have one rank restore other values than those in the files."""
    from harness.checkpoint.sharded.reading import ShardFiles

    fill = ShardFiles.fill

    def spoiled(self, name, start, target):
        fill(self, name, start, target)
        if start and os.environ["RANK"] == rank:
            target.mul_(1.001)

    ShardFiles.fill = spoiled
