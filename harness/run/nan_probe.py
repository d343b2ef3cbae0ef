"""Watching the steps that led to a NaN as they run a second time. The hooks only look, so no bit changes."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from harness.checkpoint import shards
from harness.metrics import keys
from harness.runtime import console, torch_private
from harness.runtime.errors import NonFinite

if TYPE_CHECKING:
    from harness.run.attempt import Attempt
    from harness.run.run import Run


def _floats(value: Any) -> Iterator[Tensor]:
    leaves = (one for one in torch_private.tree_leaves(value) if isinstance(one, Tensor) and one.is_floating_point())
    return (shards.local(one) for one in leaves if one.layout == torch.strided)


def _is_finite(value: Any) -> bool:
    return all(bool(one.detach().isfinite().all()) for one in _floats(value))


class NanProbe:
    def __init__(self, run: "Run", step: int) -> None:
        """The attempt before met a NaN at `step`, or noticed one there."""
        self._run, self.step, self._hooks = run, step, contextlib.ExitStack()
        self._outputs: dict[str, bool] = {}  # the modules whose output is not finite, and whether their input was
        self._gradients: list[str] = []
        self._usual: set[str] = set()  # infinite in healthy steps too, as masks are
        self._compiled = bool(run.options.numerics.get("trainer.compile"))  # hooks would change what is compiled
        for top, model in run.state.of_kind("module").items() if not self._compiled else ():
            for name, module in model.named_modules(prefix=top):
                hook = functools.partial(self._after_forward, name)
                with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
                    self._hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
                for parameter in (one for one in module.parameters(recurse=False) if one.requires_grad):
                    self._hooks.enter_context(parameter.register_hook(functools.partial(self._see_gradient, name)))

    def _after_forward(self, name: str, module: nn.Module, arguments: Any, options: Any, output: Any) -> None:
        if not torch.is_grad_enabled():  # an evaluation
            return
        if name not in self._outputs and not _is_finite(output):
            self._outputs[name] = _is_finite((arguments, options))
        for one in (one for one in _floats((arguments, options)) if one.grad_fn):
            one.register_hook(functools.partial(self._see_gradient, name))

    def _see_gradient(self, name: str, gradient: Tensor) -> None:
        if not self._gradients and not _is_finite(gradient):
            self._gradients.append(name)

    def after_step(self, step: int, values: Mapping[str, Any]) -> None:
        """Raise NonFinite if it has come back."""
        run, main = self._run, keys.main_loss(values)
        losses = {key: float(value) for key, value in values.items() if keys.is_loss(key) or key == main}
        faults = [f"{key} is {value}" for key, value in losses.items() if keys.diverged(key, value, main)]
        if weights := [name for name, one in run.state.named_parameters() if not _is_finite(one)]:
            faults.append(f"these are not finite: {console.some(weights, 3)}")
        outputs = [(name, sound) for name, sound in self._outputs.items() if name not in self._usual]
        seen = run.options.ranks.gather((faults, outputs, self._gradients))
        self._usual, self._outputs, self._gradients = self._usual | set(self._outputs), {}, []
        if fault := next((one[0][0] for one in seen if one[0]), None):
            batch = f"Its batch is {run.describe_batch()}."
            raise NonFinite(f"At step {step}, {fault}, again in a replay. {self._culprit(seen, fault)}\n{batch}", step)

    def _culprit(self, seen: list[Any], fault: str) -> str:
        for name, sound in (outputs[0] for _, outputs, _ in seen if outputs):
            return f"The first output that was not finite is that of {name}{'' if sound else ', whose input was not'}."
        if self._compiled:
            return "To have the module named, fork with trainer.compile=false."
        if "not finite" not in fault:
            return "Every module's output was finite, so it arose in the loss."
        for name in (gradients[0] for _, _, gradients in seen if gradients):
            return f"The first gradient that was not finite is that of {name}."
        return "Every output and gradient was finite, so it arose in the optimizer's step."

    def acquit(self, attempt: "Attempt | None") -> None:
        """The step has passed. A save looks at the buffers and the optimizer's state too."""
        self._run.save()
        self._run.flush()
        self.close()
        if attempt:
            attempt.note("passing fault", self.step)
            console.warn(
                f"What was not finite at step {self.step} has not come back, so it is recorded as a passing fault, "
                "and training goes on. If there are more, suspect the hardware."
            )

    def close(self) -> None:
        self._hooks.close()
