"""trainer.activation_checkpointing."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training.parallel import recompute

from language import LANGUAGE
from support import assert_equal_tensors, assert_same, seams, tiny

RECOMPUTED = "trainer.activation_checkpointing=[blocks]"


class Block(nn.Module):
    """This draws from every generator, and has buffers that its forward pass both reads and changes."""

    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.layers = nn.Sequential(linear, nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.calls = 0

    def forward(self, x, scale):
        self.calls += 1
        return (self.layers(x) * (scale + np.random.rand() + random.random())).tanh()


def after_a_step(model):
    Seeder(0, "test").reseed()
    x = torch.randn(8, 4)
    for block in model["blocks"]:
        x = block(x, scale=2)
    x.sum().backward()
    draws = torch.tensor([torch.rand(1).item(), np.random.rand(), random.random()])
    return {**model.state_dict(), **{f"{name} grad": each.grad for name, each in model.named_parameters()}, "": draws}


@pytest.mark.parametrize("patterns", [["blocks"], ["blocks.*"], ["blocks.0", "blocks.1", "blocks.1.layers"]], ids=str)
def test_a_recomputed_block_runs_twice_and_changes_no_gradient_buffer_or_generator(patterns):
    plain = nn.ModuleDict({"blocks": nn.ModuleList([Block(), Block()])})
    recompute.apply(recomputed := copy.deepcopy(plain), patterns)
    assert_equal_tensors(after_a_step(recomputed), after_a_step(plain))
    assert [block.calls for block in recomputed["blocks"]] == [2, 2]


def test_a_name_that_is_no_module_is_refused():
    with pytest.raises(InputError, match=r"names layer, which is no module\. There are: layers, "):
        recompute.apply(Block(), ["layer"])


def test_a_recomputing_run_with_dropout_resumes_to_the_bits_of_a_plain_one():
    tiny("plain", *LANGUAGE, "trainer.epochs=1")
    tiny("run", *LANGUAGE, "trainer.epochs=1", RECOMPUTED, "trainer.stop_at=3")
    tiny("run", *LANGUAGE, "trainer.epochs=1", RECOMPUTED)
    assert_same("run", "plain")
    assert seams("run") == ["exact"]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "options", [("strategy=fsdp", "trainer.meta_init=true"), ("strategy=ddp", "precision=bf16")], ids=str
)
def test_ranks_that_recompute_resume_to_the_bits_of_plain_ones(options):
    tiny("plain", *LANGUAGE, *options, ranks=2)
    tiny("run", *LANGUAGE, *options, RECOMPUTED, "trainer.stop_at=9", ranks=2)
    tiny("run", *LANGUAGE, *options, RECOMPUTED, ranks=2)
    assert_same("run", "plain")
    assert seams("run") == ["exact"]


@pytest.mark.slow
@pytest.mark.long
def test_a_compiled_run_that_recomputes_resumes_exactly():
    options = (*LANGUAGE, "+model.depth=1", RECOMPUTED, "trainer.compile=true", "trainer.max_steps=4")
    tiny("run", *options, "trainer.stop_at=2")
    tiny("run", *options)
    assert seams("run") == ["exact"]
