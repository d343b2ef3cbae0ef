import importlib.metadata
import os
import sys
from pathlib import Path

import pytest
import torch

from harness.runtime.hardware import devices, ipex

from support import (
    TINY,
    assert_same,
    column,
    installed,
    needs,
    python,
    refused,
    seams,
    tiny,
)

needs_ipex = pytest.mark.skipif(ipex.why_unusable(devices.CPU) is not None, reason="run by `make test-ipex`")


@pytest.mark.skipif(ipex.version() is not None, reason="IPEX is installed")
def test_missing_ipex_is_a_clear_error():
    assert "intel-extension-for-pytorch is not installed" in refused("train", "ipex=true")


def test_ipex_for_another_torch_is_refused_before_its_import_can_end_the_process():
    path = installed("intel_extension_for_pytorch", "2.1.0")
    Path("site/intel_extension_for_pytorch.py").write_text("import os; os._exit(127)")
    assert "IPEX 2.1.0 needs torch 2.1" in python("-m", "harness", "train", "ipex=true", PYTHONPATH=path, status=2)


@needs_ipex
@pytest.mark.parametrize(
    "recipe",
    [
        (),
        ("optimizer=adam", "trainer.ema=0.9", "trainer.clip_norm=1"),
        ("precision=bf16",),
        ("optimizer=adamw", "scheduler=onecycle"),
    ],
    ids=str,
)
def test_a_conv_net_under_ipex_resumes_bit_for_bit(recipe, straight):
    tiny("run", "ipex=true", *recipe, "trainer.stop_at=7")
    tiny("run", "ipex=true", *recipe, FAULTS="kill@18")
    assert_same("run", straight("ipex=true", *recipe))
    assert seams("run") == ["exact", "exact"]
    assert column("run", "train/lr") == column(straight(*recipe), "train/lr")
    assert column("run") == pytest.approx(column(straight(*recipe)), abs=0.1)


@needs_ipex
def test_ipex_really_reworks_the_model():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3))
    ipex.optimize(model, torch.optim.SGD(model.parameters(), 0.1), "fp32")
    assert type(model[0]).__module__.startswith("intel_extension_for_pytorch")


@needs_ipex
@needs("HARNESS_OTHER_PYTHON", "the python of an environment with a newer torch")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_checkpoints_pass_both_ways_between_ipex_and_a_newer_torch(optimizer, straight):
    other, recipe = os.environ["HARNESS_OTHER_PYTHON"], (f"optimizer={optimizer}", "+model.dropout=0")
    assert other != sys.executable
    train = ("-m", "harness", "train", *TINY, *recipe, "run.dir=run", "resume=auto")
    python(*train, "trainer.stop_at=6", executable=other)
    text = python(*train, "ipex=true", "trainer.stop_at=13")  # unlike a forked command, this imports IPEX itself
    assert f"-> {importlib.metadata.version('torch')}" in text
    python(*train, executable=other)
    assert seams("run") == ["close"] * 2
    assert column("run") == pytest.approx(column(straight(*recipe)), rel=0.02)  # the numerics changed
