"""One `train` command comes through crashes, hangs, signals and bad disks."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.checkpoint.manifest import verify

from support import (
    DICTS,
    ROOT,
    TINY,
    Command,
    assert_same,
    checkpoints,
    column,
    contents,
    flip_bit,
    harness,
    is_gone,
    kept,
    only_run,
    python,
    refused,
    rows,
    seams,
    status,
    tiny,
    wait_until,
    waiting_process,
)

CAUSES = {
    "segfault": "SIGSEGV",
    "abort": "SIGABRT",
    "kill": "SIGKILL",
    "exit": "exit status 3",
    "lost": "device lost: Native API failed",
}


@pytest.mark.parametrize(("fault", "cause"), CAUSES.items())
def test_a_crash_is_followed_by_a_new_attempt(fault, cause, straight):
    tiny("run", FAULTS=f"{fault}@13")
    first, second = status("run")["attempts"]
    assert (first["state"], first["end_step"], second["seam"]) == ("crashed", 12, "exact")
    assert first["ended"].startswith(cause)
    assert_same("run", straight())


def test_a_killed_data_worker_is_a_crash(straight):
    tiny("run", "data.workers=2", "data.train._target_=mine.DiesInWorker")
    assert status("run")["attempts"][0]["state"] == "crashed"
    assert_same("run", straight())


def test_a_hang_dumps_its_stack_and_is_followed_by_a_new_attempt(straight):
    text = tiny("run", "recovery.hang_seconds=2", FAULTS="hang@13").text
    assert "hang: no progress" in text and "in strike" in text and "in strike" in Path("run/train.log").read_text()
    assert_same("run", straight())


def test_slow_data_and_a_slow_evaluation_are_no_hang():
    tiny("data", "recovery.hang_seconds=1.5", "data.train._target_=mine.SlowToBuild")
    tiny("evaluation", "recovery.hang_seconds=1.5", *DICTS, SLOW_EVALUATION="1")
    assert seams("data") == seams("evaluation") == []


def test_crashes_that_come_sooner_than_checkpoints_still_leave_progress(straight):
    recipe = ("checkpoint.every_steps=null", "checkpoint.keep_best=0")
    tiny("run", *recipe, plant=[("faults.segfault_every", 9)])
    assert [attempt["start_step"] for attempt in status("run")["attempts"]][:5] == [0, 0, 4, 4, 8]
    assert_same("run", straight())


@pytest.mark.slow
def test_mlp_noise_with_default_settings_survives_a_segfault_every_2000_steps():
    harness("train", "experiment=mlp_noise", "run.dir=straight")
    harness("train", "experiment=mlp_noise", "run.dir=run", plant=[("faults.segfault_every", 2000)])
    assert_same("run", "straight")
    assert set(seams("run")) == {"exact"}
    assert 0.97 < sum(column("run")[-32:]) / 32 < 1


def test_the_supervisor_backs_off_and_gives_up():
    text = tiny("run", "recovery.max_restarts=3", FAULTS="segfault@1!", status=1).text
    assert "Restarting in 0.5 s" in text and "Restarting in 1.0 s" in text and "Giving up after 3 restarts" in text
    assert len(status("run")["attempts"]) == 4 and status("run")["state"] == "crashed"


def test_an_exception_in_the_users_code_is_shown_once_and_not_retried(straight):
    text = tiny("run", FAULTS="bug@13", status=1).text
    assert text.count("Traceback") == text.count("ZeroDivisionError: a bug of my own") == 1
    assert [attempt["state"] for attempt in status("run")["attempts"]] == ["failed"]
    tiny("run")
    assert_same("run", straight())


def test_a_breakpoint_says_how_to_reach_it():
    assert "recovery.enabled=false" in tiny("run", FAULTS="breakpoint@2", status=1).text
    command = Command("train", *TINY, "recovery.enabled=false", FAULTS="wait@2")
    assert waiting_process() == command.pid


def test_no_child_outlives_a_killed_supervisor():
    command = Command("train", *TINY, "data.workers=2", FAULTS="wait@9")
    attempt = waiting_process()
    workers = Path(f"/proc/{attempt}/task/{attempt}/children").read_text().split()
    assert len(workers) == 4  # two for training, and two for validation
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, [attempt, *workers])), 20)


def test_out_of_memory_names_both_remedies():
    text = tiny("run", FITS="2", status=1).text
    assert "recovery.max_micro_batches" in text and "recovery.fallback_device" in text and "Traceback" not in text
    assert seams("run") == []


def test_out_of_memory_is_met_with_more_micro_batches():
    text = tiny("run", "recovery.max_micro_batches=8", FITS="2").text
    changes = [attempt["changed"] for attempt in status("run")["attempts"]]
    assert changes == [[], ["trainer.micro_batches 1 -> 2"], ["trainer.micro_batches 2 -> 4"]]
    assert "BatchNorm" in text and "Numerics changed" in text and len(rows("run")) == 21


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("how", ["recovery.enabled=true", "recovery.enabled=false"])
def test_a_signal_to_the_whole_job_finishes_the_step_and_saves_it(name, how, straight):
    command = Command("train", *TINY, "run.dir=run", "data.workers=1", how, FAULTS="wait@9")
    waiting_process()
    os.killpg(command.pid, getattr(signal, name))
    Path("go").touch()
    assert "To continue: python -m harness train resume=run" in command.ends(128 + getattr(signal, name)).text
    assert kept("run")[-1] == len(rows("run")) == 9
    assert (status("run")["state"], status("run")["attempts"][0]["ended"]) == ("stopped", name)
    harness("train", "resume=run")
    assert_same("run", straight())


def test_a_signal_to_the_supervisor_alone_reaches_the_attempt():
    command = Command("train", *TINY, "run.dir=run", "trainer.epochs=9999")
    wait_until(lambda: rows("run"))
    os.kill(command.pid, signal.SIGTERM)
    command.ends(143)
    assert kept("run")[-1] == len(rows("run"))


def test_a_second_ctrl_c_quits_at_once_and_is_safe(straight):
    command = Command("train", *TINY, "run.dir=run", FAULTS="wait@9")
    attempt = waiting_process()

    def press():
        os.killpg(command.pid, signal.SIGINT)
        return is_gone(attempt)

    wait_until(press)
    command.ends(130)
    tiny("run")
    assert_same("run", straight())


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
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    assert "format 2" in refused("train", "resume=run") and path.exists()


def test_a_torn_last_line_in_any_log_is_repaired(straight):
    tiny("run", "trainer.stop_at=12")
    logs = [Path("run", name) for name in ("metrics.jsonl", "attempts.jsonl", "epochs.csv", "train.log")]
    for path in [*logs, *Path("run/tensorboard").iterdir()]:
        path.write_bytes(path.read_bytes() + b'{"torn": 1')
    assert status("run")["step"] == 12
    tiny("run")
    assert not any("torn" in path.read_text() for path in logs)
    assert_same("run", straight())
    harness("check", "run")


def test_a_full_disk_warns_keeps_earlier_checkpoints_and_is_tried_again(straight):
    text = tiny("run", "checkpoint.keep_last=9", plant=[("faults.full_disk_for", 10, 15)]).text
    assert "Could not save step 10" in text and "No space left on device" in text
    assert {0, 5, 20, 21} <= set(kept("run")) and len(list(Path("run/checkpoints").iterdir())) == len(kept("run"))
    assert_same("run", straight())


def test_a_run_that_cannot_save_its_last_state_fails(straight):
    tiny("run", "trainer.stop_at=5")
    before = contents("run/checkpoints")
    text = tiny("run", plant=[("faults.limit_file_size", 4096)], status=1).text
    assert "Traceback" not in text and contents("run/checkpoints") == before
    assert "Step 21 could not be saved" in tiny("run", plant=[("faults.full_disk_for", 21)], status=1).text
    tiny("run")
    assert_same("run", straight())


@pytest.mark.parametrize("how", ["kill", "fail"])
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
    assert {"save_file", "write_bytes", "fsync", "replace", "unlink", "rmdir"} <= set(interrupted)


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
    assert kept("run") == [5, 10] and [attempt["state"] for attempt in status("run")["attempts"]] == ["failed"]


def test_a_run_that_died_before_its_first_checkpoint_starts_from_step_0(straight):
    command = Command("train", *TINY, "data.train._target_=mine.SlowToBuild")
    wait_until(lambda: "from step 0" in command.stdout)
    os.killpg(command.pid, signal.SIGKILL)
    harness("train", *TINY, "data.train._target_=mine.SlowToBuild", "resume=true")
    assert_same(only_run(), straight())


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_with_the_same_bits():
    assert "bit-identical: yes" in python(ROOT / "benchmarks/chaos.py", "--kills", 40, "--seed", 1)


def test_a_kill_while_a_finished_run_is_being_extended_does_not_lose_the_extension():
    tiny("run", "scheduler=constant", "trainer.epochs=1")
    options = ("scheduler=constant", "recovery.enabled=false")
    tiny("run", *options, plant=[("faults.die_while_taking_over",)], status=-signal.SIGKILL)
    tiny("run", *options)
    assert len(rows("run")) == 21


def test_a_seam_counts_even_if_its_attempts_start_was_never_recorded():
    tiny("run", "model._target_=mine.Counting", FAULTS="kill@19")
    lines = Path("run/attempts.jsonl").read_text().splitlines(keepends=True)
    Path("run/attempts.jsonl").write_text("".join(line for line in lines if '"start", "attempt": 2' not in line))
    assert "is broken" in harness("check", "run", status=1).text
