"""Wrong input exits 2 with its cause and remedy, and harms nothing."""

import shlex
from pathlib import Path

import pytest
import torch

from support import (
    TINY,
    Command,
    assert_same,
    contents,
    harness,
    kept,
    only_run,
    python,
    refused,
    status,
    tiny,
    waiting_process,
)

WRONG = {
    "trainer.epoch=3": "Did you mean trainer.epochs?",
    "+trainer.speed=3": "trainer.speed is not a setting",
    "trainer.epochs=many": "trainer.epochs must be a whole number from 1, not many",
    "optimizer.lr=-1": "optimizer.lr must be a number from 0",
    "optimizer.lr=nan": "optimizer.lr must be a number",
    "precision=fp8": "one of fp32, bf16, fp16",
    "experiment=nope": "Choose from: gan, mlp",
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


def offered(text, word):
    (line,) = [
        line for line in text.splitlines() if f" {word}=" in line.replace("'", "") and "python -m harness" in line
    ]
    return shlex.split(line.partition("python -m harness ")[2])


@pytest.mark.parametrize("change", ["optimizer.lr=0.2", "optimizer=adam", "+model.dropout=0.5", "seed=4"])
def test_a_changed_recipe_is_refused_with_a_fork_command_that_works(change):
    tiny("run", "trainer.stop_at=9")
    before = contents("run")
    text = refused("train", "resume=run", change)
    assert "in this run, not" in text and contents("run") == before
    harness(*offered(text, "fork"))
    assert status(only_run())["attempts"][0]["start_step"] == 9


def test_no_run_with_this_recipe_lists_the_nearest():
    harness("train", *TINY, "trainer.stop_at=2")
    assert f"{only_run()}: optimizer.lr 0.05 -> 0.2" in refused("train", *TINY, "optimizer.lr=0.2", "resume=true")


def test_a_new_run_offers_to_continue_an_unfinished_one(straight):
    harness("train", *TINY, "trainer.stop_at=2")
    first = only_run()
    harness(*offered(harness("train", *TINY, "trainer.stop_at=0").text.split("Warning")[1], "resume"))
    assert_same(first, straight())


def test_resume_true_takes_the_newest_and_leaves_a_finished_run_alone():
    harness("train", *TINY, "trainer.stop_at=2")
    first = only_run()
    harness("train", *TINY)
    before = contents("runs")
    assert "already finished" in harness("train", *TINY, "resume=true").text
    assert kept(first)[-1] == 2 and contents("runs") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trainer.epochs=5", "would change rates that are already used"),
        ("trainer.epochs=2", "cannot shrink"),
        ("eval.monitor=los", "is not among the scores"),
        ("trainer.stop_at=4", "is past"),
        ("run.dir=elsewhere", "name different folders"),
    ],
)
def test_a_resume_that_cannot_be_done_changes_nothing(change, message):
    tiny("run", "trainer.stop_at=9")
    before = contents("run")
    assert message in refused("train", "resume=run", change)
    assert contents("run") == before


def test_changed_data_is_refused():
    Path("list").write_text("x" * 54)
    tiny("run", "+data.train.root=list", "trainer.stop_at=9")
    before = contents("run")
    Path("list").write_text("x" * 55)
    assert "length of data.train 54 -> 55" in refused("train", "resume=run")
    assert contents("run") == before


def test_a_run_in_use_is_refused_and_goes_on(straight):
    command = Command("train", *TINY, "run.dir=run", FAULTS="wait@9")
    waiting_process()
    assert "in use by another process" in refused("train", "resume=run")
    assert status("run")["state"] == "running"
    Path("go").touch()
    command.ends()
    assert_same("run", straight())


def test_a_new_run_never_goes_on_top_of_other_files():
    tiny("run", "trainer.stop_at=1")
    Path("notes").mkdir()
    Path("notes/thesis.txt").touch()
    assert "holds a run already" in refused("train", *TINY, "run.dir=run")
    assert "holds other files" in refused("train", *TINY, "run.dir=notes", "resume=auto")


def test_a_config_saved_on_windows_just_works(straight):
    Path("my conf/experiment").mkdir(parents=True)
    text = Path(TINY[1], "experiment/tiny.yaml").read_text().replace("0.05", "5e-2").replace("\n", "\r\n")
    Path("my conf/experiment/windows.yaml").write_bytes(f"---\r\n{text}".encode("utf-8-sig"))
    harness("train", "--config-dir", "my conf", "experiment=windows", "run.dir=run", "trainer.stop_at=9")
    for path in (Path("run/config.yaml"), Path("run/checkpoints/step-00000009/manifest.json")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert "damaged" not in harness("train", "resume=run").text
    assert_same("run", straight())


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
HUGE = {"large": "a: " + "x" * (2 << 20), "deep": "a: " + "[" * 5000 + "]" * 5000, "aliases": BOMB}


@pytest.mark.parametrize("content", HUGE.values(), ids=HUGE)
def test_a_config_beyond_any_real_size_is_refused(content):
    tiny("run", "trainer.stop_at=0")
    Path("conf/experiment").mkdir(parents=True)
    for path in ("run/config.yaml", "conf/experiment/huge.yaml"):
        Path(path).write_text(content)
    assert "limit of" in refused("train", "resume=run")
    assert "limit of" in refused("train", "--config-dir", "conf", "experiment=huge")


def test_reading_a_run_imports_neither_torch_nor_the_users_code(straight):
    script = f"""
import sys
from harness.cli import main
main(["status", {str(straight())!r}]), main(["check", {str(straight())!r}]), main(["report", {str(straight())!r}])
try:
    main(["train", "--help"])
except SystemExit:
    assert "torch" not in sys.modules
main(["export", {str(straight())!r}, "-o", "weights.pt"])
assert "mine" not in sys.modules
"""
    assert "Wrote step 21" in python("-c", script)
