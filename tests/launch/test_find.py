import shlex
from pathlib import Path

import pytest

from support import (
    TINY,
    Command,
    assert_same,
    contents,
    harness,
    kept,
    only_run,
    refused,
    status,
    tiny,
    waiting_process,
)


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
        ("trainer.epochs=5", "would change learning rates that are already used"),
        ("trainer.epochs=2", "cannot shrink"),
        ("eval.monitor=los", "is not among the metrics"),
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


@pytest.mark.parametrize("resume", [(*TINY, "run.dir=run", "resume=auto"), ("resume=run",)], ids=["auto", "named"])
def test_a_damaged_config_forgets_neither_the_mirror_nor_what_to_keep(resume):
    url = Path("store").absolute().as_uri()
    tiny("run", f"run.mirror={url}", "checkpoint.keep_every=5", "checkpoint.keep_last=1", "trainer.stop_at=12")
    Path("run/config.yaml").write_text("{")
    assert "mirror that it last had" in harness("train", *resume).text
    assert {5, 10, 21} <= set(kept("run")) and status(url)["step"] == 21
