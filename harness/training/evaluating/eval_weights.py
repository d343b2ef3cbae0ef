"""This module supports optimizers, such as schedule-free ones, that evaluate other weights than they train on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from harness.checkpoint import modules, optimizers


def has_modes(optimizer: Any) -> bool:
    """Return whether the optimizer has `train()` and `eval()`, by which it switches the model's weights."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class EvalWeights:
    """This class switches a model between its optimizers' training weights and their evaluation weights.

    Its state dict holds the evaluation weights, so that `export` and `eval` find them in each checkpoint.
    """

    def __init__(self, model: nn.Module, switching: Iterable[Any]) -> None:
        self._model = model
        self._optimizers = list(switching)
        self._restored: dict[str, Any] | None = None

    def train(self) -> None:
        """Switch to the training weights, and forget any evaluation weights that a checkpoint supplied."""
        self._restored = None
        for optimizer in self._optimizers:
            optimizer.train()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the evaluation weights into the model for the duration of the block.

        Switching there and back is not exact in floating point, so the training weights are put back from a copy.
        """
        parameters = [parameter for optimizer in self._optimizers for parameter in optimizers.parameters(optimizer)]
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        before = [weight.detach().clone() for weight in trained]
        for optimizer in self._optimizers:
            optimizer.eval()
        try:
            yield
        finally:
            for optimizer in self._optimizers:
                optimizer.train()
            for parameter, values in zip(trained, before, strict=True):
                parameter.detach().copy_(values)

    def state_dict(self) -> dict[str, torch.Tensor]:
        if self._restored:  # another device would compute other last bits, and fail the restore's check
            return self._restored
        with self.in_place():
            named = self._model.named_parameters(remove_duplicate=False)
            return {modules.plain(name): weight.detach().clone() for name, weight in named if weight.requires_grad}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._restored = saved
