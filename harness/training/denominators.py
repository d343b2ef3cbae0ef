"""This module makes a mean over tokens, or with class weights, come out the same however a batch is split.

Each micro-batch's loss is a mean over its own labels, so it has to count by their number, not by its samples'. The
total is known only after the last forward pass. So each loss is scaled against the first, and the gradients are
corrected at the end. Where all micro-batches count alike, every factor is exactly 1 and no bit changes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness.checkpoint import shards
from harness.runtime import torch_private
from harness.runtime.ranks import Ranks


class Denominators:
    """This class weights the micro-batches of one update by the number of labels that each loss is a mean over."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._reference: Tensor | None = None  # labels per sample in the first micro-batch; the same on all ranks
        self._sums: dict[str, Tensor] = {}

    def factor(self, denominator: Tensor, samples: int, weight: float) -> Tensor:
        """Return what to multiply a micro-batch's loss by, besides `weight`, which is its share of the samples."""
        per_sample = denominator.detach().float().reshape(()) / samples
        if self._reference is None:
            largest = self._ranks.all_reduce({"": per_sample}, torch.distributed.ReduceOp.MAX)[""]
            self._reference = torch.where(largest > 0, largest, 1.0)
        factor = per_sample / self._reference
        for key, part in {"by samples": torch.ones_like(factor) * weight, "by labels": factor * weight}.items():
            self._sums[key] = self._sums[key] + part if key in self._sums else part
        return factor

    def correct(self, parameters: Iterable[Tensor]) -> Tensor | None:
        """Rescale the gradients to the whole batch's mean, and return that factor for the logged loss.

        Return None if no micro-batch had a denominator.
        """
        if not self._sums:
            return None
        sums = self._ranks.all_reduce(self._sums)
        factor = sums["by samples"] / sums["by labels"]
        if gradients := [shards.local(parameter.grad) for parameter in parameters if parameter.grad is not None]:
            torch_private.multiply_all(gradients, factor)
        return factor
