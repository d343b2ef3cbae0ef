"""The kernels that CUDA refuses under deterministic algorithms in any of torch 2.8 to 2.14, named as in its errors.

They are those in the docstring of `torch.use_deterministic_algorithms`, and their siblings that it leaves out.
"""

import warnings

import torch

aten = torch.ops.aten

KERNELS = {
    aten._adaptive_avg_pool2d_backward.default: "adaptive_avg_pool2d_backward_cuda",
    aten._adaptive_avg_pool3d_backward.default: "adaptive_avg_pool3d_backward_cuda",
    aten.avg_pool3d_backward.default: "avg_pool3d_backward_cuda",
    aten.adaptive_max_pool2d_backward.default: "adaptive_max_pool2d_backward_cuda",
    aten.adaptive_max_pool3d_backward.default: "adaptive_max_pool3d_backward_cuda",
    aten.fractional_max_pool2d_backward.default: "fractional_max_pool2d_backward_cuda",
    aten.fractional_max_pool3d_backward.default: "fractional_max_pool3d_backward_cuda",
    aten.max_pool3d_with_indices_backward.default: "max_pool3d_with_indices_backward_cuda",
    aten.max_unpool2d.default: "max_unpooling2d_forward_out",
    aten.max_unpool3d.default: "max_unpooling3d_forward_out",
    aten.reflection_pad1d_backward.default: "reflection_pad1d_backward_out_cuda",
    aten.reflection_pad2d_backward.default: "reflection_pad2d_backward_cuda",
    aten.reflection_pad3d_backward.default: "reflection_pad3d_backward_out_cuda",
    aten.replication_pad1d_backward.default: "replication_pad1d_backward_cuda",
    aten.replication_pad2d_backward.default: "replication_pad2d_backward_cuda",
    aten.replication_pad3d_backward.default: "replication_pad3d_backward_cuda",
    aten.upsample_linear1d_backward.default: "upsample_linear1d_backward_out_cuda",
    aten.upsample_bilinear2d_backward.default: "upsample_bilinear2d_backward_out_cuda",
    aten.upsample_bicubic2d_backward.default: "upsample_bicubic2d_backward_out_cuda",
    aten.upsample_trilinear3d_backward.default: "upsample_trilinear3d_backward_out_cuda",
    aten._upsample_bilinear2d_aa_backward.default: "upsample_bilinear2d_aa_backward_out_cuda",
    aten._upsample_bicubic2d_aa_backward.default: "upsample_bicubic2d_aa_backward_out_cuda",
    aten.grid_sampler_2d_backward.default: "grid_sampler_2d_backward_cuda",
    aten.grid_sampler_3d_backward.default: "grid_sampler_3d_backward_cuda",
    aten._ctc_loss_backward.default: "ctc_loss_backward_gpu",
    aten.put_.default: "put_",
    aten.median.dim: "median CUDA with indices output",
    aten.kthvalue.default: "kthvalue CUDA",
    aten.histc.default: "_histc_cuda",
    aten.nll_loss2d_forward.default: "nll_loss2d_forward_out_cuda_template",
    aten._embedding_bag_backward.default: "embedding_bag_backward_cuda_max",
    aten.bincount.default: "_bincount_cuda",
    aten.scatter_reduce.two: "scatter_reduce_cuda_prod_",
}
_ONLY_IF = {
    aten.nll_loss2d_forward.default: lambda scores, labels, weight, reduction, ignored: reduction != 0,
    aten._embedding_bag_backward.default: lambda *arguments: arguments[8] == 2,  # the mode is max
    aten.bincount.default: lambda values, weights=None, minlength=0: weights is not None,
    aten.scatter_reduce.two: lambda *arguments, include_self=True: arguments[4] == "prod",
}


def check(operator, *arguments, **options):
    """Raise or warn as CUDA would for this call."""
    if operator not in KERNELS or not torch.are_deterministic_algorithms_enabled():
        return
    if operator in _ONLY_IF and not _ONLY_IF[operator](*arguments, **options):
        return
    text = f"{KERNELS[operator]} does not have a deterministic implementation, but you set "
    text += "'torch.use_deterministic_algorithms(True)'. You can turn off determinism just for this operation."
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(text)
    warnings.warn(text, stacklevel=1)


_libraries = []


def on_the_cpu():
    """Make the CPU's float32 kernels refuse as CUDA's do, since Inductor cannot compile for the simulated device."""
    from harness.runtime.hardware import refusals

    def refusing(operator):
        kernel = torch.library.get_kernel(operator, "CPU")

        def call(keys, *arguments, **options):
            if arguments[0].dtype == torch.float32:
                check(operator, *arguments, **options)
            return kernel.call_boxed(keys, *arguments, **options)

        return call

    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for operator in KERNELS:
            _libraries[0].impl(operator, refusing(operator), "CPU", with_keyset=True)
    refusals.intercept()
