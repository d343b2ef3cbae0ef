from pathlib import Path

import safetensors.torch

import mine
from support import (
    TINY,
    assert_equal_tensors,
    column,
    harness,
    tensors,
)


def test_exported_safetensors_load_into_the_users_model_and_score_the_same(straight):
    harness("export", straight(), "-o", "out put/model.safetensors")
    weights = safetensors.torch.load_file("out put/model.safetensors")
    mine.Net().load_state_dict(weights)
    assert_equal_tensors(weights, {name[6:]: one for name, one in tensors(straight()).items() if name[:6] == "model/"})
    scores = harness("eval", "out put/model.safetensors", *TINY, "--json").json
    assert scores["val/loss"] == column(straight(), "val/loss")[-1]
    assert Path("out put/model.safetensors").stat().st_mode == (straight() / "config.yaml").stat().st_mode
