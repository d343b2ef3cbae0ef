"""The working tree beside the last release: the same bits, and runs that pass from one to the other."""

import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness.config.settings import CONF

from image_files import as_binary, as_idx
from support import PROJECT, ROOT, TINY, assert_same, harness, python, rows, seams, status, torchrun_words, wait_until

pytestmark = pytest.mark.slow

RELEASE = "d782168"
EXPERIMENTS = "gan mlp mlp_cifar10 mlp_fashion_mnist mlp_noise resnet20_cifar10 resnet50_cifar10 resnet50_cifar10_224"
OWN_MODEL = (*TINY, "optimizer=adamw", "trainer.ema=0.9", "trainer.clip_norm=1", "trainer.micro_batches=2")
PLATEAU = (*TINY, "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9", "precision=fp16")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the released source."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no git history with {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    assert str(folder) in python("-c", "import harness; print(harness.__file__)", **using(folder), cwd=folder.parent)
    return folder


def using(release):
    return {"PYTHONPATH": os.pathsep.join([str(release), str(PROJECT)])}


def train(*overrides):
    return "train", "device=cpu", "resume=auto", *overrides


def test_every_released_experiment_is_still_there(release):
    released = sorted(path.stem for path in (release / "conf/experiment").glob("*.yaml"))
    assert released == EXPERIMENTS.split() and all((CONF / f"experiment/{name}.yaml").exists() for name in released)


@pytest.mark.parametrize("experiment", EXPERIMENTS.split())
def test_a_shipped_experiment_has_the_releases_bits(experiment, release):
    (as_idx if "fashion" in experiment else as_binary)(Path("data"))
    size = ("data.batch_size=2", "trainer.max_steps=2") if "resnet50" in experiment else ("trainer.max_steps=40",)
    recipe = train(f"experiment={experiment}", *size, *["data.batch_size=16"] * (experiment == "resnet20_cifar10"))
    python("-m", "harness", *recipe, "run.dir=old", **using(release))
    harness(*recipe, "run.dir=new")
    assert_same("new", "old")


@pytest.mark.parametrize("recipe", [OWN_MODEL, PLATEAU], ids=["own model with ema", "plateau in fp16"])
def test_a_run_that_the_release_paused_or_was_killed_in_resumes_to_the_same_end(recipe, release):
    old = ("-m", "harness", *train(*recipe))
    python(*old, "run.dir=old", **using(release))
    python(*old, "run.dir=paused", "trainer.stop_at=9", **using(release))
    python(*old, "run.dir=killed", "recovery.enabled=false", FAULTS="kill@19", status=-signal.SIGKILL, **using(release))
    for name in ("new", "paused", "killed"):
        harness(*train(*recipe), f"run.dir={name}")
        assert_same(name, "old")
        harness("check", name)
    assert seams("paused") == ["restored"] and seams("killed") in (["close"], ["restored"])  # the source has changed
    harness("check", "old"), harness("report", "old"), harness("eval", "old")


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.long)])
def test_two_ranks_have_the_releases_bits(strategy, release):
    options = (*OWN_MODEL, "device=cpu", f"strategy={strategy}", "resume=auto")
    python(*torchrun_words(2, *options, "run.dir=old"), **using(release))
    python(*torchrun_words(2, *options, "run.dir=paused", "trainer.stop_at=9"), **using(release))
    for name in ("new", "paused"):
        python(*torchrun_words(2, *options, f"run.dir={name}"))
        assert_same(name, "old")


def test_the_releases_own_loop_example_has_the_same_bits_and_resumes_after_a_kill(release):
    script, run = release / "examples/own_loop.py", "runs/own_loop"
    python(script, **using(release))
    shutil.move(run, "old")
    harness(script)
    shutil.move(run, "new")
    with subprocess.Popen([sys.executable, script], env={**os.environ, **using(release)}) as process:
        wait_until(lambda: len(rows(run)) > 300)
        process.kill()
    harness(script)
    assert_same("new", "old"), assert_same(run, "old")


def test_a_script_that_the_release_stopped_in_mid_epoch_resumes_to_the_same_end(release):
    script = release / "tests/project/script.py"
    python(script, "old", **using(release))
    python(script, "killed", FAULTS="kill@12", status=-signal.SIGKILL, **using(release))
    harness(script, "killed")
    assert_same("killed", "old")
    assert status("killed")["state"] == "finished" and Path("killed.done").read_text() == Path("old.done").read_text()
    harness("check", "killed")
