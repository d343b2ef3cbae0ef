"""A folder and its mirror mend each other. test_sequences.py tries random damage, and these the rarer moments."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from support import (
    TINY,
    Command,
    assert_equal_tensors,
    assert_same,
    contents,
    flip_bit,
    harness,
    kept,
    refused,
    rows,
    seams,
    status,
    tensors,
    tiny,
    wait_until,
    waiting_process,
)


@pytest.fixture
def url():
    return Path("drive/store").absolute().as_uri()


@pytest.fixture(scope="module")
def paused_once(tmp_path_factory):
    home = tmp_path_factory.mktemp("paused")
    tiny(home / "run", f"run.mirror={(home / 'store').as_uri()}", "checkpoint.keep_every=5", "trainer.stop_at=12")
    return home


@pytest.fixture
def paused(paused_once, url):
    """Put a run that is paused at step 12 into `run`, and its mirror at `url`. Return the override that names that."""
    shutil.copytree(paused_once / "run", "run")
    shutil.copytree(paused_once / "store", "drive/store")
    progress = {"url": url, "step": 12, "time": 1.0, "problem": None}
    Path("run/.mirror.json").write_text(json.dumps(progress))
    return f"run.mirror={url}"


def newest_record():
    return max(Path("drive/store/records").glob("*.json"))


def part_of(path):
    return Path("drive/store/parts", json.loads(newest_record().read_text())["files"][path][0])


def state_of(step):
    return f"checkpoints/step-{step:08}/state.safetensors"


def progress(run="run"):
    path = Path(run, ".mirror.json")
    return json.loads(path.read_text()) if path.exists() else {}


def start(folder, *overrides, **options):
    return Command("train", *TINY, f"run.dir={folder}", "resume=auto", *overrides, **options)


def as_before_checksums():
    """Turn the mirror into one that the first release with mirrors would have written."""
    for path in Path("drive/store/records").iterdir():
        record = json.loads(path.read_text())
        for summary in record["checkpoints"].values():
            del summary["attempt"]
        old = {key: record[key] for key in ("format", "number", "writer", "claim", "time", "files", "checkpoints")}
        path.write_text(json.dumps(old)) if path.suffix == ".json" else path.unlink()


def test_damaged_local_files_are_set_aside_and_taken_from_the_mirror(paused, url, straight):
    (code,) = Path("run/code").glob("*-mine.py")
    names = [state_of(12), state_of(5), "metrics.jsonl", "attempts.jsonl", f"code/{code.name}"]
    for name in names:
        flip_bit(Path("run", name), Path("run", name).stat().st_size // 2)
    damaged = {Path("run", name).read_bytes() for name in names}
    Path("run/config.yaml").write_text("[")
    assert "from step 12" in tiny("run", paused).text
    assert_same("run", straight())
    assert damaged <= set(contents("run/set-aside").values())
    assert {0, 5, 10} <= set(kept("run")), "the mirror's config says what to keep"
    harness("check", "run"), harness("check", url)


def test_a_damaged_config_and_history_in_the_mirror_cost_nothing(paused, url):
    part_of("config.yaml").unlink(), part_of("attempts.jsonl").unlink()
    tiny("elsewhere", paused)
    harness("check", "elsewhere"), harness("check", url)
    assert {0, 5, 10} <= set(status(url)["checkpoints"])


def test_a_folder_without_its_history_is_not_taken_for_diverged_from_a_mirror_without_its_curve(paused, url, straight):
    tiny("elsewhere", paused, "checkpoint.keep_last=1", "checkpoint.keep_best=0", "trainer.stop_at=18")
    assert 12 not in status(url)["checkpoints"], "or the two copies would share a checkpoint"
    part_of("metrics.jsonl").unlink()
    Path("run/attempts.jsonl").unlink()
    assert "from step 18" in tiny("run", paused).text
    assert_equal_tensors(tensors("run"), tensors(straight()))


@pytest.mark.parametrize("ending", ["pause", "kill"])
def test_a_checkpoints_own_row_that_came_damaged_is_never_vouched_for_and_is_mended_later(url, ending):
    mirror = f"run.mirror={url}"
    if ending == "pause":
        tiny("run", mirror, "trainer.stop_at=10")
    else:
        first = start("run", mirror, FAULTS="wait@12")
        wait_until(lambda: progress().get("step") == 10)
        first.end_group()
        first.wait()
    good_row = rows("run")[9]
    # After a kill, only the row's step and loss are known from the checkpoint.
    value = repr(good_row["train/lr" if ending == "pause" else "train/loss"]).encode()
    parts = json.loads(newest_record().read_text())["files"]["metrics.jsonl"]
    (part,) = (path for path in (Path("drive/store/parts", name) for name in parts) if value in path.read_bytes())
    flip_bit(part, part.read_bytes().index(value) + 4)

    assert "the row of step 10" in tiny("elsewhere", mirror, "trainer.stop_at=18").text
    assert "metrics.jsonl is not as it was written" in harness("check", "elsewhere", status=1).text
    tiny("run", mirror)
    assert rows("run")[9] == good_row
    harness("check", "run"), harness("check", url)


def test_a_finished_runs_command_mends_the_mirror_and_otherwise_writes_nothing(paused, url):
    tiny("run", paused)
    before = contents("drive")
    tiny("run", paused)
    assert contents("drive") == before
    flip_bit(part_of(state_of(5)), -1), flip_bit(part_of("metrics.jsonl"), 9), part_of(state_of(21)).unlink()
    newest_record().write_text("")
    found = harness("status", url).text
    assert f"{newest_record().name} is damaged" in found and "has step 20" in found and state_of(21) in found
    assert "already finished" in tiny("run", paused).text
    assert "Warning" not in harness("check", url).text and "up to date" in harness("status", "run").text


def test_a_checkpoint_that_cannot_be_mended_is_named_and_displaces_no_good_one(url):
    rules = (f"run.mirror={url}", "checkpoint.keep_last=3", "checkpoint.keep_best=0")
    tiny("gone", *rules, "trainer.stop_at=12")
    flip_bit(part_of(state_of(10)), -1)
    assert "cannot be mended" in tiny("run", *rules, "trainer.stop_at=13").text
    assert status(url)["checkpoints"] == [5, 10, 12, 13]
    shown = harness("status", "run").text
    assert state_of(10) in shown and "up to date" not in shown


def test_logs_that_are_damaged_during_training_do_not_replace_the_mirrors(paused, url):
    command = start("run", paused, FAULTS="wait@17")
    waiting_process(), wait_until(lambda: progress()["step"] == 15)
    for name in ("metrics.jsonl", "attempts.jsonl"):
        with open(Path("run", name), "r+b") as file:
            file.seek(300), file.write(b"damage")
    Path("waiting").unlink()
    command.ends()
    harness("check", "run", status=1), harness("check", url)


def test_a_restart_takes_its_damaged_checkpoint_from_the_mirror(paused, straight):
    command = start("run", paused, FAULTS="wait@17")
    attempt = waiting_process()
    wait_until(lambda: progress()["step"] == 15)
    flip_bit(Path("run", state_of(15)), -1)
    os.kill(attempt, signal.SIGKILL)
    Path("waiting").unlink()
    command.ends()
    assert status("run")["attempts"][-1]["start_step"] == 15 and seams("run")[-1] == "exact"
    assert_same("run", straight())


def test_a_fall_back_in_an_outage_costs_the_mirror_no_checkpoint(paused, url, straight):
    flip_bit(Path("run", state_of(12)), -1)
    Path("drive/store").rename("away")
    command = start("run", paused, "trainer.stop_at=11", FAULTS="wait@11")
    waiting_process()
    assert not os.listdir("drive")
    Path("away").rename("drive/store")
    Path("waiting").unlink()
    assert "from step 10" in command.ends().text and "has step 12. Nothing is sent" in command.text
    assert "from step 12" in tiny("run", paused).text
    assert_same("run", straight())
    harness("check", "run"), harness("check", url)


def test_a_live_run_that_saves_between_the_fetch_and_the_claim_loses_nothing(paused, url, straight):
    Path("second").mkdir()
    live = start("run", paused, FAULTS="wait@13,wait@17")
    waiting_process()
    wait_until(lambda: len(status(url)["attempts"]) == 2)
    os.chdir("second")
    newcomer = start(
        "run",
        paused,
        "checkpoint.every_steps=7",
        "checkpoint.keep_every=null",
        plant=[("late_start.wait_after_the_fetch",)],
    )
    wait_until(Path("fetched").exists)
    os.chdir("..")
    Path("waiting").unlink()
    wait_until(lambda: progress()["step"] == 15)
    fifteen = part_of(state_of(15))
    Path("second/fetched").unlink()
    assert "from step 12" in newcomer.ends().text
    waiting_process(), Path("waiting").unlink()
    assert "Another machine has taken over" in live.ends(1).text
    assert fifteen.exists() and 15 not in status(url)["checkpoints"]
    assert_same("second/run", straight())
    harness("check", url)


def test_a_command_that_is_refused_claims_nothing(paused):
    before = contents("drive")
    refused("train", *TINY, "run.dir=elsewhere", "resume=auto", paused, "device=cuda")
    assert "add name=tiny" in refused("train", *TINY, "resume=auto", paused, "name=other")
    assert contents("drive") == before and not Path("runs").exists()


def test_a_drive_that_is_absent_for_a_while_is_an_outage(paused, url):
    command = start("run", paused, FAULTS="wait@17,wait@21")
    waiting_process(), wait_until(lambda: progress()["step"] == 15)
    Path("drive/store").rename("away")
    Path("waiting").unlink()
    wait_until(lambda: len(rows("run")) == 20), waiting_process()
    assert "Is its drive mounted?" in wait_until(lambda: progress()["problem"]) and not os.listdir("drive")
    Path("away").rename("drive/store")
    Path("waiting").unlink()
    command.ends()
    assert status(url)["state"] == "finished"


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), Path.unlink], ids=["torn", "removed"])
def test_a_lost_record_without_a_backup_is_never_taken_for_no_run(paused, url, damage):
    as_before_checksums()
    damage(record := newest_record())
    before = contents("drive")
    text = tiny("elsewhere", paused, status=1).text
    assert f"{record.name} is damaged or missing" in text and "Traceback" not in text and contents("drive") == before
    tiny("run", paused)  # the remedy
    harness("check", url)
    assert before.items() <= contents("drive").items()


def test_a_mirror_without_checksums_goes_on(paused, url, straight):
    as_before_checksums()
    assert "Warning" not in tiny("elsewhere", paused).text
    assert_same("elsewhere", straight())
    assert {0, 5, 10} <= set(status(url)["checkpoints"])


@pytest.mark.parametrize("change", [{"step": "12"}, {"time": "now"}, {"url": 1}, {"problem": []}, {"checksum": "0"}])
def test_a_damaged_note_of_progress_is_named(paused, change):
    Path("run/.mirror.json").write_text(json.dumps(progress() | change))
    text = harness("status", "run").text
    assert ".mirror.json is damaged" in text and "up to date" not in text
