import itertools
import threading
from pathlib import Path

import pytest

from harness.checkpoint.checkpointer import Checkpointer
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.policy import Crashes
from harness.config.schema import CheckpointConfig

from support import (
    Clock,
    assert_same,
    contents,
    kept,
    rows,
    status,
    tiny,
)


def test_a_full_disk_warns_keeps_earlier_checkpoints_and_is_tried_again(straight):
    text = tiny("run", "checkpoint.keep_last=9", plant=[("faults.full_disk_for", 10, 15)]).text
    assert "Could not save step 10" in text and "No space left on device. Make room" in text
    assert {0, 5, 20, 21} <= set(kept("run")) and len(list(Path("run/checkpoints").iterdir())) == len(kept("run"))
    assert_same("run", straight())


@pytest.mark.parametrize("resumed", [False, True])
def test_an_attempts_first_save_that_fails_for_good_stops_the_run_with_its_cause(resumed, straight):
    if resumed:
        tiny("run", "trainer.stop_at=5")
    first = 7 if resumed else 0  # the end of the first epoch is saved as the best so far
    text = tiny("run", plant=[("faults.failing_disk_for", "EROFS", first)], status=1).text
    assert f"Could not save step {first}" in text and "Read-only file system. Mount that disk" in text
    assert "room" not in text and "Traceback" not in text and len(rows("run")) <= first + 5
    tiny("run")
    assert_same("run", straight())


@pytest.mark.parametrize(("error", "step"), [("EIO", 0), ("EACCES", 10)])
def test_a_failure_that_may_pass_or_that_follows_a_good_save_is_tried_again(error, step, straight):
    text = tiny("run", plant=[("faults.failing_disk_for", error, step)]).text
    assert f"Could not save step {step}" in text and "room" not in text
    assert_same("run", straight())


def test_a_run_that_cannot_save_its_last_state_fails(straight):
    tiny("run", "trainer.stop_at=5")
    before = contents("run/checkpoints")
    text = tiny("run", plant=[("faults.limit_file_size", 4096)], status=1).text
    assert "Traceback" not in text and contents("run/checkpoints") == before
    assert "Step 21 could not be saved" in tiny("run", plant=[("faults.full_disk_for", 21)], status=1).text
    tiny("run")
    assert_same("run", straight())


@pytest.mark.parametrize(
    ("where", "message"),
    [("loss", "At step 13, train/loss is nan"), ("weight", "At step 15, these are not finite: model/spare")],
)
def test_divergence_stops_the_run_and_neither_commits_nor_prunes(where, message):
    options = (
        "model._target_=mine.Diverging",
        f"+model.where={where}",
        "checkpoint.keep_last=2",
        "checkpoint.keep_best=0",
    )
    assert message in tiny("run", *options, status=1).text
    assert kept("run") == [5, 10] and [attempt["state"] for attempt in status("run")["attempts"]] == ["failed"] * 2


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


def checkpointer_with(clock, age=0):
    rules = CheckpointConfig(every_steps=None, every_seconds=120, keep_last=9, keep_every=None, keep_best=0)
    checkpointer = Checkpointer(
        Path("checkpoints"), rules, lambda evaluation: None, clock=clock, crashes=Crashes(0, age)
    )

    def save(step, before_commit=lambda: None):
        checkpointer.save((Manifest(step, 0, 0, {}, 1, Notes(), {}, {}), {}, clock()), before_commit)
        checkpointer.wait()

    return checkpointer, save


def test_checkpoints_fall_due_by_the_time_since_the_last():
    checkpointer, save = checkpointer_with(clock := Clock(), age=3600)
    for step in range(1, 10):
        clock.now += 50
        if checkpointer.is_due(step):
            save(step)
    assert kept(".") == [3, 6, 9]


def test_a_young_run_saves_often_and_then_less_and_less():
    checkpointer, save = checkpointer_with(clock := Clock())
    saved = [0]
    save(0)
    for second in range(1, 3000):
        clock.now += 1
        if checkpointer.is_due(second):
            saved.append(second), save(second)
    gaps = [later - earlier for earlier, later in itertools.pairwise(saved)]
    assert gaps[:10] == [1] * 10 and gaps == sorted(gaps) and gaps[-1] == 120


def test_an_early_save_is_not_due_while_the_one_before_is_being_written():
    checkpointer, _ = checkpointer_with(clock := Clock())
    written = threading.Event()
    checkpointer.save((Manifest(0, 0, 0, {}, 1, Notes(), {}, {}), {}, clock()), written.wait)
    clock.now += 60
    is_due = checkpointer.is_due(1)
    written.set()
    checkpointer.wait()
    assert not is_due and checkpointer.is_due(1)


def test_a_failing_disk_is_tried_again_after_longer_and_longer_pauses():
    checkpointer, save = checkpointer_with(clock := Clock())
    save(0, lambda: Path("absent").read_text())
    tried = []
    for step in range(1, 200):
        clock.now += 1
        if checkpointer.is_due(step):
            tried.append(step), save(step, lambda: Path("absent").read_text())
    assert tried == [1, 3, 7, 15, 31, 63, 123, 183] and kept(".") == []


def test_a_checkpoint_names_no_device_and_no_path(straight):
    text = (straight() / "checkpoints/step-00000021/manifest.json").read_text()
    assert "cpu" not in text and "fused" not in text and str(straight().parent) not in text
