"""float64 data reaches a device that has no float64."""

import collections

import pytest
import torch

from harness.data import transfer

from accelerators import having, needs_sim
from support import column, tiny

SOURCES = ["mine.Doubles", "mine.doubles_in_memory", "mine.FlowOfDoubles"]
REGRESSION = ("task=regress", "+model.classes=1", "+model.dropout=0", "trainer.max_steps=3")


@needs_sim
@pytest.mark.parametrize("source", SOURCES)
def test_doubles_train_and_evaluate_alike_with_and_without_float64(source):
    recipe = (*REGRESSION, f"data.train._target_={source}", f"data.val._target_={source}", "device=sim")
    for profile in ("cuda", "mps", "arc_a"):
        text = tiny(profile, *recipe, **having("sim", profile)).text
        assert text.count("has no float64") == (profile != "cuda")
        for key in ("train/loss", "val/loss"):  # fused kernels come and go with the profile
            assert column(profile, key) and column(profile, key) == pytest.approx(column("cuda", key), rel=1e-5)


class Features(collections.UserDict):
    def to(self, device):
        return self


class Graph:
    def __init__(self):
        self.store = Features(x=[torch.ones(2, dtype=torch.float64)], edges=torch.arange(2))
        self.itself = self

    def to(self, device):
        return self


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_doubles_are_cast_only_where_the_device_needs_it_also_inside_objects_that_move_themselves(dtype, monkeypatch):
    monkeypatch.setattr(transfer, "has_float64", lambda device: dtype == torch.float64)
    monkeypatch.setattr(transfer, "_announce_cast", lambda device: None)
    graph = Graph()
    (moved,) = transfer.moved([graph], torch.device("meta"))
    assert (moved.store["x"][0].dtype, moved.store["edges"].dtype) == (dtype, torch.int64)
    assert graph.store["x"][0].dtype == torch.float64
    assert transfer.tensor_to(graph.store["x"][0], torch.device("meta")).dtype == dtype
