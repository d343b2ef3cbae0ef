"""`LoopState` saves what a script's loop carries from one step to the next, although no `state_dict` holds it."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from harness.checkpoint import optimizers
from harness.checkpoint.state import State
from harness.data import loaders
from harness.data.sampler_state import SamplerState
from harness.metrics import keys
from harness.runtime import torch_private
from harness.script.batches import Batches, data_behind
from harness.script.untracked import Untracked, named_objects

NAME = "_leftovers"  # its entry in a checkpoint


class LoopState:
    """A LoopState holds half-accumulated gradients, frozen flags, eval modes and the samplers' own state.

    It also watches the tracked optimizers, to know which of them have stepped and with what learning rate.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.untracked = Untracked(state)
        self.stepped: set[str] = set()  # the optimizers that stepped in the last step that has ended
        self.stepping: set[str] = set()  # the optimizers that have stepped since
        self.saved_untracked: dict[str, Any] | None = None  # a checkpoint's fingerprints, until a step has ended
        self._first_optimizer: Any = None
        self._used_lr: float | None = None  # the first optimizer's learning rate at its latest step
        self._samplers: dict[str, SamplerState] = {}

    def watch(self, names: list[str], hooks: contextlib.ExitStack) -> None:
        """Hook the optimizers among these tracked objects, until `hooks` is closed."""
        for name in names:
            if self._state.kinds[name] != "optimizer":
                continue
            optimizer = self._state.objects[name]
            hook = functools.partial(self._note_step, name, is_first=self._first_optimizer is None)
            self._first_optimizer = self._first_optimizer or optimizer
            for part in (optimizer, *optimizers.wrapped(optimizer).values()):
                with contextlib.suppress(AttributeError):  # a stand-in may never have run Optimizer's constructor
                    hooks.callback(part.register_step_post_hook(hook).remove)

    def look_over(self, variables: Mapping[str, Any]) -> None:
        """Find the loaders, and the stateful objects that are not tracked, among the script's variables."""
        objects = dict(named_objects(variables))
        self.untracked.find_among(objects)
        for name, value in objects.items():
            data = data_behind(value) if isinstance(value, Batches) else value
            if isinstance(data, DataLoader):
                self.sampler_state(data, name)

    def sampler_state(self, loader: DataLoader, name: str) -> SamplerState:
        """Return the keeper of a loader's sampler. One that has none yet gets one under `name`."""
        sampler = loaders.sampler_of(loader)
        known = next((state for state in self._samplers.values() if state.follows(sampler)), None)
        return known or self._samplers.setdefault(name, SamplerState(sampler))

    def _note_step(self, name: str, *_: object, is_first: bool) -> None:
        self.stepping.add(name)
        if is_first:
            self._used_lr = self.lr()

    def lr(self) -> float | None:
        """Return the learning rate of the first optimizer's first group."""
        lr = self._first_optimizer.param_groups[0].get("lr") if self._first_optimizer else None
        return None if lr is None else float(lr)

    def end_step(self) -> dict[str, float]:
        """Note that a step has ended, and return the learning rate that it used as a part of its row."""
        row = {} if self._used_lr is None else {keys.LR: self._used_lr}
        self.stepped = self.stepping
        self.stepping = set()
        self._used_lr = None
        self.saved_untracked = None
        return row

    @property
    def accumulating(self) -> bool:
        """Return whether the last step left gradients for a later one."""
        if self.stepped:
            return False
        tracked = self._state.of_kind("optimizer").values()
        return any(parameter.grad is not None for each in tracked for parameter in optimizers.parameters(each))

    def modules(self) -> dict[str, nn.Module]:
        """Return every tracked module and submodule, by the name that it has without `torch.compile`."""
        return {
            name.replace(f".{torch_private.COMPILED}", ""): module
            for top, model in self._state.of_kind("module").items()
            for name, module in model.named_modules(prefix=top)
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the loop's state. The entries for samplers and untracked objects are there only if needed."""
        gradients = {}
        for name, optimizer in self._state.of_kind("optimizer").items():
            if name not in self.stepped:
                pairs = zip(self._state.names_in(name), optimizers.parameters(optimizer), strict=True)
                gradients.update({key: parameter.grad for key, parameter in pairs if parameter.grad is not None})
        samplers = {name: sampler.state_dict() for name, sampler in sorted(self._samplers.items())}
        optional = {
            "samplers": {name: saved for name, saved in samplers.items() if saved},
            "untracked": self.untracked.fingerprints() if self.saved_untracked is None else self.saved_untracked,
        }
        return {
            "gradients": gradients,
            "stepped": sorted(self.stepped),
            "frozen": sorted(name for name, parameter in self._state.named_parameters() if not parameter.requires_grad),
            "evaluating": sorted(name for name, module in self.modules().items() if not module.training),
            **{key: value for key, value in optional.items() if value},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Put back the gradients, flags, modes and samplers of a checkpoint."""
        self.stepped = set(saved["stepped"])
        self.saved_untracked = saved.get("untracked", {})
        evaluating = set(saved["evaluating"])
        for name, module in self.modules().items():
            module.training = name not in evaluating
        frozen = set(saved["frozen"])
        for name, parameter in self._state.named_parameters():
            parameter.requires_grad_(name not in frozen)
            gradient = saved["gradients"].get(name)
            if gradient is not None and not gradient.is_sparse:
                gradient = torch.empty_like(parameter).copy_(gradient)  # in the parameter's memory format
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for name, sampler in saved.get("samplers", {}).items():
            self._samplers.setdefault(name, SamplerState()).load_state_dict(sampler)
