"""This module builds an optimizer from `optimizer.*`."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.checkpoint import optimizers
from harness.config.settings import kind_of, options_of
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities
from harness.training import fine_tuning, targets
from harness.training.muon import Muon
from harness.training.step import StepOptions

_BUILT_IN = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}


def optimizer(settings: dict[str, Any], module: nn.Module, root: str, step: StepOptions) -> Optimizer:
    """Build the optimizer for a module's parameters. A built-in one uses its fused kernel wherever that works."""
    kind = kind_of(settings)
    options = options_of(settings)
    trained: Any = list(module.parameters())  # frozen ones too, so that a fork can thaw them
    if not any(parameter.requires_grad for parameter in trained):
        raise InputError("The model has no parameter to train. Check requires_grad.")
    target = targets.locate("optimizer._target_", options["_target_"]) if kind == "custom" else _BUILT_IN[kind]
    arguments = list(inspect.signature(target).parameters) if callable(target) else []
    groups = None if "groups" in arguments else options.pop("groups", None)
    if arguments[:1] == ["model"]:  # a function of the user's that makes its own parameter groups
        if groups:
            raise InputError(f"{options['_target_']} makes its own groups. Drop optimizer.groups.")
        trained = module
    elif kind == "muon":
        if step.strategy == "fsdp" or step.ipex:
            raise InputError("optimizer=muon needs whole, plain weights. Use strategy=ddp, and ipex=false.")
        options["_target_"] = "harness.training.muon.Muon"
    elif kind != "custom":
        options["_target_"] = f"torch.optim.{target.__name__}"
        if not options.get("dampening") and _can_fuse(target, module, step):
            options["fused"] = True
    if groups:
        trained = fine_tuning.groups(module, groups, [name for name in arguments[1:] if name not in optimizers.FLAGS])
    try:
        built = targets.build("optimizer", options, root, trained)
    except ValueError as problem:
        raise InputError(f"The optimizer refuses its settings: {problem}. Correct optimizer.*.") from None
    if not isinstance(built, Optimizer):
        raise InputError(f"optimizer._target_ gave a {type(built).__name__}. It must give a torch optimizer.")
    return built


def _can_fuse(optimizer_class: type[Optimizer], module: nn.Module, step: StepOptions) -> bool:
    """Return whether the fused kernel can step this module. It needs dense, real, unsharded parameters."""
    if step.ipex or step.strategy == "fsdp":
        return False
    if any(getattr(layer, "sparse", False) is True for layer in module.modules()):
        return False
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        return False
    return capabilities.can_fuse(optimizer_class, step.device, step.precision)


def start_momentum(built: Optimizer) -> None:
    """Give fused SGD its momentum buffers, as zeros, before its first step.

    Zeros give the same first step as no buffers. Fused SGD goes wrong without them if the loss scaler skips that step,
    or if only some parameters get a gradient in it.
    """
    if type(built) is not torch.optim.SGD:
        return
    for group in built.param_groups:
        if group["momentum"] and group["fused"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.requires_grad and built.state[parameter].get("momentum_buffer") is None:
                    built.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
