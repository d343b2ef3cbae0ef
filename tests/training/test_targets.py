import pytest
import torch

from harness import InputError
from harness.training import targets


def test_nested_targets_are_built_and_the_rest_arrives_as_plain_values():
    node = {"_target_": "builtins.dict", "layer": {"_target_": "torch.nn.ReLU"}, "texts": ["${x}", "${data.root}/a"]}
    built = targets.build("model", node, "/data")
    assert isinstance(built["layer"], torch.nn.ReLU) and built["texts"] == ["${x}", "/data/a"]
    assert type(built["texts"]) is list


def test_a_wrong_argument_is_named_by_its_setting():
    node = {"_target_": "builtins.dict", "layers": [{"_target_": "torch.nn.ReLU", "inplce": True}]}
    with pytest.raises(InputError, match=r"Cannot build model.layers.0 .* 'inplce'"):
        targets.build("model", node, "")


def test_the_users_own_exception_comes_through():
    with pytest.raises(ValueError, match="dropout probability"):
        targets.build("model", {"_target_": "torch.nn.Dropout", "p": 2}, "")
