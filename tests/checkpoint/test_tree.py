import json
from collections import Counter, deque

import numpy as np
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.checkpoint import tree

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
