"""This module has the step of `trainer.cuda_graph`, whose forward and backward passes are replayed as a CUDA graph.

Clipping, the loss scaler and the optimizer stay outside the graph. A graph would freeze the learning rate, or need it
as a float32 tensor, which is another number. The host launches their kernels while the graph is running.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.training import muon
from harness.training.graphs import python_state
from harness.training.graphs.python_state import Fingerprints
from harness.training.graphs.replayed import REMEDY, Replayed, tensors_in
from harness.training.inputs.micro_batches import MicroBatches
from harness.training.step import Objective, TrainStep

MOST_CHANGING_STEPS = 8  # in a row that change the state in Python, after which no graph is to be expected
# Any other optimizer might keep a gradient for its next step, and by then a replay has overwritten that.
_KEEP_NO_GRADIENT = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, muon.Muon)


class GraphedStep(TrainStep):
    """This step gives the bits of a `TrainStep`. It refuses, by name, work in Python that a replay would leave out."""

    def __init__(self, *arguments: Any, is_probed: Callable[[], bool]) -> None:
        super().__init__(*arguments)
        self._is_probed = is_probed
        self._roots = {"task": self._task_module.task, "model": self._task_module.model}
        self._by_name = {objective.name: objective for objective in self._objectives}
        self._reuses_batch = len(self._objectives) > 1 or self._objectives[0].needs_closure
        self._replayed = Replayed(self._passes, "the step", self._device_tensors)
        self._known_state = self._python_state()
        self._changing_steps = 0
        for objective in self._objectives:
            if isinstance(objective.optimizer, muon.Muon):
                objective.optimizer.orthogonalized = Replayed(muon.orthogonalized, "Muon's orthogonalization")
        if not (torch.are_deterministic_algorithms_enabled() or self._options.built_in):
            console.warn(
                "With trainer.deterministic=false, a CUDA graph cannot be compared with the eager step. "
                "To have it checked, try a few steps with trainer.deterministic=true."
            )

    def _update(self, batch: MicroBatches) -> dict[str, Any]:
        self._drop_outdated_graphs()
        return super()._update(batch)

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        if self._is_probed():
            return super()._accumulate(objective, batch)
        means, gradients = self._replayed(objective.name, batch)
        must_copy = type(objective.optimizer) not in _KEEP_NO_GRADIENT
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.clone() if must_copy and gradient is not None else gradient
        return {key: value.clone() for key, value in means.items()}  # they are read after later replays

    def _python_state(self) -> Fingerprints:
        """Return the fingerprints of all that a graph takes for granted, apart from the batch."""
        places = tuple((parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters)
        members = {} if self._options.built_in else python_state.of_members(self._roots)
        return {"the parameters' memory": places, **members}

    def _drop_outdated_graphs(self) -> None:
        """Start anew if, say, a pass has filled a cache or an evaluation has set a dropout rate. Refuse a counter."""
        state = self._python_state()
        if state == self._known_state:
            self._changing_steps = 0
            return
        self._changing_steps += 1
        if self._changing_steps >= MOST_CHANGING_STEPS:
            raise _changes_in_python(python_state.changed(self._known_state, state))
        self._known_state = state
        self._replayed.forget()

    def _passes(self, name: str | None, batch: MicroBatches) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """Run one objective's forward and backward passes, and return its values and the gradients."""
        for parameter in self._parameters:
            parameter.grad = None
        generators = python_state.of_global_generators()
        batch_before = _edits_of(batch)
        means = super()._accumulate(self._by_name[name], batch)
        if drawn := python_state.changed(generators, python_state.of_global_generators()):
            raise InputError(
                f"The step draws from {console.some(drawn)}, and a CUDA graph would repeat one draw for ever. "
                f"Draw on the device, as in torch.rand((), device=x.device). {REMEDY}"
            )
        if self._reuses_batch and _edits_of(batch) != batch_before:
            raise InputError(
                "The task changes the batch in place, and as a CUDA graph its next pass over that batch would not see "
                f"the change. Work on a copy. {REMEDY}"
            )
        if torch.cuda.is_current_stream_capturing() and self._python_state() != self._known_state:
            raise _changes_in_python(python_state.changed(self._known_state, self._python_state()))
        return means, [parameter.grad for parameter in self._parameters]

    def _device_tensors(self) -> list[Tensor]:
        """Return the tensors on the device that the passes may change in place."""
        members = tensors_in([value for _, value in python_state.members(self._roots)])
        return [*self._parameters, *(tensor for tensor in members if tensor.is_cuda)]


def _edits_of(batch: MicroBatches) -> object:
    """Return a value that changes when a tensor of the batch is written to, replaced or added."""
    tensors = tensors_in(batch)
    return torch_private.count_changes(tensors), list(map(id, tensors))


def _changes_in_python(names: list[str]) -> InputError:
    return InputError(
        f"Each step changes {console.some(names, 3)} in Python, which a CUDA graph would not repeat. "
        f"Keep such state in a tensor on the device, and change that in place. {REMEDY}"
    )
