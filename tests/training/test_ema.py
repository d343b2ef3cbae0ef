"""An EMA of half-precision parameters is kept in fp32."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import harness as package

import mine
from support import assert_equal_tensors, assert_same, column, harness, manifest, only_run, tensors, tiny

HALF = ("model._target_=mine.Half", "trainer.ema=0.99")
WEIGHT = "body.1.weight"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_average_moves_as_one_in_fp32_does(dtype):
    every_step = ("checkpoint.every_steps=1", "checkpoint.keep_every=1", "trainer.max_steps=6")
    tiny("run", *HALF, f"+model.dtype={dtype}", *every_step)
    states = [safetensors.torch.load_file(path) for path in sorted(Path("run").glob("checkpoints/*/state.safetensors"))]
    assert len(states) == 7
    expected = states[0][f"model/{WEIGHT}"].float()
    for state in states[1:]:
        expected.lerp_(state[f"model/{WEIGHT}"].float(), 1 - 0.99)
    assert torch.equal(states[-1][f"ema_fp32/{WEIGHT}"], expected)
    assert torch.equal(states[-1][f"ema/{WEIGHT}"], expected.to(getattr(torch, dtype)))
    assert not torch.equal(states[-1][f"ema/{WEIGHT}"], states[0][f"ema/{WEIGHT}"])
    assert "ema_fp32/head.weight" not in states[-1]


def test_it_resumes_and_forks_exactly(straight):
    tiny("run", *HALF, "trainer.stop_at=9")
    assert "ema_fp32" not in harness("train", "fork=run").text  # it is reported as part of the EMA
    assert_equal_tensors(tensors(only_run()), tensors(straight(*HALF)))
    tiny("run", *HALF)
    assert_same("run", straight(*HALF))


def test_eval_export_and_load_get_the_average_in_the_models_dtype(straight):
    run = straight(*HALF)
    rounded = tensors(run)[f"ema_fp32/{WEIGHT}"].bfloat16()
    harness("export", run, "--ema", "-o", "ema.safetensors")
    assert torch.equal(safetensors.torch.load_file("ema.safetensors")[WEIGHT], rounded)
    assert torch.equal(package.load(run, ema=True).state_dict()[WEIGHT], rounded)
    assert harness("eval", run, "--json").json["val_ema/loss"] == column(run, "val_ema/loss")[-1]


def test_a_fork_keeps_every_digit_of_a_files_fp32_average():
    average = mine.Half("float32").state_dict()
    torch.save({"model": mine.Half().state_dict(), "ema": average}, "theirs.pt")
    tiny("run", *HALF, "fork=theirs.pt", "trainer.stop_at=0")
    assert torch.equal(tensors("run")[f"ema_fp32/{WEIGHT}"], average[WEIGHT])


def test_a_run_that_began_with_a_bf16_average_keeps_its_bits_and_a_fork_of_it_does_better():
    as_released = [("mine.without_fp32_averages",)]
    tiny("straight", *HALF, plant=as_released)
    tiny("run", *HALF, "trainer.stop_at=9", plant=as_released)
    assert "keeps the average in fp32" in tiny("run", *HALF).text
    assert_same("run", "straight")
    harness("train", "fork=run", "trainer.epochs=4")
    assert "ema_fp32" in manifest(only_run())["state"] and "ema_fp32" not in manifest("run")["state"]


@pytest.mark.slow
def test_sharded_averages_resume_exactly():
    sharded = (*HALF, "model._target_=mine.AllHalf", "strategy=fsdp", "trainer.epochs=1")
    tiny("straight", *sharded, ranks=2)
    tiny("run", *sharded, "trainer.stop_at=3", ranks=2)
    tiny("run", *sharded, ranks=2)
    assert_same("run", "straight")
    assert "ema_fp32" in manifest("run")["state"]
