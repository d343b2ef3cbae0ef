"""`StepMarks` are cheap notes on a model, which show whether it is still as a step left it."""

import itertools

import torch
import xxhash
from torch import nn

from harness.checkpoint import shards
from harness.runtime import torch_private

SAMPLED_VALUES = 16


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
        self._changes = torch_private.count_changes(self._tensors)

    def tensors_changed(self) -> bool:
        """Return whether any parameter or buffer has been written to since the last mark."""
        return self._modes is not None and torch_private.count_changes(self._tensors) != self._changes

    def put_back_modes(self) -> list[bool]:
        """Give each module the mode that it had at the last mark, and return the modes that they had until now."""
        current = [module.training for module in self._modules]
        self.set_modes(self._modes or current)
        return current

    def set_modes(self, modes: list[bool]) -> None:
        """Put each module into training mode or eval mode, as listed."""
        for module, mode in zip(self._modules, modes, strict=True):
            module.training = mode

    def model_digest(self) -> int | None:
        """Return a hash of a few values of each parameter and buffer, short enough for a float to hold exactly."""
        own_tensors = (itertools.chain(module.parameters(False), module.buffers(False)) for module in self._modules)
        samples = [sample for tensors in own_tensors for sample in map(sample_of, tensors) if sample is not None]
        if not samples:
            return None
        values = torch.cat([sample.to(samples[0].device, torch.float32) for sample in samples])
        return xxhash.xxh3_64_intdigest(values.cpu().numpy().tobytes()) >> 12


def sample_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a tensor's first few values without copying it, or None if it has no plain real values."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or tensor.is_quantized or tensor.is_complex():
        return None
    values = shards.local(tensor.detach())
    while values.dim() > 1 and len(values):
        values = values[0]
    return values.reshape(-1)[:SAMPLED_VALUES]
