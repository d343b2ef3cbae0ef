"""What a user's loop carries from one batch to the next, although no state_dict holds it."""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from harness.checkpoint import optimizers
from harness.checkpoint.state import State
from harness.metrics import keys
from harness.runtime import torch_private

NAME = "_leftovers"


class LoopState:
    """Gradients that are still being accumulated, frozen parameters, and modules in eval mode."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.stepped: set[str] = set()  # the optimizers that stepped in the last step that has ended
        self.stepping: set[str] = set()  # and those that have since
        self._first: Any = None  # optimizer
        self.used_lr: float | None = None  # the first optimizer's, at its latest step

    def watch(self, names: list[str], hooks: contextlib.ExitStack) -> None:
        for name in (name for name in names if self._state.kinds[name] == "optimizer"):
            hook = functools.partial(self._note_step, name, first=name == next(iter(self._optimizers())))
            optimizer = self._state.objects[name]
            self._first = self._first or optimizer
            for one in (optimizer, *optimizers.wrapped(optimizer).values()):
                with contextlib.suppress(AttributeError):  # a stand-in that never ran Optimizer's constructor
                    hooks.callback(one.register_step_post_hook(hook).remove)

    def _note_step(self, name: str, *_: object, first: bool) -> None:
        self.stepping.add(name)
        if first:
            self.used_lr = self.lr()

    def _optimizers(self) -> dict[str, Any]:
        return self._state.of_kind("optimizer")

    def lr(self) -> float | None:
        lr = self._first.param_groups[0].get("lr") if self._first else None
        return None if lr is None else float(lr)

    def end_step(self) -> dict[str, float]:
        """Gives what is logged for the loop."""
        self.stepped, self.stepping, used, self.used_lr = self.stepping, set(), self.used_lr, None
        return {} if used is None else {keys.LR: used}

    @property
    def accumulating(self) -> bool:
        """Whether the last step left gradients for a later one."""
        trained = (one for optimizer in self._optimizers().values() for one in optimizers.parameters(optimizer))
        return not self.stepped and any(parameter.grad is not None for parameter in trained)

    def _modules(self) -> dict[str, nn.Module]:
        tracked = self._state.of_kind("module").items()
        named = (pair for top, one in tracked for pair in one.named_modules(prefix=top))
        return {name.replace(f".{torch_private.COMPILED}", ""): module for name, module in named}

    def state_dict(self) -> dict[str, Any]:
        gradients = {}
        for name, optimizer in self._state.of_kind("optimizer").items():
            if name not in self.stepped:
                pairs = zip(self._state.names_in(name), optimizers.parameters(optimizer), strict=True)
                gradients.update({key: parameter.grad for key, parameter in pairs if parameter.grad is not None})
        return {
            "gradients": gradients,
            "stepped": sorted(self.stepped),
            "frozen": sorted(name for name, one in self._state.named_parameters() if not one.requires_grad),
            "evaluating": sorted(name for name, module in self._modules().items() if not module.training),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.stepped = set(saved["stepped"])
        frozen, evaluating = set(saved["frozen"]), set(saved["evaluating"])
        for name, module in self._modules().items():
            module.training = name not in evaluating
        for name, parameter in self._state.named_parameters():
            parameter.requires_grad_(name not in frozen)
            gradient = saved["gradients"].get(name)
            if gradient is not None and not gradient.is_sparse:
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
