"""What a user's loop carries from one batch to the next, although no state_dict holds it."""

from typing import Any

import torch
from torch import nn

from harness.checkpoint import optimizers
from harness.checkpoint.state import State

NAME = "_leftovers"


class LoopState:
    """Gradients that are still being accumulated, frozen parameters, and modules in eval mode."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.stepped: set[str] = set()  # the optimizers that have stepped in the latest batch
        self._hooks = [
            optimizer.register_step_post_hook(lambda *_, name=name: self.stepped.add(name))
            for name, optimizer in state.of_kind("optimizer").items()
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _modules(self) -> dict[str, nn.Module]:
        tracked = self._state.of_kind("module").items()
        named = (pair for top, one in tracked for pair in one.named_modules(prefix=top))
        return {name.replace("._orig_mod", ""): module for name, module in named}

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
