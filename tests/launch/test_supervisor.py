import os
import signal
from pathlib import Path

import pytest

from accelerators import write_cifar10
from support import (
    DICTS,
    ROOT,
    TINY,
    Command,
    assert_same,
    column,
    harness,
    is_gone,
    python,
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
@pytest.mark.long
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


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_with_the_same_bits():
    assert "bit-identical: yes" in python(ROOT / "benchmarks/chaos.py", "--kills", 40, "--seed", 1)


def test_restarts_share_one_reading_of_the_images():
    write_cifar10(each=8)
    words = ("train", "experiment=mlp_cifar10", "data.batch_size=4", "trainer.max_steps=10", "checkpoint.every_steps=2")
    harness(*words, "run.dir=straight")
    harness(*words, "run.dir=run", plant=[("faults.segfault_every", 5), ("faults.count_calls", "cifar10.load")])
    assert len(seams("run")) >= 2 and Path("calls").read_text() == "xx"  # the first attempt's, and the supervisor's
    assert_same("run", "straight")
    assert status("run")["seconds_lost"] > 0


@pytest.mark.parametrize(
    ("once", "exit_status", "message"), [("true", 0, "passing fault"), ("false", 1, "in a replay")]
)
def test_ranks_replay_a_nan_together(once, exit_status, message):
    model = ("model._target_=mine.Faulty", "+model.what=output", f"+model.once={once}")
    text = tiny("run", "strategy=ddp", *model, ranks=2, status=exit_status).text
    assert message in text and text.count("It is replayed") == 1 and len(status("run")["attempts"]) == 2


@pytest.mark.parametrize("fault", ["segfault", "hang"])
def test_a_pause_stands_although_its_extra_step_dies(fault, straight):
    text = tiny("run", "trainer.stop_at=9", "recovery.hang_seconds=2", FAULTS=f"{fault}@10").text
    assert "The run is saved" in text and "Restarting" not in text
    assert [(attempt["state"], attempt["end_step"]) for attempt in status("run")["attempts"]] == [("stopped", 9)]
    tiny("run")
    assert_same("run", straight())


def test_a_pause_of_ranks_stands_although_its_extra_step_hangs():
    pause = ("strategy=ddp", "trainer.stop_at=9", "recovery.hang_seconds=3")
    text = tiny("run", *pause, ranks=2, FAULTS="hang@10", FAULTY_RANK="1").text
    assert "The run is saved" in text or "extra step did not finish" in text  # rank 0 waited, or lost the other
    assert [(attempt["state"], attempt["end_step"]) for attempt in status("run")["attempts"]] == [("stopped", 9)]
