"""Optimizers with `train()` and `eval()`, which step on one set of weights and are to be evaluated on another."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from harness.checkpoint import modules, optimizers


def has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class EvalWeights:
    """It is tracked, so that `export` and `eval` find those weights in each checkpoint."""

    def __init__(self, model: nn.Module, switching: Iterable[Any]) -> None:
        self._model, self._optimizers = model, list(switching)
        self._restored: dict[str, Any] | None = None

    def train(self) -> None:
        self._restored = None
        for optimizer in self._optimizers:
            optimizer.train()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """There and back is not exact in floating point, so the training weights are put back from a copy."""
        trained = [
            one for optimizer in self._optimizers for one in optimizers.parameters(optimizer) if one.requires_grad
        ]
        before = [one.detach().clone() for one in trained]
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
            return {modules.plain(name): one.detach().clone() for name, one in named if one.requires_grad}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._restored = saved
