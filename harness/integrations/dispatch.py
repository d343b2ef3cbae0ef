"""`harness.attach` hands a trainer to the host for its library, and imports no library that is not in use."""

import importlib
import inspect
import os
import weakref
from typing import Any

from harness.runtime.errors import InputError
from harness.script.run import Run

# The host for each library's Trainer, by the package that defines it. A host has `attach` and `default_seed`.
_HOSTS = {
    "lightning": "harness.integrations.lightning_trainer",
    "pytorch_lightning": "harness.integrations.lightning_trainer",
    "transformers": "harness.integrations.transformers_trainer",
}

_attached: "weakref.WeakSet[Any]" = weakref.WeakSet()


def attach(trainer: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Make a Lightning or transformers Trainer start the run in the folder `path`, or continue it if it is there.

    The options are those of `harness.Run`, except that `seed` defaults to the seed that the library was given.
    No file is touched until `trainer.fit` or `trainer.train` is called.
    """
    _refuse_unknown(options)
    host = importlib.import_module(_host_of(trainer))
    if trainer in _attached:
        raise InputError("This trainer is attached to a run already. Make a new Trainer for each run.")
    if "seed" not in options:
        options["seed"] = host.default_seed(trainer)
    host.attach(trainer, Run(path, **options)._plan)
    _attached.add(trainer)


def _refuse_unknown(options: dict[str, Any]) -> None:
    known = [name for name in inspect.signature(Run).parameters if name != "path"]
    unknown = [name for name in options if name not in known]
    if unknown:
        raise InputError(f"harness.attach has no option {', '.join(unknown)}. Its options are: {', '.join(known)}.")


def _host_of(trainer: Any) -> str:
    """Return the name of the module that hosts this trainer, which may be of any subclass of a library's Trainer."""
    for cls in type(trainer).__mro__:
        package = cls.__module__.partition(".")[0]
        if cls.__name__ == "Trainer" and package in _HOSTS:
            return _HOSTS[package]
    given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
    raise InputError(
        f"harness.attach takes a Trainer of Lightning or of transformers, not {given}. "
        "For a loop of your own, use harness.Run."
    )
