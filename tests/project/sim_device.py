"""A device named "sim", for tests. It computes on the CPU, and has the habits and the gaps of a real one.

It refuses to mix its tensors with the CPU's. A copy to pinned memory that does not block lands only when the host
next waits for the device. `counts` has its operators and those waits. With CUDA's profiles it refuses, under
deterministic algorithms, the kernels that CUDA refuses, and an embedding's bad index is a device-side assert: the next
wait raises, as does every call after that.

PyTorch sees an out-of-tree backend. Installing it changes the whole process, so only a command's own does.
"""

import collections
import dataclasses
import functools
import json
import os
import types
import weakref

import torch
from torch.optim.optimizer import _foreach_supported_types, register_optimizer_step_pre_hook
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import cuda_refusals

aten = torch.ops.aten
CROSSING = (aten.copy_.default, aten._to_copy.default, aten.index.Tensor)
SIZED_BY_VALUES = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)
LOW_PRECISION = ("conv2d", "linear", "matmul", "addmm", "mm", "bmm")
FULL_PRECISION = ("cross_entropy_loss", "mse_loss", "softplus")
# Python sees these operators ahead of the dispatcher's lower keys, which a real device's tensors pass through.
THROUGH_DISPATCHER = {
    *cuda_refusals.KERNELS,
    *(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, aten._ctc_loss.default),
}
LOWER_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.PrivateUse1)


@dataclasses.dataclass(frozen=True)
class Profile:
    name: str
    fp64: bool = True  # without it, fused kernels and arithmetic on doubles raise
    reports_fp64: bool = True  # MPS does not: it refuses float64 tensors, and its fused kernels work
    bf16: str = "native"  # or emulated, or absent
    streams: bool = True
    fused_unscales: bool = True
    like_cuda: bool = False


PROFILES = {
    "cuda": Profile("Simulated CUDA", like_cuda=True),
    "turing": Profile("Simulated CUDA before Ampere", bf16="emulated", like_cuda=True),
    "arc_b": Profile("Simulated Arc B-series"),
    "arc_a": Profile("Simulated Arc A-series", fp64=False),
    "mps": Profile("Simulated MPS", fp64=False, reports_fp64=False, streams=False),
    "old_mps": Profile("Simulated older MPS", bf16="absent", streams=False, fused_unscales=False),
}

profile = PROFILES["cuda"]
counts = collections.Counter()
_stream = torch.Generator()
_registered = []
_pinned = weakref.WeakSet()  # storages
_in_flight = []  # (target on the host, its values)
_asserts = {"queued": False, "triggered": False}


class OnSim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        shell = cls._make_wrapper_subclass(cls, real.shape, device="sim:0", **layout)
        shell.real_tensor = real
        return shell

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        if operator in THROUGH_DISPATCHER:
            return _dispatch(operator, *arguments, **(options or {}))
        return compute(operator, *arguments, **(options or {}))

    def __tensor_flatten__(self):
        return ["real_tensor"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnSim(parts["real_tensor"])

    def tolist(self):
        wait()
        return self.real_tensor.tolist()

    def __repr__(self):
        return f"OnSim({self.real_tensor})"


def wait(device=None):
    counts["waits"] += 1
    if _asserts["queued"]:
        _asserts["triggered"] = True
    _require_no_assert()
    while _in_flight:
        target, values = _in_flight.pop(0)
        target.copy_(values)


def _require_no_assert():
    if _asserts["triggered"]:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _asserting_embedding(table, indices, *rest):
    valid = indices.clamp(0, len(table) - 1)
    _asserts["queued"] |= not valid.equal(indices)
    return aten.embedding(table, valid, *rest)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """PyTorch asks each accelerator for this fused kernel, which the CPU lacks. Autograd differentiates its parts."""
    gates = from_input + from_hidden if input_bias is None else from_input + input_bias + from_hidden + hidden_bias
    let_in, forget, candidate, let_out = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + let_in.sigmoid() * candidate.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


def unwrapped(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return getattr(value, "real_tensor", value)


def _dispatch(operator, *arguments, **options):
    try:
        if operator.has_kernel_for_dispatch_key("BackendSelect"):
            return operator.redispatch(LOWER_KEYS, *arguments, **options)
        return _refuse_or_compute(operator, *arguments, **options)
    except RuntimeError as error:
        if torch._C._current_graph_task_id() < 0:
            raise
        # An exception from a kernel in the backward pass would abort the process, since it unwinds through a device
        # guard that is written in Python. So it is raised as that pass ends.
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_raise, error))
        return compute(operator, *arguments, **options)


def _raise(error):
    raise error


def _refuse_or_compute(operator, *arguments, **options):
    if profile.like_cuda:
        cuda_refusals.check(operator, *arguments, **options)
    return compute(operator, *arguments, **options)


def compute(operator, *arguments, **options):
    _require_no_assert()
    tensors = [one for one in tree_leaves((arguments, options)) if torch.is_tensor(one)]
    if operator not in CROSSING and any(one.is_cpu and one.dim() for one in tensors):
        raise RuntimeError(f"Expected one device for {operator}, but found at least two devices, sim:0 and cpu!")
    if not operator.is_view:
        counts["operators"] += 1
        counts[operator.overloadpacket.__name__] += 1
    if operator is aten.copy_.default:
        return _copy_from(arguments[1], arguments[0], *arguments[2:], **options)
    if operator in SIZED_BY_VALUES or options.get("device") == torch.device("cpu") or _masks(operator, tensors):
        wait()
    real_arguments, real_options = tree_map(unwrapped, (arguments, options))
    result = _kernel(operator)(*real_arguments, **real_options)
    _refuse_what_is_lacking(operator, tree_leaves(result))
    if options.get("device") == torch.device("cpu") or not operator._schema.returns:
        return result
    return return_and_correct_aliasing(operator, arguments, options, tree_map_only(torch.Tensor, OnSim, result))


def _masks(operator, tensors):
    return operator is aten.index.Tensor and any(one.dtype == torch.bool for one in tensors[1:])


def _refuse_what_is_lacking(operator, results):
    dtypes = {one.dtype for one in results if torch.is_tensor(one)}
    if not profile.fp64 and not profile.reports_fp64:
        if torch.float64 in dtypes:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    elif not profile.fp64 and (torch.float64 in dtypes or operator.__name__.startswith("_fused_")):
        raise RuntimeError("Required aspect fp64 is not supported on the device")
    if profile.bf16 == "absent" and torch.bfloat16 in dtypes:
        raise TypeError("BFloat16 is not supported on this device")


def _kernel(operator):
    if operator is aten.embedding.default and profile.like_cuda:
        return _asserting_embedding
    if operator is aten.convolution_overrideable.default:
        return aten.convolution.default
    if operator is aten.convolution_backward_overrideable.default:
        return lambda gradient, x, weight, *rest: aten.convolution_backward(
            gradient, x, weight, weight.shape[:1], *rest
        )
    if operator.__name__.startswith("_fused_") and not profile.fused_unscales:
        return lambda *arguments, grad_scale=None, **options: operator(*arguments, **options)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return functools.partial(_draw, operator)
    return operator


def _draw(operator, *arguments, **options):
    with torch.random.fork_rng(devices=[], device_type="sim"):
        torch.set_rng_state(_stream.get_state())
        result = operator(*arguments, **options)
        _stream.set_state(torch.get_rng_state())
    return result


def _copy_from(source, target, non_blocking=False):
    if target.is_cpu and non_blocking and _is_pinned(target):
        counts["queued copies"] += 1
        _in_flight.append((target, unwrapped(source).clone()))
        return target
    if target.is_cpu or (source.is_cpu and not non_blocking):
        wait()
    unwrapped(target).copy_(unwrapped(source))
    return target


def _is_pinned(tensor):
    return tensor.untyped_storage() in _pinned


def _pin(tensor):
    if not profile.streams:
        raise RuntimeError("This device has no pinned memory")
    _pinned.add(tensor.untyped_storage())
    return tensor


def _autocast(name, low):
    def cast_and_call(*arguments, **options):
        dtype = torch.get_autocast_dtype("sim") if low else torch.float32
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, arguments)
        with torch.autocast("sim", enabled=False):
            return getattr(aten, name).default(*arguments, **options)

    return cast_and_call


class Backend(backend_registration._DummyBackendModule):
    manual_seed_all = staticmethod(_stream.manual_seed)
    synchronize = staticmethod(wait)

    def get_device_name(self, device=None):
        return profile.name

    def get_device_properties(self, device=None):
        reported = {"has_fp64": profile.fp64} if profile.reports_fp64 else {}
        return types.SimpleNamespace(**reported, driver_version=os.environ.get("SIM_DRIVER", "1.0"))

    def is_bf16_supported(self, including_emulation=True):
        return profile.bf16 == "native" or (profile.bf16 == "emulated" and including_emulation)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _stream.get_state()

    def set_rng_state(self, state, device=None):
        _stream.set_state(state)


def reseed(seed):
    _stream.manual_seed(seed)


def log_counts():
    """Append the counts so far to counts.jsonl before each update."""

    def log(*_):
        with open("counts.jsonl", "a") as file:
            print(json.dumps(counts), file=file)

    register_optimizer_step_pre_hook(log)


def install(name=None):
    """As the entry point of a distribution it takes no argument, and SIM_PROFILE names the profile."""
    global profile
    profile = PROFILES[name or os.environ.get("SIM_PROFILE", "cuda")]
    backend = Backend()
    if profile.streams:
        backend.Stream = object
    backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=backend)
    _registered.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "_", "aten"))
    kernels, autocast, direct = _registered
    kernels.fallback(compute, "PrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (*LOW_PRECISION, *FULL_PRECISION):
        direct.impl(operator, _autocast(operator, operator in LOW_PRECISION), "AutocastPrivateUse1")
    for operator in THROUGH_DISPATCHER:
        direct.impl(operator, functools.partial(_refuse_or_compute, operator), "PrivateUse1")
    direct.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    direct.impl("_copy_from", _copy_from, "PrivateUse1")
    direct.impl("empty_strided", lambda *a, **k: compute(aten.empty_strided.default, *a, **k), "PrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)
    # A real device's tensors are plain ones, which is what the optimizers' list kernels ask for.
    _foreach_supported_types.append(OnSim)

    # A backend that is written in Python cannot have an allocator for pinned memory.
    empty = torch.empty
    torch.empty = lambda *a, pin_memory=False, **k: _pin(empty(*a, **k).zero_()) if pin_memory else empty(*a, **k)
    torch.Tensor.pin_memory = lambda tensor: _pin(tensor.clone())
    torch.Tensor.is_pinned = _is_pinned
