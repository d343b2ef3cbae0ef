"""`NanProbe` watches the steps that led to a NaN as they run a second time. Its hooks only look, so no bit changes."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import shards
from harness.checkpoint.state import State
from harness.data.batches import Cursor
from harness.metrics import keys
from harness.runtime import console, torch_private
from harness.runtime.errors import NonFinite
from harness.runtime.ranks import Ranks


def _float_tensors(value: Any) -> Iterator[Tensor]:
    for leaf in torch_private.tree_leaves(value):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
            yield shards.local(leaf)


def _is_finite(value: Any) -> bool:
    return all(bool(tensor.detach().isfinite().all()) for tensor in _float_tensors(value))


@dataclass(frozen=True)
class _Findings:
    """Findings list what one rank saw that was not finite in one step, each list in the order in which it happened."""

    faults: list[str]  # in the losses and the weights
    outputs: list[tuple[str, bool]]  # each module's name, and whether its input was finite
    gradients: list[str]


class NanProbe:
    """A NanProbe raises if the NaN comes back, and names the first module whose output or gradient was not finite."""

    def __init__(self, state: State, ranks: Ranks, step: int, compiled: bool) -> None:
        """`step` is where the attempt before met the NaN. A compiled model gets no hooks, which would change it."""
        self.step = step
        self._state = state
        self._ranks = ranks
        self._compiled = compiled
        self._hooks = contextlib.ExitStack()
        self._outputs: dict[str, bool] = {}
        self._gradients: list[str] = []
        self._always_infinite: set[str] = set()  # modules whose output is so in healthy steps too, as a mask's is
        if not compiled:
            for model_name, model in state.of_kind("module").items():
                for name, module in model.named_modules(prefix=model_name):
                    self._watch(name, module)

    def _watch(self, name: str, module: nn.Module) -> None:
        with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
            hook = functools.partial(self._after_forward, name)
            self._hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad:
                self._hooks.enter_context(parameter.register_hook(functools.partial(self._see_gradient, name)))

    def _after_forward(self, name: str, module: nn.Module, arguments: Any, keywords: Any, output: Any) -> None:
        if not torch.is_grad_enabled():  # this is an evaluation
            return
        if name not in self._outputs and not _is_finite(output):
            self._outputs[name] = _is_finite((arguments, keywords))
        for tensor in _float_tensors((arguments, keywords)):
            if tensor.grad_fn:
                tensor.register_hook(functools.partial(self._see_gradient, name))

    def _see_gradient(self, name: str, gradient: Tensor) -> None:
        if not self._gradients and not _is_finite(gradient):
            self._gradients.append(name)

    def after_step(self, step: int, values: Mapping[str, Any], cursor: Cursor) -> None:
        """Raise `NonFinite` if this step's losses or the weights are not finite on any rank."""
        main_loss = keys.main_loss(values)
        losses = {key: float(value) for key, value in values.items() if keys.is_loss(key) or key == main_loss}
        faults = [f"{key} is {value}" for key, value in losses.items() if keys.diverged(key, value, main_loss)]
        weights = [name for name, parameter in self._state.named_parameters() if not _is_finite(parameter)]
        if weights:
            faults.append(f"these are not finite: {console.some(weights, 3)}")
        outputs = [item for item in self._outputs.items() if item[0] not in self._always_infinite]
        of_ranks = self._ranks.gather(_Findings(faults, outputs, self._gradients))
        self._always_infinite |= set(self._outputs)
        self._outputs = {}
        self._gradients = []
        fault = next((findings.faults[0] for findings in of_ranks if findings.faults), None)
        if fault:
            raise NonFinite(
                f"At step {step}, {fault}, again in a replay. {self._culprit(of_ranks, fault)}\n"
                f"Its batch is {cursor.describe_batch()}.",
                step,
            )

    def _culprit(self, of_ranks: list[_Findings], fault: str) -> str:
        """Return a sentence that says where the NaN arose."""
        outputs = [findings.outputs[0] for findings in of_ranks if findings.outputs]
        if outputs:
            name, input_was_finite = outputs[0]
            remark = "" if input_was_finite else ", whose input was not"
            return f"The first output that was not finite is that of {name}{remark}."
        if self._compiled:
            return (
                "To have the module named, fork with trainer.compile=false. If that cures it, and the precision is "
                "mixed, compile with TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1 in the environment."
            )
        if "not finite" not in fault:
            return "Every module's output was finite, so it arose in the loss."
        gradients = [findings.gradients[0] for findings in of_ranks if findings.gradients]
        if gradients:
            return f"The first gradient that was not finite is that of {gradients[0]}."
        return "Every output and gradient was finite, so it arose in the optimizer's step."

    def close(self) -> None:
        """Take the hooks off."""
        self._hooks.close()
