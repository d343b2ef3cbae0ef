import json
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import InputError, Run
from harness.checkpoint import manifest, policy, tree
from harness.config.schema import CheckpointConfig

from support import assert_equal_tensors, checkpoints

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64]
TENSORS = st.builds(
    lambda shape, dtype, turned: (lambda one: one.transpose(0, -1) if turned and shape else one)(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)
KEYS = (
    st.text("a/%$0.é", max_size=3) | st.sampled_from(["$tensor", "$tuple"]) | st.integers() | st.tuples(st.integers())
)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    TENSORS,
    st.sampled_from(DTYPES),
    st.builds(np.float32, st.floats(width=32)),
    st.builds(np.arange, st.integers(0, 3)),
    st.builds(Counter, st.lists(st.integers())),
    st.sets(st.integers(0, 7)),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner)
        | st.builds(deque, st.lists(inner), st.just(3))
    ),
    max_leaves=12,
)


def spelled(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, spelled(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [spelled(item) for item in value]
    return type(value), repr(sorted(value) if isinstance(value, set) else value)


@given(TREES)
def test_any_state_tree_comes_back_from_json_and_safetensors(value):
    tensors = {}
    text = json.dumps(tree.split(value, "state", tensors), allow_nan=False)
    stored = safetensors.torch.load(
        safetensors.torch.save({name: one.contiguous().clone() for name, one in tensors.items()})
    )
    assert spelled(tree.join(json.loads(text), stored.__getitem__)) == spelled(value)


@given(
    st.dictionaries(st.integers(0, 60), st.none() | st.integers(0, 9), min_size=1),
    st.integers(1, 4),
    st.none() | st.integers(1, 9),
    st.integers(0, 3),
)
def test_pruning_after_each_save_keeps_the_last_every_nth_and_the_best(saves, last, every, best):
    rules, on_disk = CheckpointConfig(None, None, last, every, best), set()
    costs = {step: cost for step, cost in saves.items() if cost is not None}
    for step in sorted(saves):
        on_disk = policy.kept(rules, {*on_disk, step}, costs)
        assert step in on_disk
    winners = [step for _, step in sorted((cost, step) for step, cost in costs.items())[:best]]
    assert on_disk == {*sorted(saves)[-last:], *(step for step in saves if every and not step % every), *winners}


def train(model, optimizer, epochs, shape=(4,), **more):
    data = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 8 * np.prod(shape)).sin().view(8, *shape))
    with Run("run", progress=False) as run:
        run.track(model=model, optimizer=optimizer, **more)
        for _ in run.epochs(epochs):
            for (inputs,) in run.batches(data, 4):
                optimizer.zero_grad()
                (loss := model(inputs).square().mean()).backward()
                optimizer.step()
                run.log(loss=loss)


class Pair(nn.Module):
    def __init__(self, order="ab", width=4):
        super().__init__()
        for name in order:
            setattr(self, name, nn.Linear(4, width))

    def forward(self, x):
        return self.a(x) + 2 * self.b(x)


def test_every_flipped_bit_of_a_manifest_is_damage():
    train(model := nn.Linear(4, 1), torch.optim.SGD(model.parameters(), 0.1), 1)
    path = checkpoints("run")[-1] / manifest.NAME
    content = path.read_bytes()
    for position in range(len(content)):
        for bit in range(8) if position < 80 else [position % 8]:
            path.write_bytes(content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :])
            with pytest.raises(manifest.Damaged):
                manifest.read(path.parent)


@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b'{"a":' * 500 + b"1" + b"}" * 500, None], ids=["open", "deep", "large"]
)
def test_a_manifest_beyond_any_real_size_is_refused(content):
    with open(manifest.NAME, "wb") as file:
        file.write(content) if content else file.truncate(1 << 30)
    with pytest.raises(manifest.Damaged, match="limit of"):
        manifest.read(Path())


def test_momentum_follows_its_parameter_when_layers_are_reordered():
    train(old := Pair("ab"), before := torch.optim.SGD(old.parameters(), 0.1, 0.9), 1)
    train(new := Pair("ba"), after := torch.optim.SGD(new.parameters(), 0.1, 0.9), 1)
    assert_equal_tensors(after.state[new.a.weight], before.state[old.a.weight])
    assert "broken" not in Path("run/attempts.jsonl").read_text()


def test_optimizer_state_takes_its_parameters_layout_and_keeps_no_view_of_the_file():
    def build(**flags):
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), **flags)

    model, before = build()
    train(model, before, 1, (3, 5, 5))
    restored, after = build(fused=True)
    train(restored, after, 1, (3, 5, 5))
    (checkpoints("run")[-1] / "state.safetensors").write_bytes(b"")
    assert after.param_groups[0]["fused"] is True
    assert after.state[restored.weight]["exp_avg"].stride() == restored.weight.stride()
    assert_equal_tensors(after.state[restored.weight], before.state[model.weight])


def test_tied_weights_stay_tied():
    def tied():
        model = Pair()
        model.b.weight = model.a.weight
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9)

    train(*(old := tied()), 1)
    train(*(new := tied()), 1)
    assert new[0].a.weight is new[0].b.weight and torch.equal(new[0].a.weight, old[0].b.weight)


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        (Pair(width=5), {"notes": {}}, r"a.weight: \[4, 4\] there, \[5, 4\] here"),
        (Pair("abc"), {"notes": {}}, "c.weight: .* missing there"),
        (Pair("a"), {"notes": {}}, "b.weight: .* missing here"),
        (Pair().double(), {"notes": {}}, "float32 there, float64 here"),
        (Pair(), {}, "holds notes too"),
        (Pair(), {"notes": {}, "other": {}}, "no dict named other"),
        (Pair(), {"notes": 3}, "cannot be restored in place"),
    ],
)
def test_state_that_does_not_fit_is_named(model, more, message):
    train(old := Pair(), torch.optim.SGD(old.parameters(), 0.1), 1, notes={})
    with pytest.raises(InputError, match=message):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 2, **more)
