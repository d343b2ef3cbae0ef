"""These functions tell a script's author what will not resume as they may expect, and what to do about it."""

import gc
import numbers

from torch.nn.parallel import DistributedDataParallel

from harness.checkpoint import optimizers
from harness.checkpoint.manifest import Manifest
from harness.config.settings import compare_flat
from harness.record.folder import RunFolder
from harness.run.core import RunCore
from harness.runtime import console
from harness.runtime.errors import InputError, NonFinite
from harness.runtime.hardware import refusals
from harness.script.opening import as_plain


def announce(core: RunCore) -> None:
    """Say where the attempt begins, and warn if DDP is set up in a way that a resume cannot repeat."""
    console.say(f"Run {core.options.folder} on {core.device}, from step {core.step}")
    if core.options.ranks.size > 2:
        wrappers = (value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel))
        if not all(ddp.find_unused_parameters and not ddp.static_graph for ddp in wrappers):
            console.warn(
                "DDP regroups its buckets after each start, so with three ranks or more a resume will have other last "
                "bits. For equal ones, give it find_unused_parameters=True, and no static_graph."
            )


def require_new(resumed: Manifest | None) -> None:
    """Refuse a step that ran before the run had resumed from its checkpoint."""
    if resumed:
        tracked = ", ".join(name for name in resumed.kinds if not name.startswith("_"))
        raise InputError(
            f"This step began before the run had resumed. Track all that its checkpoint holds ({tracked}), "
            "then loop: while run.step < steps"
        )


def compare_constructor(core: RunCore, name: str) -> None:
    """Warn if an optimizer is now made with other settings than at first, since restoring it will overwrite them."""
    optimizer = core.state.objects[name]
    settings = optimizers.settings_of(optimizer.param_groups[0])
    settings["lr"] = settings.pop("initial_lr", settings.get("lr"))  # a scheduler keeps the constructor's rate there
    now = as_plain({key: value for key, value in settings.items() if isinstance(value, numbers.Real | tuple)})
    core.notes.constructed = {name: now, **core.notes.constructed}
    first = core.notes.constructed[name]
    shared = [key for key in now if key in first]
    changes = compare_flat({key: first[key] for key in shared}, {key: now[key] for key in shared})
    has_trained = bool(getattr(optimizer, "state", None))  # in a notebook, then, and it is not newly made
    if changes and not has_trained:
        console.warn(
            f"{name} is made with other settings than when the run began: {'; '.join(map(str, changes))}. "
            "The checkpoint's are used. To change them, set them inside the loop, or start a new run."
        )


def warn_of_changed_model(step: int) -> None:
    """Say that the last checkpoint holds what the code after the loop did to the model."""
    console.warn(
        f"The code after the loop has changed the model, so the checkpoint of step {step} holds that change, and a "
        "longer run could not go on from it exactly. Move that code below the with-block."
    )


def after_nan(error: NonFinite, folder: RunFolder) -> str:
    """Return what a script's author can do about a loss or weight that is not finite."""
    if error.replay:
        return "Running the script again looks into it."
    export = console.command("export", folder, "--step", error.step - 1, "-o", "before.pt")
    return f"Lower the learning rate or clip the gradients, in a new run. For the state just before it: {export}"


def explain_refusal(error: BaseException | None, core: RunCore) -> None:
    """Reword an error that refuses a kernel under deterministic algorithms, so that it names the layer and a remedy."""
    if error and refusals.is_refusal(error):
        models = list(core.state.of_kind("module").values())
        error.args = (refusals.explanation(error, models, "deterministic=False"),)
