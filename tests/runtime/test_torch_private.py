from pathlib import Path

import torch
from torch import nn

from harness.runtime import torch_private as private

from support import harness, python


def test_the_list_kernels_change_their_first_list():
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_all(targets, [torch.ones(2), torch.ones(1)])
    private.lerp_all(targets, [torch.full([2], 3.0), torch.full([1], 5.0)], 0.5)
    assert [one.tolist() for one in targets] == [[2, 2], [3]]


def test_trees_keep_their_shape():
    assert private.tree_map_only(int, str, {"a": (1, [2.0])}) == {"a": ("1", [2.0])}
    assert str(private.tree_structure({"a": 1})) != str(private.tree_structure({"b": 1}))
    assert private.tree_leaves(private.tree_map(abs, [-1, {"a": -2}])) == [1, 2]


def test_the_marks_that_pytorch_leaves_on_objects():
    model = nn.Sequential(nn.Linear(1, 1), nn.SyncBatchNorm(1))
    assert isinstance(model[1], private.BatchNorm) and callable(getattr(nn.MultiheadAttention, private.RESET))
    assert next(iter(torch.compile(model).state_dict())) == f"{private.COMPILED}.0.weight"
    torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(model.parameters()), 1)
    before = set(vars(optimizer))
    optimizer.step()
    assert set(vars(optimizer)) - before == {private.STEP_MARK}
    model.register_buffer("kept", torch.ones(1)), model.register_buffer("not", torch.ones(1), persistent=False)
    assert list(private.unsaved_buffers(model)) == ["not"]


def test_an_intercepted_kernel_is_reached_from_autograd_and_can_call_the_original():
    script = """
import torch
from harness.runtime import torch_private
kept = torch_private.intercept_kernels({"reflection_pad1d_backward": lambda kernel, *given: 10 * kernel(*given)})
torch.nn.ReflectionPad1d(1)(x := torch.ones(1, 3, requires_grad=True)).sum().backward()
print(x.grad.tolist())
"""
    Path("intercept.py").write_text(script)
    assert harness("intercept.py").stdout == "[[10.0, 30.0, 10.0]]\n"


def test_a_sparse_tensor_is_read_without_coalescing_it():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], [1], check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(tensor)] == [[[0, 0]], [1, 2]]


def test_a_cross_entropy_tells_what_it_is_a_mean_over():
    logits, labels = torch.zeros(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    for smoothing in (0, 0.1):
        loss = nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 4.0]), label_smoothing=smoothing)
        assert private.cross_entropy_denominator(loss) == 5
    assert private.cross_entropy_denominator(logits.mean() + 1) is None


def test_a_module_with_a_hook_or_a_loader_of_its_own_does_not_load_plainly():
    hooked = nn.Linear(1, 1)
    hooked.register_load_state_dict_post_hook(lambda *_: None)
    modules = nn.Linear(1, 1), nn.BatchNorm1d(1), hooked, torch.ao.quantization.MinMaxObserver()
    assert list(map(private.loads_plainly, modules)) == [True, True, False, False]
    assert private.is_buffer(nn.BatchNorm1d(1, track_running_stats=False), "running_mean")


def test_the_xpu_build_is_told_by_its_version():
    assert private.has_xpu_build() == ("xpu" in torch.__version__)


def test_after_the_lazy_parts_an_optimizer_imports_little_and_a_broadcast_works():
    script = """
import sys, torch, torch.distributed as dist
from harness.runtime import torch_private
torch_private.import_lazy_parts()
before = len(sys.modules)
torch.use_deterministic_algorithms(True), torch.optim.SGD([torch.ones(1)])
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch_private.broadcast_together([torch.ones(1), torch.ones(1).long()])
print("imported", len(sys.modules) - before < 20)
"""
    assert "imported True" in python("-c", script)


def test_writes_to_tensors_are_counted_and_reads_are_not():
    tensors = [torch.zeros(1), torch.zeros(1)]
    before = private.count_changes(tensors)
    tensors[1].add_(tensors[0] + 1)
    assert private.count_changes(tensors) == before + 1


def test_the_switches_of_the_compiler_are_where_they_were():
    assert {"shape_padding", "dynamic_scale_rblock"} <= set(private.inductor_options())
    assert torch._dynamo.config.recompile_limit and torch._dynamo.config.accumulated_recompile_limit
    assert isinstance(private.failed_guards(), dict)
