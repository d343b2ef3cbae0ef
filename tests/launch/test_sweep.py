"""`train -m`, with Hydra's own launcher and its plugins."""

import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from support import (
    TINY,
    Command,
    assert_same,
    column,
    contents,
    harness,
    kept,
    python,
    refused,
    rows,
    status,
    wait_until,
    waiting_process,
)

GRID = ("train", "optimizer.lr=0.02,0.01", "-m", "seed=0,1", *TINY)
JOBS = {f"lr-{lr}_seed-{seed}": (f"optimizer.lr={lr}", f"seed={seed}") for lr in (0.02, 0.01) for seed in (0, 1)}


def jobs():
    return sorted(path.name for path in Path("runs/tiny").iterdir())


def assert_all_jobs_are_the_straight_runs(straight):
    assert jobs() == sorted(JOBS)
    for name, overrides in JOBS.items():
        assert_same(Path("runs/tiny", name), straight(*overrides))


def test_a_sweep_that_is_killed_half_way_ends_with_the_same_weights(straight):
    Path("seen-wait@13").touch()
    command = Command(*GRID, FAULTS="wait@13", plant=[("faults.rearm_in_job", "wait@13", 3)])
    waiting_process()
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)
    finished = contents("runs/tiny/lr-0.02_seed-0")
    text = harness(*GRID, "resume=true").text
    assert text.count("already finished") == 2 and text.count("repeated steps identical") == 1
    assert contents("runs/tiny/lr-0.02_seed-0") == finished
    assert_all_jobs_are_the_straight_runs(straight)


def test_values_and_keys_can_be_added_to_the_grid(straight):
    harness("train", "-m", *TINY, "optimizer.lr=0.02,0.01")
    assert harness(*GRID, "resume=auto").text.count("already finished") == 2
    assert jobs() == ["lr-0.01", "lr-0.01_seed-1", "lr-0.02", "lr-0.02_seed-1"]


def test_jobs_that_differ_only_in_length_or_precision_are_different_runs():
    sweep = ("train", "-m", *TINY, "scheduler=constant", "trainer.epochs=1,2", "precision=fp32,bf16", "resume=auto")
    harness(*sweep)
    assert [len(rows(f"runs/tiny/{name}")) for name in jobs()] == [7, 7, 14, 14]
    assert harness(*sweep).text.count("already finished") == 4


def test_a_sweep_without_resume_never_goes_on_top_of_another():
    for _ in range(2):
        harness("train", "-m", *TINY, "optimizer=sgd,adam")
    assert jobs() == ["optimizer-adam", "optimizer-adam_2", "optimizer-sgd", "optimizer-sgd_2"]


def test_failing_jobs_stop_no_other_and_the_table_has_the_best_first():
    text = harness("train", "-m", *TINY, "optimizer.lr=-1,1e-6,1e30,0.05", "eval.monitor=loss", status=1).text
    table = [line.split()[:2] for line in text.splitlines() if line.startswith("optimizer.lr=")]
    assert table[:2] == [["optimizer.lr=0.05", "finished"], ["optimizer.lr=1e-06", "finished"]]
    assert [state for _, state in table[2:]] == ["failed"] * 2
    assert "optimizer.lr=-1 failed: optimizer.lr must be" in text and "optimizer.lr=1e+30 failed: At step" in text


def test_ctrl_c_saves_the_running_job_and_stops_the_sweep(straight):
    command = Command(*GRID, FAULTS="wait@9")
    waiting_process()
    os.killpg(command.pid, signal.SIGINT)
    Path("go").touch()
    assert "resume=auto" in command.ends(130).text
    assert jobs() == ["lr-0.02_seed-0"] and kept("runs/tiny/lr-0.02_seed-0")[-1] == 9
    harness(*GRID, "resume=auto")
    assert_all_jobs_are_the_straight_runs(straight)


@pytest.mark.parametrize("wrong", ["run.dir=here", "trainer.epoch=1", "trainer.epochs=0", "model=mlp,nope"])
def test_a_wrong_sweep_starts_no_run(wrong):
    refused("train", "-m", "seed=0,1", wrong)
    assert not Path("runs/mlp").exists()


def in_background(*words, **environment):
    command = [sys.executable, "-m", "harness", *words]
    return subprocess.Popen(command, env={**os.environ, **environment}, start_new_session=True)


@pytest.mark.long
def test_joblib_runs_jobs_side_by_side_and_ctrl_c_saves_them_all(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    sweep = (*GRID, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "trainer.epochs=40", "resume=auto")
    process = in_background(*sweep)
    try:
        wait_until(lambda: Path("runs/tiny").exists() and sum(bool(rows(f"runs/tiny/{n}")) for n in jobs()) == 2)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    stopped = [one for one in status("runs") if one["state"] != "finished"]
    assert stopped and all(one["state"] == "stopped" and one["step"] == one["checkpoints"][-1] for one in stopped)
    python("-m", "harness", *sweep)
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert f'"trainer.threads": {share},' in Path("runs/tiny/lr-0.02_seed-0/attempts.jsonl").read_text()
    harness("train", *TINY, "run.dir=straight", "optimizer.lr=0.02", "trainer.epochs=40", f"trainer.threads={share}")
    assert jobs() == sorted(JOBS)
    assert_same("runs/tiny/lr-0.02_seed-0", "straight")


@pytest.mark.slow
def test_optuna_gets_each_jobs_score_and_continues_from_its_storage():
    search = ("train", "-m", *TINY, "hydra/sweeper=optuna", "optimizer.lr=interval(0.001,0.1)", "eval.monitor=loss")
    search += ("hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1", "resume=auto")
    for _ in range(2):
        harness(*search, "hydra.sweeper.storage=sqlite:///trials.db", "hydra.sweeper.study_name=tiny")
    values = [value for (value,) in sqlite3.connect("trials.db").execute("select value from trial_values")]
    assert (
        sorted(values) == sorted(min(column(f"runs/tiny/{name}", "val/loss")) for name in jobs()) and len(values) == 4
    )
    assert "This search begins again" in harness(*search).text


def signalled_submitit_job(number, slurm_state):
    """Start a sweep of one job, and signal it at step 9. Slurm's accounting gives the job's state as `slurm_state`."""
    Path("bin").mkdir()
    Path("bin/sacct").write_text(f"#!/bin/sh\necho '76|CANCELLED by 1000'\necho '77|{slurm_state}'\n")
    Path("bin/sacct").chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10")
    command = Command("train", "-m", *TINY, "+model.classes=4", *launcher, "resume=auto", FAULTS="wait@9", **slurm)
    attempt = waiting_process()
    job = int(Path(f"/proc/{attempt}/stat").read_text().rpartition(")")[2].split()[1])
    for pid in (job, attempt):  # as Slurm signals every process of a step
        os.kill(pid, number)
    Path("go").touch()
    return command


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR2", "SIGTERM"])
def test_a_submitit_job_that_is_preempted_saves_and_its_requeue_continues(name, straight):
    signalled_submitit_job(getattr(signal, name), "RUNNING").ends(0)
    first, second = status("runs/tiny/job")["attempts"]
    assert (first["ended"], first["end_step"], second["start_step"]) == (name, 9, 9)
    assert_same("runs/tiny/job", straight())


@pytest.mark.slow
def test_a_submitit_job_that_is_cancelled_saves_and_is_not_requeued():
    signalled_submitit_job(signal.SIGTERM, "CANCELLED by 1000").ends(1)
    (only,) = status("runs/tiny/job")["attempts"]
    assert (only["ended"], kept("runs/tiny/job")[-1]) == ("SIGTERM", 9)


def test_a_sweep_runs_under_a_launcher_that_names_one_rank():
    harness("train", "-m", *TINY, "seed=0", RANK="0", WORLD_SIZE="1")
    assert kept("runs/tiny/job")[-1] == 21
    assert "cannot run under torchrun" in refused("train", "-m", *TINY, RANK="0", WORLD_SIZE="2")
