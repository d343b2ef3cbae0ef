"""Compute what a GPU's kernel would, for kernels that add in no fixed order and so are refused under determinism.

A form takes its kernel's arguments, and gives its values up to rounding. Nearly all of them are gradients, since the
forward kernels of pooling, padding and resizing repeat their bits. No form makes the host wait for the device, except
once for each shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

_NO_REDUCTION = 0
_MEAN = 1
_SHAPES_REMEMBERED = 256
_NEGLIGIBLE = 1e-9  # a weight that is only what rounding has left of zero


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


# The loss over pixels or tokens


def _nll_loss(
    scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the total weight, by adding up the pixels' losses, which the device does not refuse."""
    dtype = _sum_dtype(scores)
    losses, _ = aten.nll_loss2d_forward(scores, labels, weight, _NO_REDUCTION, ignored)
    labels = labels.long()
    counted = labels != ignored
    if weight is None:
        total_weight = counted.sum().to(dtype)
    else:
        weights = weight.index_select(0, (labels * counted).flatten())
        total_weight = (weights * counted.flatten()).sum(dtype=dtype)
    loss = losses.sum(dtype=dtype)
    if reduction == _MEAN:
        loss = loss / total_weight
    return loss.to(scores.dtype), total_weight.to(scores.dtype)


# Gradients of max pooling


def _max_pool_gradient(axes: int, gradient: Tensor, inputs: Tensor, *arguments: Any) -> Tensor:
    """Add each output's gradient to the input that was largest. PyTorch has a deterministic `scatter_add_`."""
    winners = arguments[-1].flatten(-axes)
    flat_shape = (*inputs.shape[:-axes], math.prod(inputs.shape[-axes:]))
    sums = gradient.new_zeros(flat_shape, dtype=_sum_dtype(gradient))
    return sums.scatter_add_(-1, winners, gradient.flatten(-axes).to(sums.dtype)).view(inputs.shape)


# Gradients of the operators that are linear, and act on each axis by itself


class _Axis(NamedTuple):
    """An _Axis describes what an operator does along one axis."""

    gradient_of: Callable[..., Tensor]  # takes the gradients of some rows of outputs, `inputs` and `settings`
    inputs: int
    outputs: int
    reach: int  # the outputs that read one input lie within this many neighbours
    settings: tuple[Any, ...] = ()


@cache  # which never lets go of a result, since a CUDA graph may go on reading it
def _readers(axis: _Axis, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the outputs that read each input, and the weights that they give it, with one row for each input.

    These are measured on the CPU's kernel, so that PyTorch's rules for windows and edges are not written twice. A comb
    of outputs that lie `reach` apart has at most one reader of each input. So the gradient of the comb is that reader's
    weight, and the gradient of the comb times each output's position tells which output it is.
    """
    positions = torch.arange(axis.outputs, dtype=torch.float64, device="cpu")
    spacing = min(axis.reach, axis.outputs)
    measured = []
    for first in range(spacing):
        comb = (positions % spacing == first).double()
        measured.append(axis.gradient_of(torch.stack([comb, comb * positions])[None], axis.inputs, *axis.settings))
    weights, moments = torch.cat(measured).permute(1, 2, 0)
    reads = weights.abs() > _NEGLIGIBLE
    readers = torch.where(reads, moments / weights, 0).round().long()
    columns = reads.byte().argsort(dim=1, descending=True, stable=True)[:, : int(reads.sum(1).max())]
    return readers.gather(1, columns).to(device), (weights * reads).gather(1, columns).to(dtype).to(device)


def _gathered(gradient: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """Return the inputs' gradient. Each input collects from its readers, where the kernel has them all add to it."""
    for dim, axis in enumerate(axes, gradient.dim() - len(axes)):
        readers, weights = _readers(axis, gradient.device, _sum_dtype(gradient))
        later_dims = [1] * (gradient.dim() - dim - 1)
        collected = gradient.index_select(dim, readers.flatten()).unflatten(dim, readers.shape)
        gradient = (collected * weights.view(*weights.shape, *later_dims)).sum(dim + 1)
    return gradient


def _sizes(count: int, input_shape: Sequence[int], gradient: Tensor) -> list[tuple[int, int]]:
    """Return the numbers of inputs and outputs along each of the last `count` axes."""
    return list(zip(input_shape[-count:], gradient.shape[-count:], strict=True))


def _adaptive_rows(rows: Tensor, inputs: int) -> Tensor:
    return aten._adaptive_avg_pool2d_backward(rows[:, :, None], rows.new_zeros(1, 2, 1, inputs))[:, :, 0]


def _adaptive_pool_gradient(count: int, gradient: Tensor, inputs: Tensor) -> Tensor:
    sizes = _sizes(count, inputs.shape, gradient)
    return _gathered(gradient, [_Axis(_adaptive_rows, old, new, math.ceil(new / old) + 2) for old, new in sizes])


def _pooled_rows(rows: Tensor, inputs: int, window: int, stride: int, padding: int, *rules: Any) -> Tensor:
    settings = [1, 1, window], [1, 1, stride], [0, 0, padding], *rules
    return aten.avg_pool3d_backward(rows[:, :, None, None], rows.new_zeros(1, 2, 1, 1, inputs), *settings)[:, :, 0, 0]


def _average_pool_gradient(
    gradient: Tensor,
    inputs: Tensor,
    windows: list[int],
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    axes = []
    for number, (old, new) in enumerate(_sizes(3, inputs.shape, gradient)):
        # A list of one value stands for all three axes.
        window, stride, padding = (given[number % len(given)] for given in (windows, strides or windows, paddings))
        own_divisor = 1 if divisor and number else divisor
        settings = window, stride, padding, ceil_mode, counts_padding, own_divisor
        axes.append(_Axis(_pooled_rows, old, new, window, settings))
    return _gathered(gradient, axes)


@cache  # for good, as that of `_readers` is
def _padding_sources(mode: str, inputs: int, margins: tuple[int, int], device: torch.device) -> Tensor:
    """Return the input that each padded output copies, which is what padding the inputs' own positions gives."""
    positions = torch.arange(inputs, dtype=torch.float64, device="cpu")
    return torch.nn.functional.pad(positions[None], margins, mode)[0].long().to(device)


def _padding_gradient(mode: str, gradient: Tensor, inputs: Tensor, padding: list[int]) -> Tensor:
    """Add each output's gradient to the input that it copies. PyTorch has a deterministic `index_add_`."""
    gradient = gradient.to(_sum_dtype(gradient))
    for number, margins in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = gradient.dim() - 1 - number  # PyTorch lists the last axis first
        sources = _padding_sources(mode, inputs.shape[dim], margins, gradient.device)
        shape = [*gradient.shape[:dim], inputs.shape[dim], *gradient.shape[dim + 1 :]]
        gradient = gradient.new_zeros(shape).index_add_(dim, sources, gradient)
    return gradient


def _resized_rows(rows: Tensor, inputs: int, kernel_2d: Any, align_corners: bool, scale: float | None) -> Tensor:
    return kernel_2d(rows[:, :, None], [1, rows.shape[-1]], [1, 2, 1, inputs], align_corners, None, scale)[:, :, 0]


def _resizing_gradient(
    kernel_2d: Any, gradient: Tensor, size: list[int], input_shape: list[int], align_corners: bool, *scales: float
) -> Tensor:
    axes = []
    for number, (old, new) in enumerate(_sizes(len(size), input_shape, gradient)):
        scale = scales[number] if number < len(scales) else None  # the dispatcher leaves out trailing defaults
        reach = 8 * math.ceil((new + 1) / old) + 2  # a cubic spans four inputs, and aligned corners up to double that
        axes.append(_Axis(_resized_rows, old, new, reach, (kernel_2d, align_corners, scale)))
    return _gathered(gradient, axes)


# The table of forms


class _Outline(NamedTuple):
    """An _Outline is a tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _hashable(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return _Outline(argument.shape, argument.stride(), argument.dtype)
    return tuple(argument) if isinstance(argument, list) else argument


@lru_cache(_SHAPES_REMEMBERED)
def _result_strides(name: str, *arguments: Any) -> tuple[int, ...] | None:
    """Return the strides that PyTorch predicts for a kernel's result, or None if it has no prediction."""
    without_values = [
        torch.empty_strided(part.shape, part.strides, dtype=part.dtype, device="meta")
        if isinstance(part, _Outline)
        else part
        for part in arguments
    ]
    try:
        return getattr(aten, name).default(*without_values).stride()
    except NotImplementedError:
        return None


def _as_from_kernel(name: str, form: Callable[..., Tensor], gradient: Tensor, *arguments: Any) -> Tensor:
    """Return a gradient's form with the kernel's dtype and strides. Compiled code relies on both."""
    values = form(gradient, *arguments)
    strides = _result_strides(name, *map(_hashable, (gradient, *arguments))) or values.stride()
    if values.dtype == gradient.dtype and values.stride() == strides:
        return values
    return gradient.new_empty_strided(values.shape, strides).copy_(values)


_GRADIENTS: dict[str, Callable[..., Tensor]] = {
    "_adaptive_avg_pool2d_backward": partial(_adaptive_pool_gradient, 2),
    "_adaptive_avg_pool3d_backward": partial(_adaptive_pool_gradient, 3),
    "avg_pool3d_backward": _average_pool_gradient,
    "adaptive_max_pool2d_backward": partial(_max_pool_gradient, 2),
    "adaptive_max_pool3d_backward": partial(_max_pool_gradient, 3),
    "fractional_max_pool2d_backward": partial(_max_pool_gradient, 2),
    "fractional_max_pool3d_backward": partial(_max_pool_gradient, 3),
    "max_pool3d_with_indices_backward": partial(_max_pool_gradient, 3),
    "reflection_pad1d_backward": partial(_padding_gradient, "reflect"),
    "reflection_pad2d_backward": partial(_padding_gradient, "reflect"),
    "reflection_pad3d_backward": partial(_padding_gradient, "reflect"),
    "replication_pad1d_backward": partial(_padding_gradient, "replicate"),
    "replication_pad2d_backward": partial(_padding_gradient, "replicate"),
    "replication_pad3d_backward": partial(_padding_gradient, "replicate"),
    "upsample_linear1d_backward": partial(_resizing_gradient, aten.upsample_bilinear2d_backward),
    "upsample_bilinear2d_backward": partial(_resizing_gradient, aten.upsample_bilinear2d_backward),
    "upsample_trilinear3d_backward": partial(_resizing_gradient, aten.upsample_bilinear2d_backward),
    "upsample_bicubic2d_backward": partial(_resizing_gradient, aten.upsample_bicubic2d_backward),
    "_upsample_bilinear2d_aa_backward": partial(_resizing_gradient, aten._upsample_bilinear2d_aa_backward),
    "_upsample_bicubic2d_aa_backward": partial(_resizing_gradient, aten._upsample_bicubic2d_aa_backward),
}

# By the name of the ATen operator.
FORMS: dict[str, Callable[..., Any]] = {
    "nll_loss2d_forward": _nll_loss,
    **{name: partial(_as_from_kernel, name, form) for name, form in _GRADIENTS.items()},
}
