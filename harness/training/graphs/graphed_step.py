"""This module has the step of `trainer.cuda_graph`, whose forward and backward passes are replayed as a CUDA graph.

Clipping, the loss scaler and the optimizer stay outside the graph. A graph would freeze the learning rate, or need it
as a float32 tensor, which is another number. The host launches their kernels while the graph is running.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.training import muon
from harness.training.graphs import python_state
from harness.training.graphs.replayed import REMEDY, Replayed
from harness.training.inputs.micro_batches import MicroBatches
from harness.training.step import Objective, TrainStep

# Any other optimizer might keep a gradient for its next step, and by then a replay has overwritten that.
_KEEP_NO_GRADIENT = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, muon.Muon)


class GraphedStep(TrainStep):
    """This step gives the bits of a `TrainStep`. It refuses, by name, work in Python that a replay would leave out."""

    def __init__(self, *arguments: Any, is_probed: Callable[[], bool]) -> None:
        super().__init__(*arguments)
        self._is_probed = is_probed
        self._roots = {"task": self._task_module.task, "model": self._task_module.model}
        self._by_name = {objective.name: objective for objective in self._objectives}
        self._has_run: set[str | None] = set()  # the names of the objectives
        self._replayed = Replayed(self._passes, "the step", self._device_tensors)
        for objective in self._objectives:
            if isinstance(objective.optimizer, muon.Muon):
                objective.optimizer.orthogonalized = Replayed(muon.orthogonalized, "Muon's orthogonalization")

    def _accumulate(self, objective: Objective, batch: MicroBatches) -> dict[str, Tensor]:
        if self._is_probed():
            return super()._accumulate(objective, batch)
        means, gradients = self._replayed(objective.name, batch, context=self._context())
        must_copy = type(objective.optimizer) not in _KEEP_NO_GRADIENT
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.clone() if must_copy and gradient is not None else gradient
        return {key: value.clone() for key, value in means.items()}  # they are read after later replays

    def _context(self) -> Hashable:
        """Return what may change between steps, and then calls for another graph.

        An optimizer may replace a parameter's memory, and an evaluation may thaw a layer or set a dropout rate.
        """
        parameters = tuple((parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters)
        if self._options.built_in:
            return parameters
        return parameters, *python_state.of_members(self._roots).values()

    def _passes(self, name: str | None, batch: MicroBatches) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """Run one objective's forward and backward passes, and return its values and the gradients."""
        for parameter in self._parameters:
            parameter.grad = None
        generators = python_state.of_global_generators()
        attributes = python_state.of_members(self._roots)
        means = super()._accumulate(self._by_name[name], batch)
        if drawn := python_state.changed(generators, python_state.of_global_generators()):
            raise InputError(
                f"The step draws from {console.some(drawn)}, and a CUDA graph would repeat one draw for ever. "
                f"Draw on the device, as in torch.rand((), device=x.device). {REMEDY}"
            )
        changed = python_state.changed(attributes, python_state.of_members(self._roots))
        if changed and name in self._has_run:  # the first pass may fill a cache
            raise InputError(
                f"The step changes {console.some(changed, 3)} in Python, which a CUDA graph would not repeat. "
                f"Keep that in a buffer on the device, and change it in place. {REMEDY}"
            )
        self._has_run.add(name)
        return means, [parameter.grad for parameter in self._parameters]

    def _device_tensors(self) -> list[Tensor]:
        """Return the tensors on the device that the passes may change in place."""
        members = torch_private.tree_leaves([value for _, value in python_state.members(self._roots)])
        return [*self._parameters, *(value for value in members if isinstance(value, Tensor) and value.is_cuda)]
