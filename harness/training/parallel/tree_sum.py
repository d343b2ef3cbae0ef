"""The sum of K vectors, with the same bits whichever ranks hold them.

Neighbours are added in pairs, as in a binary tree. A rank adds up the subtrees that it holds whole, so it keeps about
2 log K vectors at most. Then each rank finishes the tree for one slice of the vector, which moves as many bytes as an
all-reduce does.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.data import order
from harness.runtime.ranks import Ranks


class _Subtree(NamedTuple):
    first: int
    leaves: int
    total: Any


def _push(stack: list[_Subtree], new: _Subtree) -> None:
    while stack and stack[-1].leaves == new.leaves and stack[-1].first % (2 * new.leaves) == 0:
        left = stack.pop()
        new = _Subtree(left.first, 2 * new.leaves, None if new.total is None else left.total.add_(new.total))
    stack.append(new)


def _outline(numbers: range) -> list[_Subtree]:
    stack: list[_Subtree] = []
    for number in numbers:
        _push(stack, _Subtree(number, 1, None))
    return stack


class TreeSum:
    def __init__(self, count: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._outlines = [_outline(order.virtual_ranks_of(rank, ranks.size, count)) for rank in range(ranks.size)]
        self._stack: list[_Subtree] = []

    def add(self, number: int, vector: Tensor) -> None:
        """In order. The vector's length is a multiple of the number of ranks, and it is overwritten."""
        _push(self._stack, _Subtree(number, 1, vector))

    def total(self) -> Tensor:
        mine, self._stack = self._stack, []
        if self._ranks.size == 1:
            return _folded(mine)
        whole = mine[0].total
        dist.all_gather(list(whole.chunk(self._ranks.size)), _folded(self._exchanged(mine)))
        return whole

    def _exchanged(self, mine: list[_Subtree]) -> list[_Subtree]:
        """This rank's slice of every rank's subtrees, added up as far as they pair."""
        like, size = mine[0].total, self._ranks.size
        length, found = len(like) // size, []
        for index in range(max(map(len, self._outlines))):
            coming = [length * (index < len(outline)) for outline in self._outlines]
            going = mine[index].total if index < len(mine) else like[:0]
            dist.all_to_all_single(received := like.new_empty(sum(coming)), going, coming, [len(going) // size] * size)
            pairs = zip(self._outlines, received.split(coming), strict=True)
            found += [outline[index]._replace(total=part) for outline, part in pairs if len(part)]
        stack: list[_Subtree] = []
        for one in sorted(found, key=lambda one: one.first):
            _push(stack, one)
        return stack


def _folded(stack: list[_Subtree]) -> Tensor:
    total: torch.Tensor = stack[-1].total
    for one in reversed(stack[:-1]):
        total = one.total.add_(total)
    return total
