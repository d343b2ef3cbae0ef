"""A plant for commands that start a user's script, or torchrun: each is forked, where it would import torch anew.

A forked script imports the harness and the user's modules afresh, but has the libraries and the hash seed of the
command that started it. So a test about those, or about an interpreter's start or end, must not use this.
"""

import atexit
import faulthandler
import functools
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import torch

_INSTALLED = (sys.prefix, sys.base_prefix)


def install():
    original = subprocess.Popen.__init__
    finders = list(sys.meta_path)

    def start(process, args, *arguments, **options):
        if not isinstance(args, str) and args[0] == sys.executable:
            words = [str(word) for word in args[1:] if word != "-u"]
            if words[0] != "-c" and not words[0].startswith("-X") and "harness.remote.worker" not in words:
                environment = dict(options.get("env") or os.environ)
                sys.stdout.flush()
                # Popen forks, and sets up the streams, the folder and the session. This then runs in place of the exec.
                options["preexec_fn"] = functools.partial(_interpret, words, environment, finders, dict(options))
        original(process, args, *arguments, **options)

    subprocess.Popen.__init__ = start


def _interpret(words, environment, finders, options):
    """Do what `python WORDS` would, and never return."""
    status = 1
    try:
        if options.get("preexec_fn"):
            options["preexec_fn"]()
        _forget_process(environment, options.get("pass_fds", ()))
        _forget_modules(finders)
        status = _run(words)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join(1)  # a pool's idle threads end only with the interpreter
        atexit._run_exitfuncs()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _forget_process(environment, kept_descriptors):
    """Drop the files, locks, handlers and random state that an exec would drop."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != nothing and descriptor not in kept_descriptors:
            os.dup2(nothing, descriptor, inheritable=False)  # objects may still close it, so its number stays taken
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    if environment.get("PYTHONFAULTHANDLER"):
        faulthandler.enable()
    atexit._clear()
    gc.enable()
    torch.default_generator.seed()
    np.random.seed()


def _forget_modules(finders):
    """Leave only installed libraries imported."""
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        is_ours = isinstance(path, str) and os.path.isabs(path) and not path.startswith(_INSTALLED)
        if name != "__main__" and (is_ours or name.partition(".")[0] == "harness"):
            del sys.modules[name]
    for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "harness"]:
        del logging.root.manager.loggerDict[name]
    sys.meta_path[:] = finders
    sys.path_importer_cache.clear()
    search_path = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path[:] = [*search_path, *(folder for folder in sys.path if folder.startswith(_INSTALLED))]


def _run(words):
    """Run a module or a script as the main program, and return its exit status."""
    sys.orig_argv = [sys.executable, *words]
    try:
        if words[0] == "-m":
            sys.path.insert(0, os.getcwd())
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
            sys.argv = words
            _run_script(words[0])
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        traceback.print_exc()
        return 128 + signal.SIGINT
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _run_script(path):
    """Run a script as Python does. Unlike runpy's, its module has an absolute `__file__` and outlives its last line."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = os.path.abspath(path)
    with open(path, "rb") as file:
        code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))
