"""This module keeps an exponential moving average (EMA) of a model's weights, for `trainer.ema`.

The average lives in a second copy of the model, with the model's own dtypes, so it is evaluated, exported and loaded
like the model itself. In bf16 or fp16 a step of a thousandth would round to nothing. So for such parameters the true
average is kept in fp32, and the copy holds its rounded value.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from harness.checkpoint import shards
from harness.runtime import torch_private
from harness.training.tasks import TaskModule

FP32_ENTRY = "ema_fp32"  # the name under which checkpoints hold the fp32 averages, if there are any


def fp32_averages(averaged: nn.Module, model: nn.Module) -> nn.Module | None:
    """Return fp32 copies of the averaged weights that `model` trains in half precision, or None if it has none.

    They are the buffers of a new module, under the weights' own names, so a checkpoint can shard and restore them.
    """
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    root = nn.Module()
    for name, parameter in averaged.named_parameters():
        if name not in trained or parameter.dtype not in (torch.bfloat16, torch.float16):
            continue
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.register_buffer(last, parameter.detach().float())
    return root if list(root.buffers()) else None


class Ema:
    """This class moves the averaged copy of a model towards the model after each step."""

    def __init__(self, averaged: TaskModule, model: nn.Module, decay: float, in_fp32: nn.Module | None) -> None:
        """`in_fp32` is the result of `fp32_averages`."""
        self.averaged = averaged
        self._model = model
        self._step_size = 1 - decay
        self._in_fp32 = in_fp32

    @torch.no_grad()
    def update(self) -> None:
        """Average the model's parameters in, and copy its buffers as they are."""
        live = self._model.state_dict()  # under IPEX, only this has the plain shapes
        live = dict(self._model.named_parameters()) | live  # a state_dict hook may have renamed them
        self._average_parameters(live)
        self._copy_buffers(live)

    def _average_parameters(self, live: dict[str, Tensor]) -> None:
        parameters = {name: shards.local(weight) for name, weight in self.averaged.model.named_parameters()}
        if self._in_fp32 is not None:
            precise = {name: shards.local(average) for name, average in self._in_fp32.named_buffers()}
            targets = [shards.local(live[name]).float() for name in precise]
            torch_private.lerp_all(list(precise.values()), targets, self._step_size)
            rounded = [parameters.pop(name) for name in precise]
            torch_private.copy_all(rounded, list(precise.values()))
        if parameters:
            targets = [shards.local(live[name]) for name in parameters]
            torch_private.lerp_all(list(parameters.values()), targets, self._step_size)

    def _copy_buffers(self, live: dict[str, Tensor]) -> None:
        """Copy the model's persistent buffers, including any that are new or have changed their shape."""
        buffers = dict(self.averaged.model.named_buffers())
        names_by_dtype = defaultdict(list)  # a list of mixed dtypes would be copied one tensor at a time
        for name, buffer in self._model.named_buffers():
            if name not in live:
                continue
            if name in buffers and buffers[name].shape == buffer.shape:
                names_by_dtype[buffer.dtype].append(name)
            else:
                owner, _, last = name.rpartition(".")
                self.averaged.model.get_submodule(owner).register_buffer(last, buffer.clone())
        for names in names_by_dtype.values():
            torch_private.copy_all([buffers[name] for name in names], [live[name] for name in names])
