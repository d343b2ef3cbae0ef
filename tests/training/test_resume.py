"""A run that was stopped or killed ends with the bits of one that was not."""

import csv
import os
import shutil
import signal
from pathlib import Path

import pytest

from support import (
    DICTS,
    TINY,
    Command,
    assert_same,
    assert_same_training,
    column,
    harness,
    kept,
    manifest,
    needs,
    only_run,
    python,
    rows,
    seams,
    status,
    tiny,
    wait_until,
    waiting_process,
)

CUSTOM = ("optimizer=custom", "optimizer.lr=0.01")
RECIPES = {
    "sgd, cosine": (),
    "nesterov, warm-up": ("optimizer.nesterov=true", "scheduler.warmup_steps=9"),
    "dampening, constant": ("optimizer.dampening=0.1", "scheduler=constant"),
    "adam, multistep": ("optimizer=adam", "scheduler=multistep", "scheduler.milestones=[1,2]"),
    "adamw, one-cycle": ("optimizer=adamw", "scheduler=onecycle", "scheduler.cycle_momentum=true"),
    "plateau": ("scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9", "scheduler.every_steps=4"),
    "plateau on the training loss": (
        "scheduler=plateau",
        "scheduler.monitor=train/loss",
        "scheduler.patience=0",
        "scheduler.threshold=0.9",
    ),
    "rmsprop, MultiStepLR by epoch": (
        *CUSTOM,
        "optimizer._target_=torch.optim.RMSprop",
        "scheduler=custom",
        "scheduler.interval=epoch",
        "scheduler._target_=torch.optim.lr_scheduler.MultiStepLR",
        "+scheduler.milestones=[1,2]",
    ),
    "nadam, warm restarts": (
        *CUSTOM,
        "optimizer._target_=torch.optim.NAdam",
        "scheduler=custom",
        "+scheduler.T_0=4",
        "scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingWarmRestarts",
    ),
    "l-bfgs": (*CUSTOM, "optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=2", "trainer.channels_last=false"),
    "parameter groups": (*CUSTOM, "optimizer._target_=mine.without_decay_on_biases"),
    "ema, clipping, micro-batches": ("trainer.ema=0.9", "trainer.clip_norm=0.5", "trainer.micro_batches=3"),
    "bf16": ("precision=bf16",),
    "fp16": ("precision=fp16", "trainer.clip_norm=1"),
    "own task, held-out data": (*DICTS, "data.val=null", "data.val_fraction=0.2", "data.drop_last=true"),
    "lazy layer": ("model._target_=mine.Lazy",),
    "view": ("model._target_=mine.Viewing",),
    "infinite buffer": ("model._target_=mine.Masked",),
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_stops_inside_an_epoch_and_around_its_edge_change_no_bit(recipe, straight):
    for step in (3, 6, 7, 8):
        tiny("run", *recipe, f"trainer.stop_at={step}")
        assert kept("run")[-1] == step
    tiny("run", *recipe)
    assert_same("run", straight(*recipe))
    assert seams("run") == ["exact"] * 4


@pytest.mark.parametrize("recipe", ["sgd, cosine", "adamw, one-cycle", "plateau"])
def test_sigkill_of_the_whole_command_changes_no_bit(recipe, straight):
    command = Command("train", *TINY, *RECIPES[recipe], FAULTS="wait@14")
    waiting_process()
    wait_until(lambda: 10 in kept(only_run()))
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)
    wait_until(lambda: status(only_run())["state"] == "crashed")
    step = kept(only_run())[-1]

    resumed = harness("train", *TINY, *RECIPES[recipe], "resume=true")
    assert resumed.stdout.startswith(f"Run {only_run()} on cpu, from step {step}\n")
    assert f"Resumed at step {step} on cpu: {13 - step} repeated steps identical" in resumed.stdout
    assert_same(only_run(), straight(*RECIPES[recipe]))


def test_the_worker_count_changes_no_bit(straight):
    tiny("run", "data.workers=2", "trainer.stop_at=9")
    tiny("run", "data.workers=0", "trainer.stop_at=12")
    tiny("run", "data.workers=1")
    assert_same("run", straight())


def test_evaluation_logging_and_checkpoints_change_no_bit(straight):
    tiny("rebinding", "model._target_=mine.Rebinding", "eval.every_steps=2")
    assert_same_training("rebinding", straight("model._target_=mine.Rebinding"))
    tiny("run", "eval.every_steps=2", "checkpoint.every_steps=1", "log.tensorboard=false", "recovery.enabled=false")
    assert_same_training("run", straight())


def test_another_seed_gives_other_bits(straight):
    assert set(column(straight("seed=1"))).isdisjoint(column(straight()))


@pytest.mark.parametrize("first", ["trainer.epochs=2", "trainer.max_steps=10"])
def test_a_run_that_is_extended_equals_the_longer_run(first, straight):
    recipe = RECIPES["plateau"]
    tiny("run", *recipe, first)
    tiny("run", *recipe)
    compare = assert_same if "epochs" in first else assert_same_training  # an end in mid-epoch adds an evaluation
    compare("run", straight(*recipe))


def test_epochs_csv_is_that_of_the_uninterrupted_run(straight):
    tiny("run", FAULTS="kill@15,kill@20")
    lines = [list(csv.DictReader(Path(run, "epochs.csv").read_text().splitlines())) for run in ("run", straight())]
    assert list(lines[0][0]) == ["epoch", "step", "train/loss", "val/loss", "val/accuracy", "seconds"]
    assert float(lines[0][1]["train/loss"]) == pytest.approx(sum(column("run")[7:14]) / 7)
    assert [{**line, "seconds": 0} for line in lines[0]] == [{**line, "seconds": 0} for line in lines[1]]


def test_a_run_and_its_data_can_move():
    Path("old").mkdir()
    Path("old/list").write_text("x" * 54)
    tiny("run", "+data.train.root=${data.root}/list", "data.root=old", "trainer.stop_at=9")
    shutil.move("old", "neue Daten ü")
    shutil.move("run", "moved (1) é")
    harness("train", "resume=moved (1) é", "data.root=neue Daten ü")
    assert [row["step"] for row in rows("moved (1) é")] == list(range(1, 22))


def test_the_thread_count_is_kept():
    tiny("run", f"trainer.threads={min(2, len(os.sched_getaffinity(0)))}", "trainer.stop_at=3")
    assert "Numerics changed" not in tiny("run").text


def test_a_gan_resumes_both_optimizers_and_schedulers():
    gan = ("train", "experiment=gan", "trainer.epochs=2", "resume=auto")
    harness(*gan, "run.dir=straight")
    harness(*gan, "run.dir=run", "trainer.stop_at=11")
    harness(*gan, "run.dir=run")
    assert_same("run", "straight")
    parts = ("discriminator", "generator")
    assert set(manifest("run")["kinds"]) == {"model", *(f"{k}_{p}" for k in ("optimizer", "scheduler") for p in parts)}


@pytest.mark.slow
@pytest.mark.long
def test_a_compiled_run_resumes_and_writes_plain_keys(straight):
    tiny("run", "trainer.compile=true", "model._target_=mine.Viewing", "trainer.stop_at=9")
    tiny("run", "trainer.compile=true", "model._target_=mine.Viewing")
    assert_same("run", straight("trainer.compile=true", "model._target_=mine.Viewing"))
    assert manifest("run")["tensors"].keys() == manifest(straight())["tensors"].keys()


@pytest.mark.slow
@needs("HARNESS_CIFAR10", "a folder with CIFAR-10")
@pytest.mark.long
def test_resnet50_on_real_images_survives_a_kill():
    recipe = ("train", "experiment=resnet50_cifar10_224", "data.size=32", "data.batch_size=32", "data.crop=4")
    recipe += (f"data.root={os.environ['HARNESS_CIFAR10']}", "trainer.max_steps=30", "checkpoint.every_steps=10")
    harness(*recipe, "run.dir=straight")
    command = Command(*recipe)
    wait_until(lambda: Path("runs").exists() and any(Path("runs").glob("*/*/checkpoints/step-00000010")))
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)
    harness(*recipe, "resume=true")
    assert_same(only_run(), "straight")
    assert 6.5 < column("straight")[0] < 7.8 and column("straight")[-1] < 4


@pytest.mark.slow
def test_a_resume_is_exact_with_several_threads_and_another_hash_seed():
    """As users run it: in new interpreters, with layers that are wide enough to be shared among the threads."""
    recipe = ("-m", "harness", "train", "device=cpu", "model.hidden=[512,512]", "model.dropout=0.1", "resume=auto")
    recipe += ("model.batch_norm=true", "data.batch_size=256", "trainer.max_steps=30", "trainer.ema=0.9")
    threads = {"OMP_NUM_THREADS": "2"}
    python(*recipe, "run.dir=straight", PYTHONHASHSEED="random", **threads)
    python(*recipe, "run.dir=run", "trainer.stop_at=13", PYTHONHASHSEED="random", **threads)
    python(*recipe, "run.dir=run", PYTHONHASHSEED="random", OMP_NUM_THREADS="1")  # the run keeps its own count
    assert_same("run", "straight")
