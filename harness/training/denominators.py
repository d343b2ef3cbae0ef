"""A mean over tokens, or with class weights, that is the same however a batch is split.

Each micro-batch's loss is a mean over its own labels, so it has to count by their number, not by its samples'. That
number is known only after the forward pass. So each is scaled against the first, and the gradients are corrected at
the end. Where all count alike, every factor is exactly 1 and no bit changes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness.checkpoint import shards
from harness.runtime import torch_private
from harness.runtime.ranks import Ranks


class Denominators:
    """For the micro-batches of one update."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._first: Tensor | None = None
        self._sums: dict[str, Tensor] = {}

    def factor(self, denominator: Tensor, samples: int, weight: float) -> Tensor:
        """What to multiply a micro-batch's loss by, on top of `weight`, its share of the batch's samples."""
        per_sample = denominator.detach().float().reshape(()) / samples
        if self._first is None:
            largest = self._ranks.all_reduce({"": per_sample}, torch.distributed.ReduceOp.MAX)[""]
            self._first = torch.where(largest > 0, largest, 1.0)
        factor = per_sample / self._first
        for key, part in {"by samples": torch.ones_like(factor) * weight, "by labels": factor * weight}.items():
            self._sums[key] = self._sums[key] + part if key in self._sums else part
        return factor

    def correct(self, parameters: Iterable[Tensor]) -> Tensor | None:
        """Scale the gradients. Gives the factor, which is for the logged loss too."""
        if not self._sums:
            return None
        sums = self._ranks.all_reduce(self._sums)
        factor = sums["by samples"] / sums["by labels"]
        if gradients := [shards.local(one.grad) for one in parameters if one.grad is not None]:
            torch_private.multiply_all(gradients, factor)
        return factor
