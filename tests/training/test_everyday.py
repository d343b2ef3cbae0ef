"""Metrics, stopping, samplers, fine-tuning and prediction."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness as package
from harness.config.settings import seconds_in
from harness.data import sampling
from harness.runtime.ranks import Ranks
from harness.training.time_limit import TimeLimit

from support import (
    TINY,
    Clock,
    assert_same,
    column,
    harness,
    kept,
    manifest,
    refused,
    rows,
    status,
    tensors,
    tiny,
)

MEDIAN = ("eval.metrics.middle._target_=mine.MedianError", "+model.norm=false", "+model.dropout=0")


def test_a_metric_sees_the_whole_split_and_can_pick_the_best():
    tiny("run", *MEDIAN, "eval.monitor=middle", "trainer.epochs=2")
    by_size = [harness("eval", "run", "--json", f"data.batch_size={size}").json["val/middle"] for size in (3, 19)]
    assert by_size == pytest.approx([rows("run")[-1]["val/middle"]] * 2, rel=1e-6)
    assert status("run")["best"]["mode"] == "min" and status("run")["best"]["value"] == min(column("run", "val/middle"))


@pytest.mark.slow
def test_torchmetrics_gives_the_same_on_three_ranks():
    f1 = ("eval.metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:4,average:macro}",)
    harness("train", *TINY, *MEDIAN, "+" + f1[0], "strategy=ddp", "run.dir=run", "trainer.epochs=1", ranks=3)
    alone = harness("eval", "run", "--json").json
    assert [alone["val/f1"], alone["val/middle"]] == pytest.approx(
        [rows("run")[-1][key] for key in ("val/f1", "val/middle")]
    )


def test_patience_ends_at_the_same_step_however_often_the_run_is_killed():
    recipe = ("eval.patience=3", "eval.every_steps=2", "eval.monitor=val/loss", "eval.mode=max", "scheduler=constant")
    recipe += ("data.test._target_=mine.Samples", "+data.test.count=5")
    assert "no new best in 3 evaluations" in tiny("straight", *recipe).text
    last = kept("straight")[-1]
    assert last == status("straight")["best"]["step"] + 6 < 21 and "test/loss" in rows("straight")[-1]
    tiny("run", *recipe, "checkpoint.every_steps=1", FAULTS=f"kill@{last - 3},kill@{last - 1},kill@{last}")
    lines = Path("run/attempts.jsonl").read_text().splitlines(keepends=True)
    Path("run/attempts.jsonl").write_text("".join(lines[:-1]))  # as if killed once more, after the last save
    tiny("run", *recipe)
    assert_same("run", "straight")
    tiny("run", *recipe, "eval.patience=4")
    assert kept("run")[-1] == last + 2


def test_a_time_limit_leaves_room_for_a_step_an_evaluation_and_a_save():
    def steps_taken(batches_to_evaluate, save_seconds):
        limit = TimeLimit((clock := Clock())() + 100, Ranks(), clock)
        for step in range(200):
            if limit.is_up(batches_to_evaluate, save_seconds):
                return step
            clock.now += 1

    assert [steps_taken(0, 0), steps_taken(40, 0), steps_taken(0, 5)] == [97, 78, 87]
    assert list(map(seconds_in, [90, "1h30m", "2d", "45s", "1h30", "soon"])) == [90, 5400, 172800, 45, None, None]


def test_max_time_pauses_and_is_not_remembered(straight):
    assert "Paused at step 0" in tiny("run", "trainer.max_time=1s").text
    assert status("run")["attempts"][0]["ended"] == "trainer.max_time"
    harness("train", "resume=run")
    assert_same("run", straight())


def test_a_balanced_epoch_draws_each_class_equally_and_numbers_the_repeats():
    labels = np.repeat([0, 1, 2], [90, 9, 3])
    drawn = sampling.balanced(labels, 0, 0)
    assert np.bincount(labels[drawn]).tolist() == [34] * 3 and set(np.bincount(drawn)[99:]) <= {11, 12}
    assert sampling.numbered(np.array([2, 0, 2, 2]), 10).tolist() == [2, 0, 12, 22]


@pytest.mark.parametrize(
    "sampler",
    ["data.sampler=balanced", "data.sampler={_target_:torch.utils.data.RandomSampler,replacement:true,num_samples:40}"],
    ids=["balanced", "torch's"],
)
def test_a_run_with_a_sampler_resumes_exactly(sampler, straight):
    tiny("run", sampler, "data.workers=1", FAULTS="kill@7,kill@13")
    assert_same("run", straight(sampler))
    assert column("run")[0] != column(straight())[0] and len(rows("run")) == (21 if "balanced" in sampler else 15)


def test_frozen_layers_stay_and_each_group_logs_its_learning_rate():
    recipe = ("trainer.freeze=[body.0]", "optimizer.groups.head.match=[head]", "optimizer.groups.head.lr=0.2")
    recipe += ("scheduler=linear", "scheduler.warmup_steps=1", "trainer.max_steps=5")
    tiny("run", *recipe, "trainer.stop_at=0")
    before = tensors("run")
    tiny("run", *recipe, FAULTS="kill@3")
    moved = {name for name in before if name.endswith("weight") and not torch.equal(before[name], tensors("run")[name])}
    assert moved == {"model/body.1.weight", "model/body.3.weight", "model/head.weight"}
    assert (
        column("run", "train/head/lr") == pytest.approx([0.2, 0.2, 0.15, 0.1, 0.05])
        and column("run", "train/lr")[0] == 0.05
    )
    assert "trainer.freeze names bdy, which is no layer" in refused("train", *TINY, "trainer.freeze=[bdy]")


def test_a_custom_scheduler_is_given_the_number_of_steps():
    schedule = ("scheduler=custom", "scheduler._target_=torch.optim.lr_scheduler.LinearLR")
    tiny("run", *schedule, "+scheduler.total_iters=total_steps", "trainer.epochs=1")
    assert manifest("run")["state"]["scheduler"]["total_iters"] == 7


def write_images():
    modes = ["RGB", "L", "RGBA", "P", "CMYK", "I;16"]
    for name, shade in {"=dark": 30, "007": 220}.items():
        (folder := Path("data/train", name)).mkdir(parents=True)
        for index in range(12):
            image = Image.new("RGB", (20 + 7 * index, 50 - index), (shade + index,) * 3)
            image = image.convert(modes[index]) if index < 5 else image
            if index == 5:
                image = Image.fromarray(np.full((30, 30), shade << 8, np.uint16))
            image.save(folder / f"{index}.{'jpg' if index == 4 else 'png'}")


IMAGES = ("train", "data=image_folder", "data.size=32", "data.batch_size=8", "data.val_fraction=0.25", "device=cpu")


def test_an_image_folder_with_every_augmentation_resumes_exactly_and_predicts():
    write_images()
    recipe = (
        *IMAGES,
        "data.mixup=0.2",
        "data.cutmix=1",
        "data.rand_augment=3",
        "data.erase=0.2",
        "data.color_jitter=0.1",
    )
    recipe += ("model.hidden=[8]", "trainer.epochs=6", "checkpoint.every_steps=2")
    harness(*recipe, "run.dir=straight")
    harness(*recipe, "run.dir=run", "data.workers=2", plant=[("faults.kill_once_at", 6)])
    assert_same("run", "straight")
    Path("data").rename("moved")
    header, *lines = csv.reader(io.StringIO(harness("predict", "run", "moved/train").stdout))
    assert header == ["file", "prediction", "probability", "p(007)", "p(=dark)"]
    assert [line[1] for line in lines] == ["007"] * 12 + ["'=dark"] * 12
    assert not package.load("run").training and package.load("run", best=True)(torch.zeros(1, 3, 32, 32)).shape == (
        1,
        2,
    )


def test_a_bad_image_is_named_from_a_worker_too():
    write_images()
    Path("data/train/007/10.png").write_bytes(b"not an image")
    assert "007/10.png" in refused(*IMAGES, "data.workers=1", "trainer.epochs=1", "model.hidden=[8]")


@pytest.mark.slow
def test_a_torchvision_model_takes_its_weights_and_gets_a_new_head(tmp_path):
    import torchvision

    write_images()
    (hub := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(weights, hub / Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name)
    recipe = (*IMAGES, "model=torchvision", "model.name=squeezenet1_1", "trainer.train_only=[classifier]")
    harness(*recipe, "trainer.epochs=1", "run.dir=run", TORCH_HOME=str(tmp_path / "torch"))
    loaded = package.load("run").state_dict()
    assert (
        torch.equal(loaded["features.0.weight"], weights["features.0.weight"]) and len(loaded["classifier.1.bias"]) == 2
    )
    assert "The nearest are: resnet" in refused(*IMAGES, "model=torchvision", "model.name=resnet19")


def test_a_table_trains_and_predicts_with_its_own_preprocessing():
    lines = [f"{index};{index % 7},5;{'xy'[index % 2]};{index % 7 + 10 * (index % 2)},25" for index in range(60)]
    Path("t.csv").write_text("\n".join(["id;size;kind;price", *lines]))
    recipe = ("train", "data=csv", "data.path=t.csv", "data.target=price", "data.drop=[id]", "model.hidden=[]")
    harness(*recipe, "optimizer.lr=0.05", "trainer.epochs=150", "run.dir=run", "device=cpu")
    Path("new.csv").write_text("kind,size\ny,2.5\n\nx,6.5\n")
    harness("predict", "run", "new.csv", "-o", "out.csv")
    header, *found = csv.reader(io.StringIO(Path("out.csv").read_text()))
    assert header == ["file", "row", "prediction"] and [line[1] for line in found] == ["2", "4"]
    assert [float(line[2]) for line in found] == pytest.approx([12.25, 6.25], abs=0.01)


def test_prices_in_the_hundred_thousands_are_learnt_with_the_default_settings():
    lines = [f"{index % 50},{200_000 + 4_000 * (index % 50)}" for index in range(300)]
    Path("t.csv").write_text("\n".join(["size,price", *lines]))
    harness("train", "data=csv", "data.path=t.csv", "data.target=price", "model.hidden=[64]", "run.dir=run")
    assert rows("run")[-1]["val/loss"] ** 0.5 < 5_000  # their standard deviation is 58,000


def test_the_validation_split_is_the_same_for_every_seed_but_an_older_run_keeps_its_own():
    recipe = ("data.train._target_=mine.numbered", "data.val=null", "data.val_fraction=0.2", "trainer.epochs=1")
    recipe += ("task=custom", "task._target_=mine.MeanLabel")
    for folder, more in {
        "a": ["seed=0"],
        "b": ["seed=1"],
        "old": ["seed=1", "run.data_version=1", "trainer.stop_at=2"],
    }.items():
        tiny(folder, *recipe, *more)
    config = Path("old/config.yaml")
    config.write_text(config.read_text().replace("  data_version: 1\n", ""))
    tiny("old", *recipe, "seed=1")
    assert column("a", "val/label") == column("b", "val/label") != column("old", "val/label")
    assert [harness("eval", "old", "--json").json["val/label"]] == column("old", "val/label")
