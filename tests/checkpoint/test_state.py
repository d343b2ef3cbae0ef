from pathlib import Path

import pytest
import torch
from torch import nn

from harness import InputError

from support import assert_equal_tensors, checkpoints, own_loop


class Pair(nn.Module):
    def __init__(self, order="ab", width=4):
        super().__init__()
        for name in order:
            setattr(self, name, nn.Linear(4, width))

    def forward(self, x):
        return self.a(x) + 2 * self.b(x)


def test_momentum_follows_its_parameter_when_layers_are_reordered():
    own_loop(old := Pair("ab"), before := torch.optim.SGD(old.parameters(), 0.1, 0.9), 1)
    own_loop(new := Pair("ba"), after := torch.optim.SGD(new.parameters(), 0.1, 0.9), 1)
    assert_equal_tensors(after.state[new.a.weight], before.state[old.a.weight])
    assert "broken" not in Path("run/attempts.jsonl").read_text()


def test_optimizer_state_takes_its_parameters_layout_and_keeps_no_view_of_the_file():
    def build(**flags):
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), **flags)

    model, before = build()
    own_loop(model, before, 1, (3, 5, 5))
    restored, after = build(fused=True)
    own_loop(restored, after, 1, (3, 5, 5))
    (checkpoints("run")[-1] / "state.safetensors").write_bytes(b"")
    assert after.param_groups[0]["fused"] is True
    assert after.state[restored.weight]["exp_avg"].stride() == restored.weight.stride()
    assert_equal_tensors(after.state[restored.weight], before.state[model.weight])


def test_tied_weights_stay_tied():
    def tied():
        model = Pair()
        model.b.weight = model.a.weight
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9)

    own_loop(*(old := tied()), 1)
    own_loop(*(new := tied()), 1)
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
    own_loop(old := Pair(), torch.optim.SGD(old.parameters(), 0.1), 1, notes={})
    with pytest.raises(InputError, match=message):
        own_loop(model, torch.optim.SGD(model.parameters(), 0.1), 2, **more)
