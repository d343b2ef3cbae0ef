"""This module applies `torch.compile` in such a way that a step's bits do not depend on what the process saw before.

By default they do, in three ways. Dynamo switches to kernels for dynamic shapes once it has seen a second shape. It
gives up and runs eagerly after eight compilations of a function. And on a GPU, Inductor chooses kernels by timing them.
"""

import re
import sys
from types import CodeType
from typing import Any

import torch
from torch import nn

from harness.runtime import console, torch_private

# Before it compiles a function again, Dynamo notes a miss for each earlier compilation, the latest first. So this is
# the place of the first miss that led to a ninth compilation, which its usual limit would have refused.
_MISS_BEFORE_THE_NINTH = sum(range(8))
# Inductor has had one switch for this since torch 2.10. The other two are its earlier choices by timing.
_WITHOUT_TIMING = {"deterministic": True, "shape_padding": False, "dynamic_scale_rblock": False}


class Compiled:
    """This callable runs a module compiled, with static shapes, however many compilations that takes."""

    def __init__(self, module: nn.Module) -> None:
        torch_private.set_recompile_limit(sys.maxsize)
        options: dict[str, Any] = {}
        if torch.are_deterministic_algorithms_enabled():
            known = torch_private.inductor_options()
            options = {name: value for name, value in _WITHOUT_TIMING.items() if name in known}
        if any(not parameter.is_cpu for parameter in module.parameters()):
            # A fused kernel skips the rounding to bf16 or fp16. So a value that the backward pass computes again can
            # differ from the forward's, and then the gradient of `amax`, for one, finds no maximum and is NaN. The
            # CPU keeps PyTorch's default, because released runs keep their bits.
            options["emulate_precision_casts"] = True
        self._module = module
        self._compiled = torch.compile(module, dynamic=False, options=options)
        self._has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        result = self._compiled(*arguments)
        if not self._has_warned:
            for code, misses in torch_private.failed_guards().items():
                if len(misses) > _MISS_BEFORE_THE_NINTH:
                    console.warn(_too_many_compilations(code, misses[_MISS_BEFORE_THE_NINTH]))
                    self._has_warned = True
                    break
        return result

    def no_sync(self) -> Any:
        """Return DDP's context in which gradients are not yet summed over the ranks."""
        return self._module.no_sync()  # type: ignore[operator]


def _too_many_compilations(code: CodeType, miss: str) -> str:
    """Return a warning that names what keeps changing, from Dynamo's text about a failed guard."""
    reason = re.sub(r"^[\d/_]+: ", "", miss.splitlines()[0]).partition("  #")[0].strip()
    reason = re.sub(r"\._modules\['(\w+)'\]", r".\1", reason).replace("self.model", "model")
    if "size mismatch" in reason:
        remedy = "Pad the batches to a few lengths, such as multiples of 64"
    else:
        remedy = "Keep a value that changes in a tensor, such as a buffer"
    return (
        f"trainer.compile has compiled {code.co_name} nine times, the last time because this guard failed: {reason}. "
        f"It goes on compiling, so that a resume stays exact, and that is slow. {remedy}, or set trainer.compile=false."
    )
