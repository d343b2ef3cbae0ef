"""This module has Muon in a form that suits convolutional networks. `torch.optim.Muon` takes no filters or biases."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, which lift small singular values fastest


def orthogonalized(matrix: Tensor, iterations: int) -> Tensor:
    """Return a matrix with the same singular vectors and singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T, iterations).T.contiguous()
    first, third, fifth = _QUINTIC
    estimate = matrix.float() / matrix.norm().clamp(min=1e-30)
    for _ in range(iterations):
        gram = estimate @ estimate.T
        estimate = torch.addmm(estimate, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), estimate, beta=first)
    return estimate.to(matrix.dtype)


class Muon(torch.optim.Optimizer):
    """This optimizer is SGD with Nesterov momentum that orthogonalizes the update of each matrix or bank of filters.

    Vectors get the plain update. `iterations` counts the Newton-Schulz steps. With `renormalize`, an orthogonalized
    weight is first scaled so that its rows have a norm of 1 on average.
    """

    # This has most of the step's kernels and none of its changing numbers, so trainer.cuda_graph replays it.
    orthogonalized: Callable[[Tensor, int], Tensor] = staticmethod(orthogonalized)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float,
        weight_decay: float,
        orthogonalize: bool,
        iterations: int,
        renormalize: bool,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "orthogonalize": orthogonalize}
        super().__init__(params, {**defaults, "iterations": iterations, "renormalize": renormalize})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
                update = weight.grad.add(velocity, alpha=group["momentum"])
                if group["orthogonalize"] and weight.dim() > 1:
                    matrix = update.reshape(len(weight), -1)
                    update = self.orthogonalized(matrix, group["iterations"]).view(weight.shape)
                    if group["renormalize"]:
                        weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"])
