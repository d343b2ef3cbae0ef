import json
from collections import Counter, deque, namedtuple
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.checkpoint import tree

Pair = namedtuple("Pair", "left right")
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
    st.sampled_from([np.array(1.5), np.ones((2, 3), np.uint8).T, np.bool_(True), np.float64(2)]),
    st.builds(Counter, st.lists(st.integers())),
    st.sets(st.integers(0, 7)),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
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
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), repr(sorted(value) if isinstance(value, set) else value)


@given(TREES)
def test_any_state_tree_comes_back_from_json_and_safetensors(value):
    assert_comes_back(value, pack=False)


@given(st.lists(TREES, min_size=1, max_size=4), st.sampled_from([list, tuple, deque, lambda x: dict(enumerate(x))]))
@settings(max_examples=60, deadline=None)
def test_any_items_come_back_from_a_packed_container(items, container):
    with mock.patch.multiple(tree, MOST_ITEMS=1, MOST_PLAIN_ITEMS=1):
        assert tree.is_packed(tree.split(container(items * 2), "state", {}, pack=True))
        assert_comes_back(container(items * 2), pack=True)


def assert_comes_back(value, pack):
    tensors = {}
    text = json.dumps(tree.split(value, "state", tensors, pack), allow_nan=False)
    stored = safetensors.torch.load(
        safetensors.torch.save({name: one.contiguous().clone() for name, one in tensors.items()})
    )
    assert spelled(tree.join(json.loads(text), stored.__getitem__)) == spelled(value)
