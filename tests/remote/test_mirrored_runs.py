"""A run and its mirror. These use a folder as the store, and test_store.py has MinIO."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch

import harness as package
from harness.remote import mirrored

from support import (
    PROJECT,
    TINY,
    Command,
    assert_equal_tensors,
    assert_same,
    contents,
    flip_bit,
    harness,
    kept,
    only_run,
    refused,
    seams,
    status,
    tiny,
    wait_until,
    waiting_process,
)


@pytest.fixture
def url():
    return Path("a store").absolute().as_uri()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The URL of a finished run whose folder is gone."""
    folder = tmp_path_factory.mktemp("mirrored")
    tiny(folder / "run", f"run.mirror={(folder / 'store').as_uri()}", "checkpoint.keep_every=10")
    shutil.rmtree(folder / "run")
    return (folder / "store").as_uri()


def record(store="a store"):
    return json.loads(max(Path(store, "records").glob("*.json")).read_text())


def sent(run):
    path = Path(run, ".mirror.json")
    return json.loads(path.read_text())["step"] if path.exists() else None


def test_the_same_command_on_an_empty_machine_goes_on_to_the_same_bits(url, straight):
    command = ("train", *TINY, f"run.mirror={url}", "resume=auto")
    first = Command(*command, FAULTS="wait@13")
    waiting_process(), wait_until(lambda: sent(name := only_run()) == 10 and name)
    first.end_group(), first.wait()
    shutil.rmtree("runs")
    assert f"Fetching step 10 from {url}" in harness(*command).text
    assert_same(only_run(), straight())
    assert seams(only_run()) in (["exact"], ["restored"]) and status(only_run())["mirror"]["steps_behind"] == 0
    assert "OK" in harness("check", url).text and status(url)["state"] == "finished"


def test_a_script_goes_on_from_its_mirror(url):
    script = PROJECT / "script.py"
    harness(script, "straight")
    harness(script, "run", MIRROR=url, EPOCHS="1")
    shutil.rmtree("run")
    before = contents("a store")
    assert "lr 0.05 -> 0.1" in harness(script, "run", MIRROR=url, RATE="0.1", status=1).text
    assert contents("a store") == before
    harness(script, "run", MIRROR=url)
    assert_same("run", "straight")
    assert status(url)["step"] == 21


def test_each_job_of_a_sweep_has_a_mirror_of_its_own(url, straight):
    sweep = ("train", "-m", *TINY, "seed=0,1", f"run.mirror={url}", "resume=auto")
    harness(*sweep, "trainer.stop_at=8")
    shutil.rmtree("runs")
    assert harness(*sweep).text.count("from step 8") == 2
    assert_same("runs/tiny/seed-0", straight())
    listed = harness("status", url, "--json").json
    assert [(one["dir"], one["seeds"]["count"]) for one in listed] == [(f"{url}/seed-0", 2), (f"{url}/seed-1", 2)]
    assert "is a folder of runs" in refused("check", url)


def test_a_folder_that_is_behind_catches_up_and_one_that_has_diverged_is_refused(url, straight):
    tiny("first", f"run.mirror={url}", "trainer.stop_at=6")
    shutil.copytree("first", "diverged")
    tiny("second", f"run.mirror={url}", "trainer.stop_at=12")
    tiny("diverged", "run.mirror=null", "trainer.stop_at=9")
    before = contents(".")
    text = refused("train", *TINY, "run.dir=diverged", "resume=auto", f"run.mirror={url}")
    assert "(at step 9) and" in text and "(at step 12) have diverged" in text and "To go on from the mirror" in text
    assert contents(".") == before
    assert "Fetching step 12" in harness("train", "resume=first").text  # it remembers its mirror
    assert_same("first", straight())
    harness("check", "first")


def test_a_mirror_is_not_taken_by_another_run_or_another_recipe(finished):
    before = contents(finished.removeprefix("file://"))
    assert "holds a run already" in refused("train", *TINY, f"run.mirror={finished}")
    assert "seed is 0 in this run, not 1" in refused("train", *TINY, f"run.mirror={finished}", "resume=auto", "seed=1")
    tiny("other", "trainer.stop_at=2")
    assert "holds another run" in refused("train", "resume=other", f"run.mirror={finished}")
    assert contents(finished.removeprefix("file://")) == before


def test_retention_holds_in_the_store_across_machines(url):
    rules = (f"run.mirror={url}", "checkpoint.keep_last=2", "checkpoint.keep_every=8", "checkpoint.every_steps=2")
    tiny("here", *rules[1:])
    tiny("first", *rules, "trainer.stop_at=13")
    tiny("second", f"run.mirror={url}", "checkpoint.every_steps=2")
    assert status(url)["checkpoints"] == kept("here") == [0, 8, 16, 20, 21] and 8 not in kept("second")
    used = {name for parts in record()["files"].values() for name in parts}
    assert set(os.listdir("a store/parts")) == used
    assert len(os.listdir("a store/records")) == 8  # each writer's claim and last record, and their backups


def test_a_url_names_a_run_in_every_command(finished, straight):
    assert harness("eval", finished, "--json").json == harness("eval", straight(), "--json").json
    assert harness("eval", f"{finished}/checkpoints/step-00000010", "--json").json["step"] == 10
    assert "identical in 21 shared steps" in harness("check", straight(), "--against", finished).text
    harness("report", finished), harness("export", finished, "--best", "-o", "best.safetensors")
    best = package.load(straight(), best=True).state_dict()
    assert_equal_tensors(safetensors.torch.load_file("best.safetensors"), best)
    assert_equal_tensors(package.load(finished, best=True).state_dict(), best)
    assert "has no checkpoint of step 11" in refused("eval", f"{finished}/checkpoints/step-00000011")
    assert "There is no run at" in refused("status", f"{finished}/nothing")


def test_a_fork_of_a_url_leaves_its_mirror_alone(finished, straight):
    before = contents(finished.removeprefix("file://"))
    harness("train", f"fork={finished}/checkpoints/step-00000010", "run.dir=fork")
    assert "identical in 11 shared steps" in harness("check", "fork", "--against", straight()).text
    tiny("tuned", f"init_from={finished}", "trainer.stop_at=1")
    assert contents(finished.removeprefix("file://")) == before


def test_resume_takes_a_url(url, straight):
    tiny("gone", f"run.mirror={url}", "trainer.stop_at=9")
    harness("train", f"resume={url}")
    assert_same(only_run(), straight())


@pytest.mark.parametrize(("wanted", "steps"), [({}, []), ({"checkpoints": "newest"}, [21])])
def test_a_reader_fetches_only_the_checkpoints_that_it_needs(finished, wanted, steps):
    copy = mirrored.run_at(finished, mirrored.Wanted(**wanted))
    assert [int(path.parent.name[5:]) for path in copy.path.glob("checkpoints/*/*.safetensors")] == steps
    assert not copy.tensorboard.exists()


def test_a_damaged_part_costs_its_checkpoint_alone(url, straight):
    tiny("gone", f"run.mirror={url}", "trainer.stop_at=12")
    flip_bit(Path("a store/parts", record()["files"]["checkpoints/step-00000012/state.safetensors"][0]), -1)
    assert "step-00000012 is damaged" in harness("check", url, status=1).text
    text = tiny("run", f"run.mirror={url}").text
    assert "state.safetensors is damaged in file://" in text and "from step 10" in text
    assert_same("run", straight())
    harness("check", url)


def test_an_uploader_that_is_killed_is_started_again(url):
    command = Command("train", *TINY, "run.dir=run", f"run.mirror={url}", FAULTS="wait@7")
    waiting_process(), wait_until(lambda: sent("run") == 5)
    children = Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text().split()
    (uploader,) = (pid for pid in children if b"remote.worker" in Path(f"/proc/{pid}/cmdline").read_bytes())
    os.kill(int(uploader), signal.SIGKILL)
    Path("waiting").unlink()
    command.ends()
    assert status(url)["state"] == "finished"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.mirror=s3://me:hunter2@bucket/run", "Write s3://bucket/run"),
        ("run.mirror=az://box/run?sig=hunter2", "Write az://box/run"),
        ("log.mlflow=http://me:hunter2@127.0.0.1:9", "would put a credential"),
        ("run.mirror=/a/folder", "file:///PATH"),
        ("log.mlflow=./mlruns", "sqlite:///mlflow.db"),
    ],
)
def test_a_place_that_cannot_be_used_is_refused(setting, message):
    assert message in (text := refused("train", setting)) and "hunter2" not in text and not os.listdir()
