"""Two torchrun agents stand for two hosts. Each has a working directory of its own, and they share only a mirror."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.checkpoint import in_mirror
from harness.record.folder import RunFolder
from harness.remote import records, shard_transfer

from support import (
    PROJECT,
    TINY,
    Command,
    assert_equal_tensors,
    assert_same,
    column,
    flip_bit,
    harness,
    is_gone,
    kept,
    manifest,
    meeting,
    refused,
    seams,
    status,
    tiny,
    wait_until,
    whole_tensors,
)

pytestmark = pytest.mark.slow

RECIPE = ("optimizer=adam", "checkpoint.keep_best=0", "trainer.epochs=2")


@pytest.fixture
def url():
    return Path("store").absolute().as_uri()


def on_hosts(*words, hosts="ab", ranks=1, agent=(), **options):
    """Start a command on each host. The first has rank 0."""
    home, meeting_place = Path.cwd(), (*meeting(), f"--nnodes={len(hosts)}", *agent)
    agents = []
    for number, host in enumerate(hosts):
        (home / host).mkdir(exist_ok=True)
        os.chdir(home / host)
        launch = [*meeting_place, f"--node-rank={number}"]
        agents.append(Command(*words, ranks=ranks, agent=launch, plant=[("lagging.wait_briefly",)], **options))
    os.chdir(home)
    return agents


def train(url, *overrides, strategy="fsdp", **options):
    words = ("train", *TINY, *RECIPE, f"strategy={strategy}", "run.dir=run", "resume=auto", f"run.mirror={url}")
    return on_hosts(*words, *overrides, **options)


def ends(agents, status=0):
    assert [agent.wait() for agent in agents] == [status] * len(agents), "".join(agent.text for agent in agents)
    return agents[0].text


def waiting_on(host):
    path = Path(host, "waiting")
    return int(wait_until(lambda: path.exists() and path.read_text()))


def vanish(agents, waiting):
    for agent in agents:
        agent.end_group(), agent.wait()
    wait_until(lambda: is_gone(waiting) and not RunFolder(Path("a/run")).in_use())
    shutil.rmtree("a"), shutil.rmtree("b")


def tensor_files(host):
    return sorted(path.name for path in Path(host).rglob("*.safetensors"))


def newest_record():
    return json.loads(max(Path("store/records").glob("*.json")).read_text())


def part_of(step, rank):
    (name,) = newest_record()["files"][f"checkpoints/step-{step:08}/shard-{rank:05}.safetensors"]
    return Path("store/parts", name)


def assert_same_end(run, straight):
    assert column(run) == column(straight) and manifest(run)["digest"] == manifest(straight)["digest"]


def test_hosts_send_their_own_shards_and_one_process_goes_on_from_the_mirror(url):
    ends(train(url, "trainer.stop_at=3"))
    assert tensor_files("a") == ["shard-00000.safetensors", "unsharded.safetensors"]
    assert tensor_files("b") == ["shard-00001.safetensors"]
    assert f"Name the run as {url}" in refused("export", "a/run", "-o", "weights.pt")
    text = harness("check", "a/run").text
    assert "0 checkpoints intact" in text and "step 0, 3 are only in the mirror, and were not checked" in text
    assert harness("check", url, "--json").json["checkpoints"] == [0, 3]
    harness("train", "resume=a/run")
    assert seams("a/run") in (["close"], ["restored"]) and kept("a/run") == [5, 10, 14]
    assert not any(map(records.save_of, os.listdir("store/parts"))) and newest_record()["format"] == 1
    assert not list(Path("a/run").glob(".rank-*"))


def test_the_mirrors_writer_spares_the_parts_of_a_save_that_is_under_way_or_committed():
    folder = RunFolder(Path("run"))
    staged, committed, stray = (records.shard_part("0" * 32, digit * 16) for digit in "123")
    notes = {
        ".step-00000002.partial": in_mirror.Note("", "1" * 16),
        "step-00000001": in_mirror.Note("", "", {"": [committed]}),
    }
    for name, note in notes.items():
        (folder.checkpoints / name).mkdir(parents=True)
        in_mirror.write(folder.checkpoints / name, note)
    parts = [staged, committed, stray, f"{7:010}-{'0' * 32}"]
    assert shard_transfer.awaited(folder, parts) == {staged, committed}
    flip_bit(folder.checkpoints / "step-00000001" / in_mirror.NAME, 0)
    assert shard_transfer.awaited(folder, parts) == {staged, committed, stray}


@pytest.mark.long
def test_two_agents_that_are_killed_and_lose_both_folders_go_on_from_minio_with_an_exact_seam(minio):
    tiny("straight", *RECIPE, "strategy=fsdp", ranks=2)
    agents = train(minio.place, FAULTS="wait@13", FAULTY_RANK="1")
    waiting = waiting_on("b")
    wait_until(lambda: json.loads(Path("a/run/.mirror.json").read_text())["step"] == 10)
    wait_until(lambda: status(minio.place)["step"] > 10)  # the rows that the resume will repeat
    vanish(agents, waiting)

    agents = train(minio.place, FAULTS="wait@11", FAULTY_RANK="1")
    waiting_on("b")
    assert tensor_files("a") == ["shard-00000.safetensors", "unsharded.safetensors"]
    assert tensor_files("b") == ["shard-00001.safetensors", "unsharded.safetensors"]
    Path("b/go").touch()
    assert "Resumed at step 10" in ends(agents)
    assert seams("a/run") == seams(minio.place) == ["exact"]
    assert_same_end("a/run", "straight")
    assert harness("check", minio.place, "--against", "straight", "--json").json["against"]["states"] == [5, 10, 14]


@pytest.mark.long
def test_a_damaged_shard_in_the_mirror_takes_swapped_hosts_with_more_ranks_back_a_checkpoint(url):
    ends(train(url, "trainer.stop_at=7"))
    (part,) = newest_record()["files"]["checkpoints/step-00000007/shard-00001.safetensors"]
    flip_bit(Path("store/parts", part), -1)
    text = ends(train(url, hosts="ba", ranks=2))
    assert "shard-00001.safetensors is damaged or missing in the mirror" in text and "Using step 5 instead" in text
    assert seams("b/run")[0] != "broken" and status(url)["state"] == "finished"
    assert sorted(path.name for path in Path("a/run").glob(".rank-*")) == [".rank-2", ".rank-3"]
    harness("check", url)
    record = newest_record()
    assert set(os.listdir("store/parts")) == set(records.parts_of(record["files"] | record["set_aside"]))


@pytest.mark.long
def test_a_save_fails_on_all_ranks_while_the_store_is_down_and_the_run_goes_on(minio):
    agents = train(minio.place, FAULTS="wait@3,wait@11", FAULTY_RANK="1")
    waiting_on("b"), wait_until(lambda: kept("a/run") == [0])
    minio.stop()
    Path("b/waiting").unlink()
    wait_until(lambda: "Could not save step 5" in agents[0].text)
    minio.start()
    Path("b/go").touch()
    ends(agents)
    assert 5 not in kept("a/run") and harness("check", minio.place, "--json").json["checkpoints"][-1] == 14


@pytest.mark.long
def test_ddp_needs_no_shared_disk_either_and_torchrun_brings_a_killed_rank_back(url):
    tiny("straight", *RECIPE, "strategy=ddp", ranks=2)
    ends(train(url, strategy="ddp", FAULTS="kill@8", FAULTY_RANK="1", agent=["--max-restarts=1"]))
    assert_same("a/run", "straight")
    assert seams("a/run") == ["exact"] and not tensor_files("b") and newest_record()["format"] == 1


@pytest.mark.long
def test_a_scripts_hosts_are_stopped_lose_their_folders_and_go_on(url):
    script = PROJECT / "ranks_loop.py"
    harness(script, "fsdp", "straight", ranks=2)
    agents = on_hosts(script, "fsdp", "run", MIRROR=url, FAULTS="wait@5", FAULTY_RANK="1")
    os.kill(waiting_on("b"), signal.SIGTERM)
    Path("b/go").touch()
    assert all(agent.wait() for agent in agents) and status(url)["state"] == "stopped"
    shutil.rmtree("a"), shutil.rmtree("b")
    ends(on_hosts(script, "fsdp", "run", MIRROR=url))
    assert seams("a/run") == ["exact"]
    harness(script, "fsdp", "whole", MIRROR=url, ranks=2)  # one host fetches all of it
    assert_equal_tensors(whole_tensors("whole"), whole_tensors("straight"))


@pytest.mark.long
def test_hosts_without_one_mirror_are_refused():
    assert "or give it a mirror" in ends(train("null"), status=1)
    shutil.rmtree("a")
    assert "is another place than for rank 0" in ends(train("file:///proc/self/cwd/store"), status=1)


@pytest.mark.long
def test_hosts_that_keep_their_folders_fetch_no_shard_again(url):
    def shards():
        return {path: path.stat().st_mtime_ns for path in Path().glob("[ab]/run/.rank-*/shards/*/shard-*")}

    ends(train(url, "trainer.stop_at=3"))
    before = shards()
    assert "Resumed at step 3" in ends(train(url, "trainer.stop_at=3"))
    assert len(before) == 2 and shards() == before


@pytest.mark.long
def test_a_finished_run_mends_its_last_checkpoint_from_the_hosts_or_else_trains_the_last_steps_again(url):
    ends(train(url))
    digest = manifest("a/run")["digest"]
    part_of(14, rank=0).unlink(), flip_bit(part_of(14, rank=1), -1)
    assert "Resumed at step 14" in ends(train(url))
    assert harness("check", url, "--json").json["checkpoints"][-1] == 14

    flip_bit(part_of(14, rank=1), -1), shutil.rmtree("b")
    assert "Using step 10 instead" in ends(train(url))
    assert manifest("a/run")["digest"] == digest and harness("check", url, "--json").json["checkpoints"][-1] == 14
    assert "already finished" in harness("train", "resume=a/run").text

    Path("store").rename("unmounted"), Path("store").mkdir()
    text = harness("train", "resume=a/run", status=1).text
    assert "could not be checked" in text and "a/run has only its manifest" in text


@pytest.mark.long
def test_shards_outlive_failed_attempts_and_mend_a_milestone_before_the_next_save_deletes_them(url):
    ends(train(url, "checkpoint.keep_every=5", "trainer.stop_at=5"))
    shards = {path: path.read_bytes() for path in Path().glob("[ab]/run/.rank-*/shards/*/*")}
    Path("store").rename("unmounted"), Path("store").mkdir()
    assert "Cannot reach" in harness("train", "resume=a/run", status=1).text
    Path("store").rmdir(), Path("unmounted").rename("store")
    lost = {path: path.read_bytes() for path in Path("store/parts").iterdir() if records.save_of(path.name)}
    for path in lost:
        path.unlink()
    assert "No good checkpoint is left" in ends(train(url, hosts="ba"), status=1)
    assert len(shards) == 3 and all(path.read_bytes() == content for path, content in shards.items())

    for path in lost.keys() - {part_of(5, rank=1)}:
        path.write_bytes(lost[path])
    assert "Resumed at step 5" in ends(train(url))
    assert {5, 14} <= set(harness("check", url, "--json").json["checkpoints"])


@pytest.mark.long
def test_a_shared_file_system_that_lags_is_not_taken_for_separate_hosts(url):
    paused = ("strategy=fsdp", f"run.mirror={url}", "trainer.stop_at=1")
    text = tiny("run", *paused, ranks=2, plant=[("lagging.hide_marks", 0.5)]).text
    assert "Not every rank can see" not in text and not list(Path("run").rglob(in_mirror.NAME))


@pytest.mark.long
def test_empty_hosts_go_back_from_a_damaged_sharded_checkpoint_to_an_unsharded_one(url):
    tiny("one", *RECIPE, f"run.mirror={url}", "trainer.stop_at=6")
    ends(train(url, "trainer.stop_at=7"))
    flip_bit(part_of(7, rank=1), -1)
    shutil.rmtree("a"), shutil.rmtree("b")
    assert "Using step 6 instead" in ends(train(url))
    assert seams("a/run")[-1] != "broken" and harness("check", url, "--json").json["checkpoints"][-1] == 14


@pytest.mark.long
def test_fork_step_is_refused_without_a_shared_disk(url):
    tiny("parent", *RECIPE, "trainer.stop_at=6")
    words = ("train", f"fork={Path('parent').absolute()}", "fork_step=5", "strategy=fsdp", "run.dir=run")
    text = ends(on_hosts(*words, f"run.mirror={url}"), status=1)
    assert "fork_step puts the parent's state into run, which not every rank can see" in text
    assert not RunFolder(Path("a/run")).is_run() and not list(Path("store").rglob("*.json"))
