"""This module records how a model is called, and works out its signature: its inputs, outputs and free sizes."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.training import tasks


@dataclass(frozen=True)
class Call:
    """This record holds the arguments of one forward pass."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> dict[str, Tensor]:
        """Return the arguments that are tensors, by the names that they have in an export."""
        return {name: value for name, value in self._named().items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Call":
        """Return this call with other tensors. Its remaining arguments stay as they are."""
        values = list({**self._named(), **tensors}.values())
        count = len(self.positional)
        return Call(tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True)))

    def run(self, model: nn.Module) -> dict[str, Tensor]:
        """Call the model, and return its logits, or else each of its output tensors, by name."""
        output = tasks.logits_of(model(*self.positional, **self.keywords))
        if isinstance(output, Tensor):
            named: Mapping[Any, Any] = {"output": output}
        elif isinstance(output, list | tuple):
            named = {f"output_{index}": part for index, part in enumerate(output)}
        else:
            named = output if isinstance(output, Mapping) else {}
        outputs = {str(name): widened(value) for name, value in named.items() if isinstance(value, Tensor)}
        if not outputs:
            raise InputError(
                f"The model returns a {type(output).__name__}, which cannot be exported. Let it return a tensor, or "
                "a tuple or dict of tensors."
            )
        return outputs

    def _named(self) -> dict[str, Any]:
        if len(self.positional) == 1 and "input" not in self.keywords:
            return {"input": self.positional[0], **self.keywords}
        return {**{f"input_{index}": value for index, value in enumerate(self.positional)}, **self.keywords}


class _Seen(Exception):
    """This exception ends a task's evaluation as soon as the model's arguments are known."""


def made_by(task: Any, model: nn.Module, batch: Any) -> Call:
    """Return the first call that a task makes to the model for a batch. Labels are left out, since users have none."""
    seen: list[Call] = []

    def note(module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen.append(Call(positional, {name: value for name, value in keywords.items() if name != "labels"}))
        raise _Seen

    with model.register_forward_pre_hook(note, with_kwargs=True), torch.no_grad(), contextlib.suppress(_Seen):
        if hasattr(task, "evaluate"):
            task.evaluate(model, batch)
        else:
            task.loss(model, batch, next(iter(getattr(task, "objectives", None) or [None])))
    remedy = "For the weights alone, drop --format and export to a .safetensors file."
    if not seen:
        raise InputError(f"The task never calls model(...) itself, so the model's inputs are unknown. {remedy}")
    nested: list[Tensor] = []
    for value in (*seen[0].positional, *seen[0].keywords.values()):
        if not isinstance(value, Tensor):
            torch_private.tree_map_only(Tensor, nested.append, dict(value) if isinstance(value, Mapping) else value)
    if nested or not seen[0].tensors():  # tracing would freeze these samples into the graph
        raise InputError(f"The model must take each tensor as an argument of its own, not in a list or dict. {remedy}")
    return seen[0]


def free_axes(calls: Sequence[Call]) -> dict[str, dict[int, str]]:
    """Return, for each input, the axes whose size should be free, with a name for each.

    They are the batch axis, any axis that differs between the calls, and the length of a sequence of tokens.
    """
    sizes_differ = len({len(next(iter(call.tensors().values()))) for call in calls}) > 1
    axes: dict[str, dict[int, str]] = {}
    for name, tensor in calls[0].tensors().items():
        axes[name] = {}
        for axis in range(tensor.dim()):
            varies = len({call.tensors()[name].shape[axis] for call in calls}) > 1
            is_tokens = axis == 1 and tensor.dim() == 2 and not tensor.is_floating_point()
            if axis == 0 and (varies or not sizes_differ):
                axes[name][axis] = "batch"
            elif varies or is_tokens:
                axes[name][axis] = "length"
    return axes


def widened(tensor: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32, which is what an export takes and gives."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: widened(tensor).detach().numpy() for name, tensor in tensors.items()}
