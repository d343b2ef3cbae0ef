"""Commands are forked from a server that has already imported torch, which saves seconds each time.

This module imports nothing of the harness, so that a server can hold a released source as well as this tree.
"""

import importlib
import multiprocessing
import os
import resource
import runpy
import signal
import subprocess
import sys
import time
from multiprocessing import forkserver
from unittest import mock

import numpy as np
import torch


class Server:
    """A process that imports the module `warm_up` once, at its first command, and then forks each command."""

    def __init__(self, warm_up, path=None):
        """`path` lists the folders that the server searches for modules. The default is PYTHONPATH."""
        self.path = [str(folder) for folder in path] if path else os.environ["PYTHONPATH"].split(os.pathsep)
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload([warm_up])
        self._running = False

    def start(self, target, *arguments):
        """Call `target(*arguments)` in a forked process, and return that process."""
        if not self._running:
            with (
                mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(self.path)),
                mock.patch.object(sys, "path", [*self.path, *sys.path]),  # newer Pythons hand this to the server
            ):
                self._server.ensure_running()
            self._running = True
        process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
        # multiprocessing knows of one server alone, which it reaches through this function.
        with mock.patch.object(forkserver, "connect_to_new_process", self._server.connect_to_new_process):
            process.start()
        return process


def with_gpus(environment):
    """Return the environment with the GPUs that conftest.py hid."""
    shown = {name.removeprefix("SHOWN_"): value for name, value in environment.items() if name.startswith("SHOWN_")}
    return {name: value for name, value in {**environment, **shown}.items() if name not in shown or value != "unset"}


def become(words, folder, environment, plant, outputs, path, torchrun):
    """Turn this forked process into the command. With options in `torchrun`, it is the agent of the command's ranks."""
    os.chdir(folder)
    sys.path[:0] = path
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)
    _detach(environment)
    program = words if words[0].endswith(".py") else ["-m", "harness", *words]
    if environment.get("WITH_GPUS"):  # a driver reads its variables once, so this takes a new interpreter
        agent = ["-m", "torch.distributed.run", *torchrun] if torchrun else []
        os.execve(sys.executable, [sys.executable, *agent, *program], with_gpus(environment))
    if torchrun:
        _run_agent([*torchrun, *program], words, plant)
    else:
        _run_program(words, plant)


def _detach(environment):
    """Give this process a session of its own, the environment, and a new interpreter's signal handlers."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # pytest may run under nohup, and a rank would inherit the handlers of its agent.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)


def _run_program(words, plant):
    for name, *arguments in plant:
        module, function = name.split(".")
        getattr(importlib.import_module(module), function)(*arguments)
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        # Python would keep a bytecode file that the limit has cut short, and every later import of it would fail.
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if words[0].endswith(".py"):
        sys.argv = list(words)
        runpy.run_path(words[0], run_name="__main__")
    else:
        sys.argv = ["harness", *words]
        runpy.run_module("harness", run_name="__main__")


def _run_agent(argv, words, plant):
    """Run the real torchrun, except that it forks each rank where it would start a new interpreter."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    # torchrun's public way to fork, --start-method, treats exit codes and signals differently. The patch fails if this
    # private method goes.
    with mock.patch.object(SubprocessHandler, "_popen", lambda _, __, environment: _Rank(words, plant, environment)):
        run.main(argv)


def _run_rank(words, plant, environment):
    _detach(environment)
    # As in new interpreters, the ranks draw different numbers until something seeds them.
    torch.default_generator.seed()
    np.random.seed()
    _run_program(words, plant)


class _Rank:
    """A forked rank, with the part of `subprocess.Popen` that torchrun's agent uses."""

    def __init__(self, words, plant, environment):
        self._process = multiprocessing.Process(target=_run_rank, args=(words, plant, environment))
        self._process.start()
        self.pid = self._process.pid
        while self.poll() is None and os.getpgid(self.pid) != self.pid:  # the agent signals the rank's group
            time.sleep(0.001)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.poll()


def configure_inductor(settings):
    """Plant Inductor's settings. It reads its environment variables as it is imported, which the server has done."""
    torch._functorch.config.enable_autograd_cache = settings.get("fx_graph_cache", True)  # it holds those graphs
    for name, value in settings.items():
        setattr(torch._inductor.config, name, value)
