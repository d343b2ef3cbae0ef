"""The trainer computes what a plain PyTorch loop would."""

import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from harness.config.compose import Composer
from harness.config.settings import CONF, known_mode
from harness.models import resnet
from harness.training.tasks import Classify

import mine
from support import (
    DICTS,
    TINY,
    assert_equal_tensors,
    column,
    harness,
    kept,
    manifest,
    only_run,
    rows,
    status,
    tensors,
    tiny,
)

STEADY = ("+model.dropout=0", "+model.norm=false")


def test_the_default_experiment_learns():
    shown = harness("train", "trainer.stop_at=250").stdout
    losses = column(only_run())
    assert losses[0] > 0.8 and losses[-1] < 0.1
    assert kept(only_run()) == [0, 200, 250]
    shapes = [
        list(one.shape)
        for name, one in sorted(tensors(only_run()).items())
        if name.startswith("model") and one.dim() == 2
    ]
    assert shapes == [[500, 10], [1000, 500], [500, 1000], [100, 500]]
    assert "step 1/2400" in shown and "\x1b" not in shown and "\r" not in shown


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("*.yaml")))
def test_any_optimizer_and_scheduler_goes_on_any_experiment(experiment):
    config = Composer().config([f"experiment={experiment}", "optimizer=adamw", "scheduler=plateau"])
    assert (config.name, config.optimizer["_kind_"], config.scheduler["_kind_"]) == (experiment, "adamw", "plateau")
    assert "momentum" not in config.optimizer


def test_resnet50_is_torchvisions():
    from torchvision.models import resnet50

    torch.manual_seed(0)
    theirs = resnet50()
    torch.manual_seed(0)
    ours, images = resnet.resnet50(3, 1000, "imagenet"), torch.randn(2, 3, 32, 32)
    assert_equal_tensors(ours.state_dict(), theirs.state_dict())
    assert torch.equal(ours(images), theirs(images))


RATES = {
    "constant": (["scheduler=constant", "scheduler.warmup_steps=4"], lambda done: min(1, (done + 1) / 4)),
    "cosine": ([], lambda done: (1 + math.cos(math.pi * done / 21)) / 2),
    "by epoch": (["scheduler=multistep", "scheduler.milestones=[1,2]"], lambda done: 0.1 ** (done // 7)),
    "by step": (
        ["scheduler=multistep", "scheduler.milestones=[5]", "scheduler.interval=step"],
        lambda done: 0.1 ** (done >= 5),
    ),
    "plateau": (
        ["scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.999"],
        lambda done: 0.1 ** (done >= 14),
    ),
}


@pytest.mark.parametrize(("overrides", "factor"), RATES.values(), ids=RATES)
def test_each_row_holds_the_rate_of_its_own_update(overrides, factor, straight):
    assert column(straight(*overrides), "train/lr") == pytest.approx([0.05 * factor(done) for done in range(21)])


def test_one_update_is_clipped_sgd_on_the_whole_batch_and_the_ema_follows():
    recipe = (*STEADY, "data.train._target_=mine.Fixed", "data.batch_size=54", "trainer.micro_batches=4")
    recipe += ("trainer.clip_norm=0.1", "trainer.ema=0.75")
    tiny("run", *recipe, "trainer.stop_at=0")
    before = {name[6:]: one for name, one in tensors("run").items() if name.startswith("model/")}
    tiny("run", *recipe, "trainer.stop_at=1")

    model, data = mine.Net(dropout=0, norm=False), mine.Fixed(54)
    model.load_state_dict(before)
    (loss := F.cross_entropy(model(data.images), data.labels)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert rows("run")[0]["train/loss"] == pytest.approx(loss.item())
    assert rows("run")[0]["train/grad_norm"] == pytest.approx(norm.item()) and norm > 0.1
    for name, weight in model.named_parameters():
        torch.testing.assert_close(tensors("run")[f"model/{name}"], weight.detach(), atol=1e-7, rtol=0)
        average = 0.75 * before[name] + 0.25 * weight.detach()
        torch.testing.assert_close(tensors("run")[f"ema/{name}"], average, atol=1e-7, rtol=0)


def test_an_own_task_gets_precision_micro_batches_and_clipping(straight):
    run = straight(*DICTS, "precision=bf16", "trainer.micro_batches=3", "trainer.clip_norm=1")
    assert column(run, "train/order") == pytest.approx(column(straight(*DICTS), "train/order"))
    assert len(column(run, "train/grad_norm")) == 21
    assert column(run, "val/index") == [9.0] * 3  # each of 19 samples once


def test_a_step_that_the_fp16_scaler_skips_is_normal():
    recipe = ("precision=fp16", "trainer.clip_norm=1", "model._target_=mine.Loud")
    tiny("run", *recipe, "trainer.stop_at=9")
    assert None in column("run", "train/grad_norm")
    assert manifest("run")["state"]["scaler"]["scale"] < 2**16
    tiny("run", *recipe)


def test_the_last_few_every_nth_and_the_best_are_kept_across_attempts():
    options = ("checkpoint.keep_last=2", "checkpoint.keep_every=8", "eval.every_steps=3", "eval.monitor=val/loss")
    tiny("run", *options, "eval.mode=max", "trainer.stop_at=11")
    tiny("run", "eval.every_steps=3")  # silent on what to keep
    best = max((row for row in rows("run") if "val/loss" in row), key=lambda row: row["val/loss"])
    assert best["step"] < 11
    assert kept("run") == sorted({0, 8, 16, 20, 21, best["step"]})
    assert status("run")["best"] == {
        "monitor": "val/loss",
        "mode": "max",
        "value": best["val/loss"],
        "step": best["step"],
    }


def test_the_test_split_picks_no_checkpoint():
    tiny("run", "data.val=null", "data.test._target_=mine.Samples", "+data.test.count=9", "checkpoint.keep_last=1")
    assert len(column("run", "test/accuracy")) == 3
    assert kept("run") == [21] and status("run")["best"] is None


def test_checkpoints_fall_due_by_the_clock():
    tiny("run", "checkpoint.every_steps=null", "checkpoint.every_seconds=1e-6", "checkpoint.keep_last=99")
    assert kept("run") == list(range(22))


def test_a_checkpoint_names_no_device_and_no_path(straight):
    text = (straight() / "checkpoints/step-00000021/manifest.json").read_text()
    assert "cpu" not in text and "fused" not in text and str(straight().parent) not in text


def test_eval_gives_the_scores_that_training_logged(straight):
    run = straight("trainer.ema=0.9")
    scores = harness("eval", run, "--json").json
    assert scores == {"step": 21, **{key: value for key, value in rows(run)[-1].items() if key.startswith("val")}}
    assert harness("eval", run, "--best", "--json").json["step"] == status(run)["best"]["step"]


def test_exported_safetensors_load_into_the_users_model_and_score_the_same(straight):
    harness("export", straight(), "-o", "out put/model.safetensors")
    weights = safetensors.torch.load_file("out put/model.safetensors")
    mine.Net().load_state_dict(weights)
    assert_equal_tensors(weights, {name[6:]: one for name, one in tensors(straight()).items() if name[:6] == "model/"})
    scores = harness("eval", "out put/model.safetensors", *TINY, "--json").json
    assert scores["val/loss"] == column(straight(), "val/loss")[-1]
    assert Path("out put/model.safetensors").stat().st_mode == (straight() / "config.yaml").stat().st_mode


def test_a_model_that_comes_in_eval_mode_is_trained_in_train_mode():
    tiny("run", "model._target_=mine.Frozen", "trainer.stop_at=3")
    assert tensors("run")["model/body.1.num_batches_tracked"] == 3


def test_classify_takes_numpys_dtypes_and_does_not_score_padding():
    model, inputs = torch.nn.Linear(2, 2), torch.eye(2, dtype=torch.float64)
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert Classify().evaluate(model, (inputs, torch.tensor([0.0, -100.0])))["accuracy"].tolist() == [True]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("val/cross_entropy", "min"), ("val/ppl", "min"), ("val/top1_error", "min"), ("val/dice", "max"), ("val/x", None)],
)
def test_a_scores_name_tells_which_way_is_better(name, mode):
    assert known_mode(name) == mode
