"""This module implements `trainer.activation_checkpointing`: blocks drop their activations, and run again in backward.

The second run must give what the first gave, and leave no trace. `torch.utils.checkpoint` sees to that for PyTorch's
generators. This adds NumPy's and Python's, and the block's buffers, such as BatchNorm's running statistics.
"""

import contextlib
import fnmatch
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.runtime import console, torch_private
from harness.runtime.errors import InputError


def apply(model: nn.Module, patterns: list[str]) -> None:
    """Have the blocks that the patterns name recomputed. The model's modules and keys stay as they are."""
    for block in _blocks(model, patterns):
        block.forward = _recomputing(block, block.forward)


def _blocks(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Return the outermost modules that match. A ModuleList or ModuleDict is never called, and stands for its items."""
    modules = dict(model.named_modules())
    del modules[""]
    matched: set[str] = set()
    for pattern in patterns:
        names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            nearest = sorted(modules, key=lambda name: name.count("."))
            raise InputError(
                f"trainer.activation_checkpointing names {pattern}, which is no module. "
                f"There are: {console.some(nearest, 30)}."
            )
        matched.update(names)
    blocks: dict[str, nn.Module] = {}
    for name, module in modules.items():  # parents come first
        if name not in matched or any(name.startswith(f"{outer}.") for outer in blocks):
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            matched.update(f"{name}.{key}" for key, _ in module.named_children())
        else:
            blocks[name] = module
    return list(blocks.values())


def _recomputing(block: nn.Module, plain: Callable[..., Any]) -> Callable[..., Any]:
    """Return a forward method that calls `plain`, and has backward call it again."""
    tables = [torch_private.buffer_table(module) for module in block.modules()]

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*arguments, **keywords)
        if torch.compiler.is_compiling():  # the compiler recomputes within its graph, which has no side effects
            return checkpoint(plain, *arguments, use_reentrant=False, **keywords)
        before = _Moment(tables)
        has_run = False

        def run(keywords: dict[str, Any], *arguments: Any) -> Any:
            nonlocal has_run
            with before.revisited() if has_run else contextlib.nullcontext():
                has_run = True
                return plain(*arguments, **keywords)

        return checkpoint(run, keywords, *arguments, use_reentrant=False)

    return forward


class _Moment:
    """A `_Moment` holds a block's buffers and the host's other generators, as they were before a forward pass."""

    def __init__(self, tables: list[dict[str, Any]]) -> None:
        self._buffers = [(table, _copied(table)) for table in tables if table]
        self._numpy = np.random.get_state()
        self._python = random.getstate()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to this moment for the with-block, and discard whatever that changes."""
        with contextlib.ExitStack() as undo:
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(random.setstate, random.getstate())
            np.random.set_state(self._numpy)
            random.setstate(self._python)
            for table, buffers in self._buffers:
                undo.callback(table.update, dict(table))
                table.update(_copied(buffers))
            yield


def _copied(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: None if buffer is None else buffer.detach().clone() for name, buffer in buffers.items()}
