from pathlib import Path

import pytest
import torch

from support import (
    assert_same,
    harness,
    refused,
    seams,
    tiny,
)

WRONG = {
    "trainer.epoch=3": "Did you mean trainer.epochs?",
    "+trainer.speed=3": "trainer.speed is not a setting",
    "trainer.epochs=many": "trainer.epochs must be a whole number from 1, not many",
    "optimizer.lr=-1": "optimizer.lr must be a number from 0",
    "optimizer.lr=nan": "optimizer.lr must be a number",
    "precision=fp8": "one of fp32, bf16, fp16",
    "experiment=nope": "Choose from: cifar10_fast, ",
    "seed=0,1": "--multirun",
    "optimizer.lr": "key=value",
    "name=a/b": "cannot name a folder",
    "device=tpu9": "is not a device",
    "strategy=ddp": "torchrun --nproc-per-node",
    "resume=true": "There is no run to resume in runs/mlp",
    "resume=runs/typo": "There is no run at runs/typo",
    "fork=typo.pt": "There is nothing at typo.pt",
    "init_from=typo.pt": "There is nothing at typo.pt",
    "model=custom": "model._target_ needs a value",
    "model=custom model._target_=nowhere.Net": "Cannot import model._target_=nowhere.Net",
    "model=custom model._target_=mine.Nett": "Cannot import model._target_=mine.Nett",
    "model=custom model._target_=mine.Net +model.depth=3": "unexpected keyword argument 'depth'",
    "model=resnet20": "needs images",
    "optimizer=sgd optimizer.nesterov=true": "The optimizer refuses its settings",
    "data.val_fraction=0.1": "has a validation split already",
    "data.batch_size=5000 data.drop_last=true": "make no batch",
    "eval.monitor=test/accuracy": "would spoil the test",
    "experiment=mlp_noise scheduler=plateau": "needs validation data",
    "eval.monitor=acc": "Choose from: val/loss",
    "model.batch_norm=true data.samples=33": "BatchNorm would be given a single sample",
    "recovery.fallback_device=tpu9": "Correct recovery.fallback_device",
}


@pytest.mark.parametrize(("overrides", "message"), WRONG.items(), ids=WRONG)
def test_a_wrong_command_leaves_no_folder(overrides, message):
    assert message in refused("train", *overrides.split())
    assert not list(Path().iterdir())


@pytest.mark.skipif(torch.xpu.is_available(), reason="this machine has an XPU")
def test_an_absent_device_says_what_to_install():
    text = refused("train", "device=xpu")
    assert "device=xpu is not available" in text and "Intel's GPU driver" in text and "device=cpu" in text
    assert "Intel's GPU driver" in harness("doctor").text
    assert not list(Path().iterdir())


@pytest.mark.parametrize("meeting", [{}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "LOCAL_RANK": "0"}])
def test_a_lone_process_that_its_launcher_calls_rank_0_of_1_is_supervised(meeting, straight):
    tiny("run", RANK="0", WORLD_SIZE="1", FAULTS="segfault@13", FAULTY_RANK="0", **meeting)
    assert seams("run") == ["exact"]
    assert_same("run", straight())


def test_a_lone_process_with_nowhere_to_meet_is_told_that_ddp_needs_torchrun():
    assert "needs torchrun" in refused("train", "strategy=ddp", RANK="0", WORLD_SIZE="1")


def test_one_rank_under_torchrun_trains_with_a_strategy_or_without():
    tiny("ddp", "strategy=ddp", ranks=1)
    tiny("single", ranks=1)
    assert '"strategy": "ddp"' in Path("ddp/attempts.jsonl").read_text()
    assert_same("ddp", "single")
