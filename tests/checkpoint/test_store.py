import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.checkpoint import store
from harness.checkpoint.manifest import verify

from support import (
    TINY,
    Command,
    assert_same,
    checkpoints,
    contents,
    flip_bit,
    harness,
    kept,
    only_run,
    refused,
    rows,
    tiny,
    wait_until,
)

DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "state.safetensors", 1000),
    "tensor bit": lambda folder: flip_bit(folder / "state.safetensors", -100),
    "manifest bit": lambda folder: flip_bit(folder / "manifest.json", 400),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "no tensors": lambda folder: (folder / "state.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(damage, straight):
    tiny("run", "trainer.stop_at=12")
    damage(checkpoints("run")[-1])
    assert "step-00000012 is damaged" in harness("check", "run", status=1).text
    text = tiny("run").text
    assert "step-00000012 is damaged" in text and "Resumed at step 10 on cpu: 2 repeated steps identical" in text
    assert Path("run/set-aside/step-00000012-damaged-1").is_dir()
    assert_same("run", straight())


def test_without_a_good_checkpoint_the_run_never_starts_from_zero():
    tiny("run", "trainer.stop_at=12")
    for folder in checkpoints("run"):
        DAMAGE["tensor bit"](folder)
    before = contents("run")
    for _ in range(2):
        assert "No good checkpoint" in tiny("run", status=1).text and contents("run") == before
    shutil.rmtree("run/checkpoints")
    assert "are gone" in tiny("run", status=1).text and len(rows("run")) == 12


def test_a_newer_format_is_refused_by_name():
    tiny("run", "trainer.stop_at=3")
    path = checkpoints("run")[-1] / "manifest.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 4'))
    assert "format 4" in refused("train", "resume=run") and path.exists()


@pytest.mark.parametrize("how", ["kill", "fail"])
@pytest.mark.slow
def test_a_save_can_be_interrupted_at_each_of_its_file_operations(how, straight):
    options, interrupted = ("checkpoint.keep_last=1", "checkpoint.keep_best=0", "recovery.enabled=false"), []
    tiny("start", *options, "trainer.stop_at=5")
    for number in itertools.count(1):
        shutil.copytree("start", run := f"run-{number}")
        command = Command("train", f"resume={run}", plant=[("faults.interrupt_file_operation", number, how)])
        if not command.wait() and not Path("interrupted").exists():
            break
        interrupted.append(Path("interrupted").read_text())
        Path("interrupted").unlink()
        assert "Traceback" not in command.text
        assert [verify(folder).step for folder in checkpoints(run)] == kept(run) != []
        assert "damaged" not in tiny(run, *options).text
        assert_same(run, straight())
    assert {"write", "write_bytes", "fsync", "replace", "unlink", "rmdir"} <= set(interrupted)


@pytest.mark.parametrize("rename_error", ["EMFILE", "ENOTSUP"])
def test_a_run_is_saved_pruned_set_aside_and_resumed_without_chmod_or_a_folders_fsync_and_rename(
    rename_error, straight
):
    options = ("checkpoint.keep_last=2", "checkpoint.keep_best=0")
    mount = [("faults.plain_mount", rename_error)]
    assert "Could not" not in tiny("run", *options, "trainer.stop_at=12", plant=mount).text
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000010", "step-00000012"]
    DAMAGE["tensor bit"](checkpoints("run")[-1])
    damaged = (checkpoints("run")[-1] / "state.safetensors").read_bytes()
    assert "Resumed at step 10" in tiny("run", *options, plant=mount).text
    assert Path("run/set-aside/step-00000012-damaged-1/state.safetensors").read_bytes() == damaged
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000020", "step-00000021"]
    assert_same("run", straight())


@pytest.mark.slow
def test_without_a_folders_rename_a_kill_at_any_operation_leaves_each_checkpoint_whole_or_absent(straight):
    options = ("checkpoint.keep_last=1", "checkpoint.keep_best=0", "recovery.enabled=false")
    tiny("start", *options, "trainer.stop_at=5")
    marked = {}
    for number in itertools.count(1):
        folder = Path(shutil.copytree("start", f"run-{number}"), "checkpoints")
        plant = [("faults.plain_mount",), ("faults.interrupt_file_operation", number, "kill")]
        if not Command("train", f"resume={folder.parent}", "trainer.stop_at=10", plant=plant).wait():
            break
        assert [store.verify(folder, step).step for step in store.steps(folder)] in ([5], [5, 10], [10])
        for marker in folder.glob("*.unfinished"):
            if (folder / marker.stem[1:]).exists():
                marked[marker.name] = folder.parent
    assert sorted(marked) == [".step-00000005.unfinished", ".step-00000010.unfinished"]
    for run in marked.values():
        assert "damaged" not in tiny(run, *options, plant=[("faults.plain_mount",)]).text
        assert os.listdir(run / "checkpoints") == ["step-00000021"]
        assert_same(run, straight())


def test_a_run_that_died_before_its_first_checkpoint_starts_from_step_0(straight):
    command = Command("train", *TINY, "data.train._target_=mine.SlowToBuild")
    wait_until(lambda: "from step 0" in command.stdout)
    os.killpg(command.pid, signal.SIGKILL)
    harness("train", *TINY, "data.train._target_=mine.SlowToBuild", "resume=true")
    assert_same(only_run(), straight())
