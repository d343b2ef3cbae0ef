"""`StepMarks` tell whether the code after a loop has changed the model before its last step could be saved."""

import itertools

import torch
import xxhash
from torch import nn

from harness.checkpoint import shards

MOST_BUFFER_VALUES = 1 << 16  # larger buffers are masks and tables, which do not change


def _count_changes(tensors: list[torch.Tensor]) -> int:
    return sum([tensor._version for tensor in tensors])


class StepMarks:
    """StepMarks hold each module's mode and a count of the changes to its tensors, as they were at the last mark."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        own_tensors = (itertools.chain(module.parameters(False), module.buffers(False)) for module in modules)
        self._tensors = [tensor for tensors in own_tensors for tensor in tensors if not tensor.is_inference()]
        self._modes: list[bool] | None = None
        self._changes = 0

    def mark(self) -> None:
        """Note how things stand. This is cheap enough to do after every step."""
        self._modes = [module.training for module in self._modules]
        self._changes = _count_changes(self._tensors)

    def tensors_changed(self) -> bool:
        """Return whether any parameter or buffer has been written to since the last mark."""
        return self._modes is not None and _count_changes(self._tensors) != self._changes

    def put_back_modes(self) -> list[bool]:
        """Give each module the mode that it had at the last mark, and return the modes that they had until now."""
        current = [module.training for module in self._modules]
        self.set_modes(self._modes or current)
        return current

    def set_modes(self, modes: list[bool]) -> None:
        """Put each module into training mode or eval mode, as listed."""
        for module, mode in zip(self._modules, modes, strict=True):
            module.training = mode

    def buffer_digest(self) -> int | None:
        """Return a hash of the modules' small buffers that a float can hold exactly, or None if there are none."""
        buffers = [
            shards.local(buffer.detach()).flatten().float()
            for module in self._modules
            for buffer in module.buffers(recurse=False)
            if buffer.layout == torch.strided and buffer.numel() <= MOST_BUFFER_VALUES and not buffer.is_complex()
        ]
        if not buffers:
            return None
        values = torch.cat([buffer.to(buffers[0].device) for buffer in buffers])
        return xxhash.xxh3_64_intdigest(values.cpu().numpy().tobytes()) >> 12
