"""A device named "sim", for tests. It computes on the CPU, and refuses to mix its tensors with the CPU's.

PyTorch sees an out-of-tree backend. Installing it changes the whole process, so only a command's own does.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
CROSSING = (aten.copy_.default, aten._to_copy.default, aten.index.Tensor)

_stream = torch.Generator()
_registered = []


class OnSim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        shell = cls._make_wrapper_subclass(cls, real.shape, device="sim:0", **layout)
        shell.real_tensor = real
        return shell

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return compute(operator, *arguments, **(options or {}))

    def __tensor_flatten__(self):
        return ["real_tensor"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnSim(parts["real_tensor"])

    def tolist(self):
        return self.real_tensor.tolist()

    def __repr__(self):
        return f"OnSim({self.real_tensor})"


def unwrapped(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return getattr(value, "real_tensor", value)


def compute(operator, *arguments, **options):
    strays = [one for one in tree_leaves((arguments, options)) if torch.is_tensor(one) and one.is_cpu and one.dim()]
    if strays and operator not in CROSSING:
        raise RuntimeError(f"Expected one device for {operator}, but found at least two devices, sim:0 and cpu!")
    real_arguments, real_options = tree_map(unwrapped, (arguments, options))
    kernel = aten.convolution.default if operator is aten.convolution_overrideable.default else operator
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with torch.random.fork_rng(devices=[], device_type="sim"):
            torch.set_rng_state(_stream.get_state())
            result = kernel(*real_arguments, **real_options)
            _stream.set_state(torch.get_rng_state())
    else:
        result = kernel(*real_arguments, **real_options)
    if operator is aten.copy_.default:
        return arguments[0]
    if options.get("device") == torch.device("cpu") or not operator._schema.returns:
        return result
    return return_and_correct_aliasing(operator, arguments, options, tree_map_only(torch.Tensor, OnSim, result))


class Backend(backend_registration._DummyBackendModule):
    manual_seed_all = staticmethod(_stream.manual_seed)

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _stream.get_state()

    def set_rng_state(self, state, device=None):
        _stream.set_state(state)


def _copy_from(source, target, non_blocking=False):
    unwrapped(target).copy_(unwrapped(source))
    return target


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=Backend())
    _registered.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "_", "aten"))
    kernels, autocast, direct = _registered
    kernels.fallback(compute, "PrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    direct.impl("_copy_from", _copy_from, "PrivateUse1")
    direct.impl("empty_strided", lambda *a, **k: compute(aten.empty_strided.default, *a, **k), "PrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)
