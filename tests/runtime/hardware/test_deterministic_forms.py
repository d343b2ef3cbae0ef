"""Each form is held against the CPU's own kernel, for the very calls that PyTorch's layers make."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from harness.runtime.hardware.deterministic_forms import FORMS

SIZES = [(1, 7), (2, 7), (7, 7), (14, 7), (13, 6), (5, 3), (3, 40), (37, 2)]  # of an axis, before and after


def calls_of(layer, inputs):
    """Return each kernel call that has a form, in a forward and a backward pass, with the kernel's result."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **(options or {}))
            if operator.overloadpacket.__name__ in FORMS:
                calls.append((operator, arguments, result))
            return result

    with Recorder():
        outputs = layer(inputs.requires_grad_())
        outputs.backward(torch.randn_like(outputs))
    assert calls
    return calls


def cases():
    """Yield layers, each with the shape of an input."""
    for (old, new), (old_2, new_2) in zip(SIZES, SIZES[3:] + SIZES[:3], strict=True):
        for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
            yield partial(pool, output_size=(new, new_2)), (2, 3, old, old_2)
            yield partial(pool, output_size=(new, None)), (3, old, old_2)
        yield partial(F.adaptive_avg_pool1d, output_size=new), (2, 3, old)
        for pool in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d):
            yield partial(pool, output_size=(new, 2, new_2)), (1, 2, old, 3, old_2)
        for aligned in (False, True):
            resize = partial(F.interpolate, align_corners=aligned)
            yield partial(resize, size=new, mode="linear"), (2, 3, old)
            yield partial(resize, size=(new, 4, new_2), mode="trilinear"), (1, 2, old, 3, old_2)
            for mode, smooth in itertools.product(("bilinear", "bicubic"), (False, True)):
                yield partial(resize, size=(new, new_2), mode=mode, antialias=smooth), (2, 3, old, old_2)
    for mode, smooth in itertools.product(("bilinear", "bicubic"), (False, True)):
        yield partial(F.interpolate, scale_factor=(2.7, 0.45), mode=mode, antialias=smooth), (1, 2, 5, 11)
    for mode, padding in itertools.product(("reflect", "replicate"), [(3, 3), (0, 2, 3, 1), (-1, 2, 1, 1, 2, 0)]):
        yield partial(F.pad, pad=padding, mode=mode), (2, 3, *(9, 5, 4)[-len(padding) // 2 :])
    yield partial(F.pad, pad=(2048, 2048), mode="reflect"), (1, 441_000)  # as torch.stft pads ten seconds of sound
    for ceil, counts, divisor in itertools.product((False, True), (False, True), (None, 5)):
        rules = {"ceil_mode": ceil, "count_include_pad": counts, "divisor_override": divisor}
        yield (
            partial(F.avg_pool3d, kernel_size=(3, 2, 4), stride=(2, 3, 1), padding=(1, 0, 2), **rules),
            (1, 2, 6, 7, 5),
        )
    yield partial(F.avg_pool3d, kernel_size=2), (2, 5, 4, 7)
    yield partial(F.max_pool3d, kernel_size=3, stride=2, padding=1), (1, 2, 5, 6, 7)
    yield partial(F.fractional_max_pool2d, kernel_size=3, output_size=5), (2, 3, 9, 8)
    yield partial(F.fractional_max_pool3d, kernel_size=2, output_size=3), (1, 2, 5, 6, 7)


def test_every_gradient_has_its_kernels_values():
    torch.manual_seed(0)
    met = set()
    for layer, shape in cases():
        for operator, arguments, expected in calls_of(layer, torch.randn(shape, dtype=torch.float64)):
            met.add(name := operator.overloadpacket.__name__)
            with torch.no_grad():  # some of the CPU's kernels hold their weights in float32
                torch.testing.assert_close(FORMS[name](*arguments), expected, atol=1e-7, rtol=1e-7, msg=f"{layer}")
    assert met == FORMS.keys() - {"nll_loss2d_forward"}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_a_gradient_is_summed_in_fp32_and_has_the_kernels_dtype_and_strides(pool, layout):
    inputs = torch.randn(2, 3, 2, 3).to(torch.bfloat16, memory_format=layout)
    ((operator, (gradient, *rest), expected),) = calls_of(partial(pool, output_size=30), inputs)
    with torch.no_grad():
        result = FORMS[operator.overloadpacket.__name__](gradient, *rest)
        exact = operator(gradient.double(), rest[0].double(), *rest[1:])
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    torch.testing.assert_close(result.double(), exact, atol=1e-5, rtol=2**-8)


@pytest.mark.parametrize("ignored", [-100, 255, 1])
@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (2, 4, 6), (1, 4, 2, 3, 2)])
def test_the_loss_over_pixels_has_its_kernels_value_and_total_weight(shape, ignored):
    torch.manual_seed(0)
    labels = torch.randint(4, (shape[0], *shape[2:]))
    some = labels.masked_fill(labels == 2, ignored)
    none = torch.full_like(labels, ignored)  # whose mean is NaN
    for target, weight, reduction in itertools.product((some, none), (None, torch.rand(4)), ("mean", "sum")):
        loss = partial(F.cross_entropy, target=target, weight=weight, ignore_index=ignored, reduction=reduction)
        ((_, arguments, expected),) = calls_of(loss, torch.randn(shape))
        with torch.no_grad():
            torch.testing.assert_close(FORMS["nll_loss2d_forward"](*arguments), expected, equal_nan=True)
