"""This module sums K vectors with the same bits, whichever ranks hold them.

Neighbours are added in pairs, as in a binary tree. A rank adds up the subtrees that it holds whole, so it keeps about
2 log K vectors at most. Then each rank finishes the tree for one slice of the vector, which moves as many bytes as an
all-reduce does.
"""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from harness.data import order
from harness.runtime.ranks import Ranks


class _Subtree(NamedTuple):
    """This record holds the sum of `leaves` consecutive vectors, starting with the one numbered `first`."""

    first: int
    leaves: int  # a power of two
    total: Any  # None in an outline


def _push(stack: list[_Subtree], new: _Subtree) -> None:
    """Append a subtree, merging it with its left sibling for as long as that is on top of the stack."""
    while stack and stack[-1].leaves == new.leaves and stack[-1].first % (2 * new.leaves) == 0:
        left = stack.pop()
        total = None if new.total is None else left.total.add_(new.total)
        new = _Subtree(left.first, 2 * new.leaves, total)
    stack.append(new)


def _outline(numbers: range) -> list[_Subtree]:
    """Return the subtrees, without their sums, that a rank ends up with if it holds the vectors with these numbers."""
    stack: list[_Subtree] = []
    for number in numbers:
        _push(stack, _Subtree(number, 1, None))
    return stack


class TreeSum:
    """This class sums `count` vectors, of which each rank adds those of its own virtual ranks."""

    def __init__(self, count: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._outlines = [_outline(order.virtual_ranks_of(rank, ranks.size, count)) for rank in range(ranks.size)]
        self._stack: list[_Subtree] = []

    def add(self, number: int, vector: Tensor) -> None:
        """Add this rank's next vector, which may be overwritten. The number of ranks must divide its length."""
        _push(self._stack, _Subtree(number, 1, vector))

    def total(self) -> Tensor:
        """Return the sum of all ranks' vectors, and start a new sum. Every rank must call this."""
        own = self._stack
        self._stack = []
        if self._ranks.size == 1:
            return _folded(own)
        whole = own[0].total  # its memory is reused for the result
        dist.all_gather(list(whole.chunk(self._ranks.size)), _folded(self._exchanged(own)))
        return whole

    def _exchanged(self, own: list[_Subtree]) -> list[_Subtree]:
        """Cut each of this rank's partial sums into one slice for each rank, and exchange the slices all-to-all.

        Return this rank's slice of every subtree, with siblings added in the tree's order. All ranks must call this.
        """
        template = own[0].total
        rank_count = self._ranks.size
        slice_length = len(template) // rank_count
        slices = []
        for index in range(max(map(len, self._outlines))):
            incoming_lengths = [slice_length if index < len(outline) else 0 for outline in self._outlines]
            outgoing = own[index].total if index < len(own) else template[:0]
            received = template.new_empty(sum(incoming_lengths))
            dist.all_to_all_single(received, outgoing, incoming_lengths, [len(outgoing) // rank_count] * rank_count)
            pairs = zip(self._outlines, received.split(incoming_lengths), strict=True)
            slices += [outline[index]._replace(total=part) for outline, part in pairs if len(part)]
        stack: list[_Subtree] = []
        for subtree in sorted(slices, key=lambda subtree: subtree.first):
            _push(stack, subtree)
        return stack


def _folded(stack: list[_Subtree]) -> Tensor:
    """Add up, from right to left, the unequal subtrees that remain when K is no power of two."""
    total: Tensor = stack[-1].total
    for subtree in reversed(stack[:-1]):
        total = subtree.total.add_(total)
    return total
