"""Step in where a device refuses a kernel under deterministic algorithms: with another form, or the layer's name.

This works in PyTorch's dispatcher, below autograd. So it reaches modules, functions, TorchScript and compiled code
alike, and no other operator passes through it. The device's own kernel is always tried first, so whatever runs without
this keeps its bits.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.runtime import console, torch_private, user_code
from harness.runtime.errors import InputError

_REFUSAL = " does not have a deterministic implementation"

# These have no form, and are refused only in the backward pass, when the stack no longer shows who called them. Each
# is listed with the start of its refusal.
_REFUSED_LATER = {
    "grid_sampler_2d": "grid_sampler_2d_backward",
    "grid_sampler_3d": "grid_sampler_3d_backward",
    "_ctc_loss": "ctc_loss_backward",
    "_ctc_loss.Tensor": "ctc_loss_backward",
}


class _Caller(NamedTuple):
    """A _Caller is the place from which an operator was called."""

    modules: list[nn.Module]  # whose `forward` was running, the outermost first
    line: str  # the last in the user's own code


# By the start of the refusal. The last caller is kept, since the backward pass meets it first.
_callers: dict[str, _Caller] = {}


@functools.cache
def intercept() -> object:
    """Put the forms behind the kernels that may be refused, for the rest of this process."""
    from harness.runtime.hardware.deterministic_forms import FORMS  # which a run on the CPU never imports

    handlers: dict[str, Callable[..., Any]] = {}
    handlers.update({name: functools.partial(_kernel_or_form, form) for name, form in FORMS.items()})
    handlers.update({name: functools.partial(_note_caller, refusal) for name, refusal in _REFUSED_LATER.items()})
    return torch_private.intercept_kernels(handlers)  # the cache keeps the registration alive


def _kernel_or_form(form: Callable[..., Any], kernel: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return kernel(*arguments)
    except RuntimeError as error:
        if not is_refusal(error):
            raise
    return form(*arguments)


def _note_caller(refusal: str, kernel: Callable[..., Any], *arguments: Any) -> Any:
    will_be_refused = torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
    if will_be_refused and any(tensor.requires_grad and not tensor.is_cpu for tensor in arguments[:2]):
        _callers[refusal] = _caller(reversed(list(traceback.walk_stack(inspect.currentframe()))))
    return kernel(*arguments)


def is_refusal(error: BaseException | None) -> bool:
    """Return whether an exception says that a kernel has no deterministic implementation."""
    return isinstance(error, RuntimeError) and _REFUSAL in str(error)


def explanation(error: BaseException, models: Sequence[nn.Module], opt_out: str) -> str:
    """Return a refusal's cause, the layer of the models that met it, and the remedies.

    `opt_out` is how the user turns deterministic algorithms off.
    """
    kernel = str(error).partition(_REFUSAL)[0].rpartition("\n")[2]
    frames = list(traceback.walk_tb(error.__traceback__))
    if kernel.startswith("embedding_bag_backward"):
        place = console.some(_bags_of_maxima(models))
    elif any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in frames):
        caller = next((caller for refusal, caller in _callers.items() if kernel.startswith(refusal)), None)
        place = _describe(caller, models) if caller else ""
    else:
        place = _describe(_caller(frames), models)
    text = f"PyTorch has no deterministic form of {kernel}"
    if place:
        text += f", which is needed by {place}."
    else:
        text += ". To see which line needs it, run uncompiled after torch.autograd.set_detect_anomaly(True)."
    if kernel.startswith(("max_unpool", "put_")):  # the CPU refuses these too
        return f"{text}\nReplace that operation. Or, to train without equal bits: {opt_out}"
    return (
        f"{text}\nReplace that operation, or run it on the CPU, as in f(x.cpu()).to(x.device). "
        f"Or, to train without equal bits: {opt_out}"
    )


def raise_for_trainer(error: BaseException, model: nn.Module) -> None:
    """Raise an InputError that explains the error, if it is a refusal."""
    if is_refusal(error):
        raise InputError(explanation(error, [model], "trainer.deterministic=false")) from None


def _bags_of_maxima(models: Sequence[nn.Module]) -> list[str]:
    """Name each EmbeddingBag with mode="max". To note the callers of its kernel would slow the other modes."""
    bags = (layer for model in models for layer in model.modules() if isinstance(layer, nn.EmbeddingBag))
    return [_name(bag, models) for bag in bags if bag.mode == "max"]


def _caller(frames: Iterable[tuple[FrameType, int]]) -> _Caller:
    """Find the modules and the user's last line in a stack, which begins at its outermost frame."""
    modules = []
    line = ""
    for frame, number in frames:
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":  # what follows is the operator's implementation, not its caller
            break
        # Reading a frame's variables keeps them alive, so the frames of the training loop are left alone.
        owner = frame.f_locals.get("self") if code.co_name == "forward" else None
        if isinstance(owner, nn.Module):
            modules.append(owner)
        if user_code.is_users(code.co_filename):
            line = f"{code.co_filename}:{number}"
    return _Caller(modules, line)


def _describe(caller: _Caller, models: Sequence[nn.Module]) -> str:
    """Name the caller's innermost module and its line, as far as they are known."""
    layer = _name(caller.modules[-1], [*models, *caller.modules]) if caller.modules else ""
    return " at ".join(filter(None, (layer, caller.line)))


def _name(layer: nn.Module, roots: Sequence[nn.Module]) -> str:
    """Return a layer's class, and its path in the first of the roots that holds it."""
    path = next(path for root in roots for path, module in root.named_modules() if module is layer)
    kind = type(layer).__name__
    if path:
        return f"the layer {path.replace(f'{torch_private.COMPILED}.', '')} ({kind})"
    return "the task" if kind == "TaskModule" else f"the module {kind}"
